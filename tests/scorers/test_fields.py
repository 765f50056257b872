"""The scorer `json`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evomesh.scorers import SCORERS

ORDER = {"name": "Zoë", "paid": True, "items": [{"id": 1}, {"id": 2}]}
TEXT = json.dumps(ORDER, ensure_ascii=False)

SCALARS = st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from(["a", "b"])
VALUES = st.recursive(
    SCALARS, lambda parts: st.lists(parts, max_size=3) | st.dictionaries(st.sampled_from("xyz"), parts), max_leaves=8
)


def score(reply, answer):
    return SCORERS["json"](reply, {"answer": answer})


@pytest.mark.parametrize(
    "reply",
    [
        TEXT,
        json.dumps(ORDER, indent=2, sort_keys=True),
        TEXT.replace("1", "1.0").replace("2", "2e0"),
        TEXT.replace("ë", "e\u0308"),
        f"```json\n{TEXT}\n```",
        f"```{TEXT}```",
        f"Here it is:\n```JSON\n{TEXT}\n```\nAnything else?",
    ],
)
def test_the_way_of_writing_does_not_count(reply):
    assert score(reply, ORDER) == 1
    assert score(reply, TEXT) == 1


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"name": "zoë"}, 3 / 4),
        ({"paid": 1}, 3 / 4),
        ({"paid": "true"}, 3 / 4),
        ({"name": ["Zoë", "Ann"]}, 3 / 4),
        ({"items": [{"id": True}, {"id": "2"}]}, 2 / 4),
        ({"items": [{"id": 1}]}, 3 / 4),
        ({"items": [{"id": 2}, {"id": 1}]}, 2 / 4),
        ({"items": []}, 2 / 4),
        ({"items": {"0": {"id": 1}, "1": {"id": 2}}}, 2 / 4),
        ({"items": [{"id": 1}, {"id": 2}, {"id": 3}]}, 4 / 5),
        ({"note": None}, 4 / 5),
        ({"note": {"a": 1, "b": 2}}, 4 / 6),
    ],
)
def test_each_wrong_missing_or_extra_field_costs(changes, expected):
    assert score(json.dumps(ORDER | changes), ORDER) == expected


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "{}",
        TEXT[:-1],
        f"{TEXT} {TEXT}",
        f"[{TEXT}]",
        f"It is {TEXT}",
        f"```json\n{TEXT}\n```\nor\n```json\n{{}}\n```",
        TEXT.replace("{", '{"name": "Ann", ', 1),
        TEXT.replace("true", "NaN"),
        pytest.param("[" * 100_000, id="deep"),
        pytest.param(TEXT.replace("1", "1" * 5000), id="long number"),
    ],
)
def test_a_reply_that_is_not_the_one_value_gets_nothing(reply):
    assert score(reply, ORDER) == 0


def test_empty_values_and_null_are_fields():
    answer = {"tags": [], "more": {}, "note": None}
    assert score(json.dumps(answer), answer) == 1
    assert score('{"tags": {}, "more": []}', answer) == 0


def test_a_fence_inside_a_text_is_no_code_block():
    answer = {"code": "```\n[1]\n```"}
    assert score(json.dumps(answer), answer) == 1


def test_the_nearest_of_several_answers_counts():
    assert score('{"a": 1, "b": 2}', [{"a": 0, "b": 0}, {"a": 1, "b": 0}]) == 0.5


@given(VALUES, VALUES)
def test_only_the_answer_itself_is_a_success(reply, answer):
    is_equal = json.dumps(reply, sort_keys=True) == json.dumps(answer, sort_keys=True)
    assert (score(json.dumps(reply), json.dumps(answer)) == 1) == is_equal
    assert score(json.dumps(answer), json.dumps(answer)) == 1


@given(VALUES, VALUES, VALUES)
def test_writing_more_than_the_answer_has_lowers_the_score(value, expected, more):
    answer = {"sure": 1, "list": [expected]}
    reply = {"sure": 1, "list": [value]}
    before = score(json.dumps(reply), answer)
    assert score(json.dumps(reply | {"other": more}), answer) < before
    assert score(json.dumps(reply | {"list": [value, expected]}), answer) < before
