"""Renders the JSON Schemas and the AsyncAPI document of the events. `docs/generate.py` writes them to `contracts/`."""

import json
from typing import Any

from pydantic import BaseModel

from evomesh.contracts.events.topics import SERVICES, TOPICS
from evomesh.contracts.events.wire import Envelope


def render() -> dict[str, str]:
    """Each file's text, by its path inside the folder."""
    documents = {
        "topics.json": {"v": 1, "topics": {subject: {"schema": _path(subject)} for subject in TOPICS}},
        "asyncapi.json": _asyncapi(),
        _path("envelope"): _schema(Envelope),
    } | {_path(subject): _schema(topic.model) for subject, topic in TOPICS.items()}
    return {path: json.dumps(document, indent=2) + "\n" for path, document in documents.items()}


def _path(name: str) -> str:
    return f"schemas/{name}.schema.json"


def _schema(model: type[BaseModel]) -> dict[str, Any]:
    # Draft 7 is what AsyncAPI builds on, and the models use nothing newer.
    schema = model.model_json_schema(ref_template="#/definitions/{model}")
    if "$defs" in schema:
        schema["definitions"] = schema.pop("$defs")
    return {"$schema": "http://json-schema.org/draft-07/schema#"} | schema


def _asyncapi() -> dict[str, Any]:
    channels = {}
    operations = {}
    for subject, topic in TOPICS.items():
        name = topic.model.__name__
        payload = {"$ref": _path(subject)}
        wrapped = {"allOf": [{"$ref": _path("envelope")}, {"type": "object", "properties": {"payload": payload}}]}
        channels[name] = {
            "address": subject,
            "description": topic.model.__doc__,
            "messages": {"enveloped": {"payload": wrapped}, "bare": {"payload": payload}},
        }
        for service in SERVICES:
            for action, services in (("send", topic.senders), ("receive", topic.consumers)):
                if service in services:
                    channel = {"$ref": f"#/channels/{name}"}
                    operations[f"{service}-{action}s-{name}"] = {"action": action, "channel": channel}
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "evomesh", "version": "v1"},
        "defaultContentType": "application/json",
        "servers": {"local": {"host": "127.0.0.1:4222", "protocol": "nats"}},
        "channels": channels,
        "operations": operations,
    }
