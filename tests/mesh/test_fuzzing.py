"""Seeded nonsense, at every route and on every subject."""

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
FEW = settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(), max_size=8)
    | st.sampled_from(["fetch", "\0", 2**63]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)


def bodies(subject):
    """Mostly close enough to a real one to get past the first check."""
    fields = TOPICS[subject].model.model_fields
    names = st.sampled_from([*(field.alias or name for name, field in fields.items()), "session_id", "ts", "other"])
    sound = {"environment": "fetch", "training_run_id": "run", "fitness": 1, "reason": "why", "model_id": "m"}
    required = {name: value for name, value in sound.items() if name in fields and fields[name].is_required()}
    payloads = st.dictionaries(names, VALUES, max_size=2).map(lambda odd: required | odd)
    heads = st.dictionaries(st.sampled_from(["id", "ts", "topic", "correlation_id", "labels"]), VALUES, max_size=1)
    wrapped = st.builds(lambda payload, head: envelope(subject, payload) | head, payloads, heads)
    return (payloads | wrapped | VALUES).map(lambda value: json.dumps(value).encode()) | st.binary(
        min_size=1, max_size=20
    )


@pytest.mark.parametrize("role", ["coordinator", "controller", "publisher"])
async def test_no_request_gets_a_500(mesh, role, caplog):
    def fuzz():
        schema = schemathesis.openapi.from_url(f"{mesh.running[role].url}/openapi.json")
        operations = [found.ok() for found in schema.get_all_operations()]
        for operation in operations:

            @FEW
            @given(
                operation.as_strategy() | operation.as_strategy(generation_mode=schemathesis.GenerationMode.NEGATIVE)
            )
            def ask(case):
                response = case.call()
                needs_a_worker = case.path == "/agentgym/train/plan" and response.status_code == 503
                if not needs_a_worker:
                    case.validate_response(response, checks=[not_a_server_error])

            ask()
        return len(operations)

    await mesh.start("coordinator", "controller", "publisher")
    assert await asyncio.to_thread(fuzz) >= 2
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []


async def test_no_event_breaks_the_parser_or_a_handler_or_holds_up_a_consumer(mesh, outsider, caplog):
    await mesh.start("coordinator", "controller", "publisher")
    for subject, topic in TOPICS.items():
        made = []

        @settings(FEW, max_examples=5 * EXAMPLES)
        @given(bodies(subject))
        def parse(body):
            made.append(body)  # noqa: B023
            try:
                decode(subject, body)  # noqa: B023
            except Invalid:
                peek_origin(body)

        await asyncio.to_thread(parse)
        for body in made if topic.consumers else ():
            await outsider.send(subject, body)
    for subject, topic in TOPICS.items():
        for service in topic.consumers:
            await outsider.drained(service, subject)
    assert len(outsider.events("event.rejected")) > EXAMPLES
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []
