"""Episodes of tasks with a JSON Schema: what the model is asked, what is imitated, and what is recorded."""

import json
from contextlib import closing
from uuid import uuid4

import pytest

from evomesh.chat.openai_requests import read_request
from evomesh.core.completions import ChatRequest, ChatRequestError, Completion
from evomesh.core.messages import function_tool, text_message
from evomesh.core.run_config import RunConfig
from evomesh.core.tasks import CONSTRAINTS, Task
from evomesh.envs.single_turn import SingleTurnEnvironment
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.rollout.record import EpisodeRecord
from evomesh.scorers import SCORERS
from tests.data.test_schemas import PERSON, parse, people

FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": PERSON}}
NAMED_TOOL = {"type": "function", "function": {"name": "find"}}


def mixture_of(rows, system_prompt=None, **options):
    tasks, _ = parse(rows, **options).task_set()
    source = SingleTurnEnvironment(tasks, SCORERS["json"])
    return closing(EnvironmentMixture({"people": source}, RunConfig(system_prompt=system_prompt)))


def play(mixture, reply):
    """The first task's episode, and the model's one request. `reply` may be an error for the model to raise."""
    requests = []

    async def model(request, seed):
        requests.append(request.model_copy(deep=True))
        if isinstance(reply, Exception):
            raise reply
        message = text_message("assistant", reply)
        return Completion(message=message, finish_reason="stop", prompt_tokens=1, completion_tokens=1)

    episode = EpisodeRecord("people", mixture.sources["people"].task(0))
    mixture.loop.run(mixture.episode_runners["people"].play(episode, model, horizon=1))
    (request,) = requests
    return episode, request


def stored_metadata(episode):
    return episode.to_trajectory(uuid4(), "run", "test", 0, has_success=True).metadata


@pytest.mark.parametrize("system_prompt", [None, "Be brief."])
@pytest.mark.parametrize("columns", [{}, {"system": "Find the person."}])
def test_sampling_and_imitation_see_what_a_caller_of_the_endpoint_gets(system_prompt, columns):
    with mixture_of(people(**columns), system_prompt, json_schema=PERSON) as mixture:
        episode, request = play(mixture, "{}")
        (imitated,) = mixture.successful_solutions([("people", episode.task)])

    messages = [text_message("system", text) for text in columns.values()] + [text_message("user", "Zoë is 0.")]
    _, (called,) = read_request({"messages": messages, "response_format": FORMAT}, again=False)
    called = called.with_system_prompt(system_prompt)
    assert json.dumps(PERSON) in called.messages[0]["content"]
    assert request.messages == called.messages
    assert request.parameters == called.parameters
    assert imitated.messages == [*called.messages, text_message("assistant", '{"name": "Zoë", "age": 0}')]


def test_an_episode_gets_partial_credit_and_records_its_schema():
    with mixture_of(people(schema=PERSON)) as mixture:
        half, _ = play(mixture, '{"name": "Zoë", "age": 9}')
        whole, _ = play(mixture, '{"name": "Zoë", "age": 0}')
    assert (half.reward, half.success) == (0.5, False)
    assert (whole.reward, whole.success) == (1, True)
    assert stored_metadata(half) == {CONSTRAINTS: [{"response_format": FORMAT}]}


def test_a_column_that_is_only_kept_for_a_plug_in_constrains_nothing():
    with mixture_of(people(json_schema=PERSON), scorer="mine") as mixture:
        episode, request = play(mixture, "{}")
    assert episode.task.data["json_schema"] == PERSON
    assert request.parameters == {}
    assert request.messages == [text_message("user", "Zoë is 0.")]
    assert stored_metadata(episode) == {}


def test_a_schema_that_the_model_refuses_gives_no_score():
    with mixture_of(people(schema=PERSON)) as mixture:
        episode, _ = play(mixture, ChatRequestError("The schema can't be enforced."))
    assert episode.is_lost
    assert "The schema can't be enforced." in episode.error


@pytest.mark.parametrize(
    ("parameters", "is_constraint"),
    [
        ({"response_format": FORMAT}, True),
        ({"response_format": {"type": "json_object"}}, True),
        ({"tool_choice": "required"}, True),
        ({"tool_choice": NAMED_TOOL}, True),
        ({"response_format": {"type": "text"}}, False),
        ({"tool_choice": "auto"}, False),
        ({"tool_choice": "none"}, False),
    ],
)
def test_a_record_keeps_each_constraint_once(parameters, is_constraint):
    episode = EpisodeRecord("agent", Task("1", {}))
    request = ChatRequest(messages=[], tools=[function_tool("find", "", {})], parameters=parameters | {"seed": 1})
    episode.add_constraints(request)
    episode.add_constraints(request)
    episode.metadata = {"attempt": 1}
    assert stored_metadata(episode).get(CONSTRAINTS) == ([parameters] if is_constraint else None)
    assert stored_metadata(episode)["attempt"] == 1
