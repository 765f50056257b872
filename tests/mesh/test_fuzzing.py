"""Seeded fuzzing of every HTTP route and every event subject."""

import asyncio
import json

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error

from evomesh.contracts.events.topics import TOPICS
from evomesh.contracts.events.wire import decode, peek_origin
from evomesh.core.errors import Invalid
from tests.support.broker import envelope

EXAMPLES = 12
FEW_EXAMPLES = settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(), max_size=8)
    | st.sampled_from(["fetch", "\0", 2**63])
)
JSON_VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)
VALID_FIELDS = {"environment": "fetch", "training_run_id": "run", "fitness": 1, "reason": "why", "model_id": "m"}


def event_bodies(subject):
    """Most are close enough to a real event to get past the first check."""
    fields = TOPICS[subject].model.model_fields
    field_names = [field.alias or name for name, field in fields.items()]
    required = {name: value for name, value in VALID_FIELDS.items() if name in fields and fields[name].is_required()}
    payload_keys = st.sampled_from([*field_names, "session_id", "ts", "other"])
    payloads = st.dictionaries(payload_keys, JSON_VALUES, max_size=2).map(lambda changes: required | changes)

    envelope_keys = st.sampled_from(["id", "ts", "topic", "correlation_id", "labels"])
    envelope_changes = st.dictionaries(envelope_keys, JSON_VALUES, max_size=1)
    envelopes = st.builds(lambda payload, changes: envelope(subject, payload) | changes, payloads, envelope_changes)

    json_bodies = (payloads | envelopes | JSON_VALUES).map(lambda value: json.dumps(value).encode())
    return json_bodies | st.binary(min_size=1, max_size=20)


def fuzz_operation(operation):
    valid = operation.as_strategy()
    invalid = operation.as_strategy(generation_mode=schemathesis.GenerationMode.NEGATIVE)

    @FEW_EXAMPLES
    @given(valid | invalid)
    def send(case):
        response = case.call()
        needs_a_worker = case.path == "/agentgym/train/plan" and response.status_code == 503
        if not needs_a_worker:
            case.validate_response(response, checks=[not_a_server_error])

    send()


def fuzz_parser(subject):
    """Returns the bodies that were tried."""
    bodies = []

    @settings(FEW_EXAMPLES, max_examples=5 * EXAMPLES)
    @given(event_bodies(subject))
    def parse(body):
        bodies.append(body)
        try:
            decode(subject, body)
        except Invalid:
            peek_origin(body)

    parse()
    return bodies


def logged_errors(caplog):
    return [record.message for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize("role", ["coordinator", "controller", "publisher"])
async def test_no_request_gets_a_500(mesh, role, caplog):
    def fuzz_every_operation():
        schema = schemathesis.openapi.from_url(f"{mesh.running[role].url}/openapi.json")
        operations = [result.ok() for result in schema.get_all_operations()]
        assert len(operations) >= 2
        for operation in operations:
            fuzz_operation(operation)

    await mesh.start("coordinator", "controller", "publisher")
    await asyncio.to_thread(fuzz_every_operation)
    assert logged_errors(caplog) == []


async def test_no_event_breaks_the_parser_or_a_handler_or_holds_up_a_consumer(mesh, outsider, caplog):
    await mesh.start("coordinator", "controller", "publisher")
    for subject, topic in TOPICS.items():
        bodies = await asyncio.to_thread(fuzz_parser, subject)
        if topic.consumers:
            for body in bodies:
                await outsider.send(subject, body)
    for subject, topic in TOPICS.items():
        for service in topic.consumers:
            await outsider.drained(service, subject)
    assert len(outsider.events("event.rejected")) > EXAMPLES
    assert logged_errors(caplog) == []
