import json
from datetime import UTC, datetime
from uuid import uuid4

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evomesh.contracts.events import schemas
from evomesh.contracts.events.payloads import FitnessReported, TrainProgress, TrainRequested
from evomesh.contracts.events.topics import TOPICS
from evomesh.contracts.events.wire import Origin, decode, encode
from evomesh.core.errors import Invalid
from tests.support.broker import CONTRACTS, contract, envelope, subject

FETCH = {"environment": "fetch"}


def read(name, document):
    return decode(subject(name), document if isinstance(document, bytes) else json.dumps(document).encode())[1]


def test_contracts_are_fresh():
    found = {path.relative_to(CONTRACTS).as_posix(): path.read_text() for path in CONTRACTS.rglob("*.json")}
    assert found == schemas.render(), "Run: .venv/bin/python docs/generate.py"


def test_every_schema_is_valid_and_asyncapi_points_at_it():
    asyncapi = json.loads((CONTRACTS / "asyncapi.json").read_text())
    assert {channel["address"] for channel in asyncapi["channels"].values()} == TOPICS.keys()
    for channel in asyncapi["channels"].values():
        validator = contract(channel["address"])
        validator.check_schema(validator.schema)
        assert json.loads((CONTRACTS / channel["messages"]["bare"]["payload"]["$ref"]).read_text()) == validator.schema


@pytest.mark.parametrize(
    ("name", "body", "reason"),
    [
        ("train.requested", b"{oops", "not JSON"),
        ("train.requested", b"", "not JSON"),
        ("train.requested", b"\xff\x00", "not JSON"),
        ("train.requested", b"[" * 100_000, "not JSON"),
        ("train.requested", b'{"environment": "\\ud800"}', "not JSON"),
        ("train.requested", [FETCH], "must be a JSON object"),
        ("train.requested", {}, "environment: required"),
        (
            "train.requested",
            FETCH | {"lerning_rate": 1},
            "lerning_rate: unknown key; the nearest known one is learning_rate",
        ),
        ("train.requested", FETCH | {"steps": "5"}, "steps: .*integer"),
        ("train.requested", FETCH | {"steps": True}, "steps: .*integer"),
        ("train.requested", FETCH | {"steps": 2, "num_epochs": 3}, "steps and num_epochs"),
        ("train.requested", FETCH | {"temperature": 0}, "temperature: "),
        ("train.requested", FETCH | {"group_size": 1}, "group_size"),
        ("train.requested", FETCH | {"horizon_schedule": [[0, 5000]]}, "horizon: .*1000"),
        ("train.requested", FETCH | {"zzz": 1}, "zzz: unknown key$"),
        ("train.requested", FETCH | {"geometry_config": {"a": []}}, "^geometry_config.a: must be a number[^;]*$"),
        ("train.requested", FETCH | {"tune": "some"}, "^tune: [^;]*$"),
        ("train.requested", FETCH | {"tune": "all", "lora_rank": 4}, "lora_rank: there is no adapter"),
        ("train.requested", FETCH | {"gae_lambda": 0.5}, "gae_lambda: only for ppo"),
        ("train.requested", FETCH | {"steps": 0}, "steps: must be 1 or more"),
        ("train.requested", FETCH | {"geometry_config": {"a_weight": "high"}}, "a_weight: must be a number"),
        ("train.requested", FETCH | {"algorithm": "baseline", "num_epochs": 3}, "num_epochs: "),
        ("train.requested", FETCH | {"algorithm": "ppo", "batch_size": 1, "group_size": 1}, "batch_size: "),
        *(
            ("train.requested", FETCH | {"horizon": 5, "horizon_schedule": bad}, "horizon_schedule")
            for bad in ([], [[1, 2]], [[0, 0]], [[0, 3], [5, 2]], [[0, 2], [0, 3]], [[0, 6]], [[0]])
        ),
        ("train.requested", FETCH | {"base_model": "/etc/models"}, "base_model: .*EVOMESH_MODEL_ALIASES"),
        ("train.requested", FETCH | {"base_model": "../up"}, "base_model: "),
        *(
            ("train.requested", FETCH | {"training_run_id": bad}, "training_run_id: ")
            for bad in ("", "a/b", "é", "a\n", "a" * 101)
        ),
        ("train.requested", envelope("train.requested", {}), "payload.environment: required"),
        ("train.requested", envelope("train.requested", FETCH, version="v2"), "version: .*'v2'"),
        ("train.requested", envelope("train.requested", FETCH, id="7"), "id: "),
        ("train.requested", envelope("train.requested", FETCH, ts="noon"), "ts: "),
        ("train.requested", envelope("train.requested", FETCH, ts="0001-01-01T00:00:00+09:00"), "ts: "),
        ("train.requested", envelope("train.requested", FETCH, sauce="x"), "sauce: unknown key.*source"),
        ("train.requested", envelope("train.started", FETCH), "topic: "),
        ("agentgym.train.requested.v2", FETCH, "subject: unknown version 'v2'"),
        ("fitness.reported", FETCH | {"fitness": float("nan")}, "fitness: .*finite"),
        ("fitness.reported", FETCH | {"fitness": 10**400}, "fitness: "),
        ("train.completed", {"training_run_id": "a", "model_key": "runs/../../x"}, "model_key: "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",  # an envelope's id is random
)
def test_a_bad_event_is_refused_with_its_field(name, body, reason):
    with pytest.raises(Invalid, match=reason):
        read(name, body)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(encoding):
    assert read("train.requested", '{\r\n"environment": "fetch", "steps": 5.0}\r\n'.encode(encoding)).steps == 5


@pytest.mark.parametrize("time", ["2026-01-02T03:04:05Z", "2026-01-02T03:04:05", "2026-01-02T05:04:05+02:00"])
def test_times_become_utc(time):
    assert read("train.requested", FETCH | {"timestamp": time}).timestamp == datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)


def test_a_report_keeps_keys_of_its_own():
    report = FETCH | {"fitness": 0.5, "payload": {"a": 1.0}, "id": 7}
    assert read("fitness.reported", report).as_sent() == report


@pytest.mark.parametrize("bare", [False, True])
def test_what_is_encoded_decodes(bare):
    request = TrainRequested(environment="fetch", seed=3)
    event_id = uuid4()
    head, payload = decode(request.subject, encode(request, event_id, "test", Origin("chain", "parent"), bare=bare))
    assert payload.as_sent() == FETCH | {"seed": 3}
    assert head is None if bare else (head.id, head.correlation_id, head.parent_id) == (event_id, "chain", "parent")


def test_an_invalid_or_oversized_event_does_not_go_out():
    invalid = TrainProgress.model_construct(training_run_id="a b", step=1, metrics={})
    huge = FitnessReported(environment="fetch", fitness=1, note="x" * 2**20)
    for payload, reason in ((invalid, "training_run_id"), (huge, "limit")):
        with pytest.raises(Invalid, match=reason):
            encode(payload, uuid4(), "test", Origin(), bare=False)


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 300)
    | st.floats(-2, 300)
    | st.sampled_from(["fetch", "a b", "", "both"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner),
    max_leaves=3,
)


@pytest.mark.parametrize("topic", TOPICS)
@given(data=st.data())
def test_the_mesh_accepts_what_the_contract_does_and_nothing_else(topic, data):
    validator = contract(topic)
    good = {"integer": 1, "number": 0.5, "object": {}, "string": "fetch", "array": [], None: None}
    fields = validator.schema["properties"]
    document = {
        key: fields[key].get("enum", [good[fields[key].get("type")]])[0] for key in validator.schema.get("required", ())
    }
    # JSON Schema leaves the checking of formats, such as a time's, to the validator.
    document[data.draw(st.sampled_from([*sorted(fields.keys() - {"timestamp"}), "other"]))] = data.draw(VALUES)
    try:
        accepted = bool(read(topic, document))
    except Invalid as error:
        # A rule between two settings belongs to no one field, and is beyond the schema.
        accepted = all(problem["loc"] == () for problem in error.__cause__.errors())
    assert accepted == validator.is_valid(document)
