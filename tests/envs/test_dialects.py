"""What the client sends in each of AgentGym's dialects, and what it makes of the answers."""

import json
import sys
from contextlib import contextmanager

import pytest

from evomesh.core.env_dialects import DIALECTS
from evomesh.core.errors import Invalid, NotFound
from evomesh.core.settings import Settings, load_settings
from evomesh.core.tasks import Task
from evomesh.envs.catalog import Catalog
from tests.support.environments import heard, play, served
from tests.support.web import website

SEVENTH = Task("t", {"index": 7})
CRAFTING_PROMPT = "Crafting commands:\ncraft 1 hay block using 9 wheat\n\nGoal: craft hay block."


def step(observation, reward, done=False, **more):
    return {"observation": observation, "reward": reward, "done": done, **more}


# The replies, the exchanges that they must lead to, the prompt, each turn's reward, and whether that is a success.
EPISODES = {
    "textcraft": (
        [
            "Action: jump",
            "Thought: wheat first.\n\nAction:\nget 9 wheat.",
            "**Action:** `craft 1 hay block using 9 wheat`\nDone",
        ],
        [
            ("/create", {}, {"id": 4, **step("Another goal", 0)}),
            ("/reset", {"id": 4, "data_idx": 7}, {"id": 4, **step(CRAFTING_PROMPT, 0)}),
            ("/step", {"id": 4, "action": "jump"}, step("Could not execute jump", 0)),
            ("/step", {"id": 4, "action": "get 9 wheat"}, step("Got 9 wheat", 0)),
            ("/step", {"id": 4, "action": "craft 1 hay block using 9 wheat"}, step("Crafted", 1, True)),
            ("/close", {"id": 4}, True),
        ],
        (CRAFTING_PROMPT, [0, 0, 1], True),
    ),
    "babyai": (
        ["Action: turn left", "Action: go to red ball 1", "Action: check available actions"],
        [
            ("/create", None, {"id": 0}),
            ("/reset", {"id": 0, "data_idx": 7}, step("Your goal: a ball", 0, score=0, deleted=False)),
            ("/step", {"id": 0, "action": "turn left"}, step("A wall", 0, score=0)),
            ("/step", {"id": 0, "action": "go to red ball 1"}, step("There", 0.25, score=0.25)),  # a slow win
            ("/close", {"id": 0}, True),
        ],
        ("Your goal: a ball", [0, 0.25], True),
    ),
    "sciworld": (
        ["Action: no\nAction: go to kitchen", "Action: focus on air"],
        [
            ("/create", None, {"id": 2}),
            ("/reset", {"id": 2, "data_idx": 7}, step("A hall", 5, score=5, task_description="Boil water.")),
            ("/step", {"id": 2, "action": "go to kitchen"}, step("A kitchen", 25, score=30)),
            ("/step", {"id": 2, "action": "focus on air"}, step("Wrong", -130, True, score=-100)),
            ("/close", {"id": 2}, True),
        ],
        ("Boil water.\nA hall", [0.25, -1.3], False),
    ),
    "searchqa": (
        ["Hm. <search>who</search>", "<answer>Ada</answer>"],
        [
            ("/create", {"id": 7}, 31),
            ("/reset", {"env_idx": 31, "id": 7}, "Who wrote it?"),
            ("/step", {"env_idx": 31, "action": "Hm. <search>who</search>"}, step("Ada did", 0, info=None)),
            ("/step", {"env_idx": 31, "action": "<answer>Ada</answer>"}, step("Right", 1, True, info=None)),
            ("/close", {"env_idx": 31}, True),
        ],
        ("Who wrote it?", [0, 1], True),
    ),
    "maze": (
        ["move up", "Thought: on.\n**Action:** move down"],
        [
            ("/maze/create", None, {"id": 1}),
            ("/maze/reset", {"id": 1, "game": 7}, {"observation": "The goal is below"}),
            ("/maze/step", {"id": 1, "action": "move up"}, step("A wall", 0)),
            ("/maze/step", {"id": 1, "action": "move down"}, step("Success", 1, True)),
        ],
        ("The goal is below", [0, 1], True),
    ),
    "wordle": (
        ["Action: Crane", "Action: s h i r e"],
        [
            ("/wordle/create", None, {"id": 1}),
            ("/wordle/reset", {"id": 1, "seed": 7}, {"id": 1, "observation": "Start!"}),
            ("/wordle/filtered_vocab?id=1", None, ["crane", "shire"]),
            ("/wordle/step", {"id": 1, "action": "c r a n e"}, step("b y b b g", 0)),
            ("/wordle/step", {"id": 1, "action": "s h i r e"}, step("g g g g g", 1, True)),
        ],
        ("crane shire\nStart!", [0, 1], True),
    ),
    "webshop": (
        ["Action: search[red socks]", "Action:\nclick[Buy Now]"],
        [
            ("/create", None, 912),
            ("/reset", {"env_idx": 912, "session_id": 7}, ["Buy socks", None]),
            ("/step", {"env_idx": 912, "action": "search[red socks]"}, {"state": "A list", "reward": 0, "done": False}),
            ("/step", {"env_idx": 912, "action": "click[Buy Now]"}, {"state": "Thanks", "reward": 0.6, "done": True}),
        ],
        ("Buy socks", [0, 0.6], False),
    ),
}


@contextmanager
def replaying(exchanges):
    """A server that gives these answers in turn. The requests must be these too."""
    requests = []

    def answer(request):
        requests.append((f"{request.path}?{request.query}".rstrip("?"), json.loads(request.body or "null")))
        reply = exchanges[len(requests) - 1][2]
        return None if reply is None else (200, {"Content-Type": "application/json"}, json.dumps(reply).encode())

    with website(answer) as url:
        yield url
    assert requests == [exchange[:2] for exchange in exchanges]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_an_episode(dialect):
    replies, exchanges, expected = EPISODES[dialect]
    with replaying(exchanges) as url, served(dialect, url) as mixture:
        played = play(mixture, *replies, task=SEVENTH)
    assert played.messages[0] == {"role": "system", "content": DIALECTS[dialect].instructions}
    assert (played.messages[1]["content"], played.turn_rewards, played.success) == expected


def test_only_the_first_answer_of_a_search_counts():
    create, reset, *_, close = EPISODES["searchqa"][1]
    wrong = "/step", {"env_idx": 31, "action": "<answer>Bo</answer>"}, step("Try again", 0)
    with replaying([create, reset, wrong, close]) as url, served("searchqa", url) as mixture:
        played = play(mixture, "<answer>Bo</answer>", "<answer>Ada</answer>", task=SEVENTH)
    assert played.turn_rewards == [0]
    assert played.success is False


def test_a_reply_without_exactly_one_action_is_not_sent():
    opening = EPISODES["textcraft"][1]
    with replaying([*opening[:2], opening[-1]]) as url, served("textcraft", url) as mixture:
        played = play(mixture, "I wonder.", "Action: get 1 a\nAction: get 1 b", task=SEVENTH)
    assert heard(played) == ["Give exactly one action, on a line that starts with `Action:`."] * 2


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        ({"error": "The id 4 is not valid."}, "/step gave the error: The id 4 is not valid."),
        ({"state": "A list", "reward": 0, "done": False}, "no usable `observation`. Does it speak textcraft?"),
        (step("Hm", None), "no usable `reward`"),
    ],
)
def test_an_error_inside_a_200_is_a_fault(answer, error):
    opening = EPISODES["textcraft"][1]
    exchanges = [*opening[:2], (*opening[2][:2], answer), ("/close", {"id": 4}, False)]
    with replaying(exchanges) as url, served("textcraft", url) as mixture:
        played = play(mixture, "Action: jump", task=SEVENTH)
    assert played.reward is None
    assert error in played.error


def test_a_close_that_gets_no_answer_is_sent_again():
    create, reset, *_, close = EPISODES["textcraft"][1]
    with replaying([create, reset, (*close[:2], None), close]) as url, served("textcraft", url) as mixture:
        play(mixture, task=SEVENTH)
    assert mixture.episode_runners["textcraft"].close_error is None


def test_an_instance_that_cannot_be_closed_is_used_again_until_the_server_forgets_it():
    create, reset = EPISODES["maze"][1][:2]
    forgotten = (*reset[:2], {"error": "The id 1 is not valid."})
    with replaying([create, reset, reset, forgotten, create, reset]) as url, served("maze", f"{url}/maze/") as mixture:
        assert [play(mixture, task=SEVENTH).error for _ in range(3)] == [None] * 3


def test_geometry_weighs_the_parts_that_a_server_reports_and_warns_of_the_rest():
    create, reset, first, *_, close = EPISODES["textcraft"][1]
    exchanges = [create, reset, (*first[:2], step("Yes", 1, True, info={"retrieval_quality": 0.5})), close]
    geometry = {"task_success": 0.4, "retrieval_quality": 0.25, "cgp_fitness": 0.2}
    with replaying(exchanges) as url:
        server = {"url": url, "reward_weights": {"retrieval_quality": 0}}
        with served("pmoves-hirag", server, geometry, reward_weights={"task_success": 2}) as mixture:
            assert play(mixture, "Action: jump", task=SEVENTH).reward == 2 * 1 + 0.25 * 0.5
    assert mixture.warnings == [
        "geometry_config: cgp_fitness_weight has no effect, since pmoves-hirag has no reward part 'cgp_fitness'. "
        "The parts are: task_success, retrieval_quality."
    ]


def indices(name, **server):
    with served(name, {"url": "http://127.0.0.1:1", **server}) as mixture:
        splits = ("train", "validation", "test")
        return [{task.data["index"] for _, task in mixture.draw(split, 10**6, "")} for split in splits]


def test_held_out_tasks():
    train, validation, test = indices("textcraft", tasks=[0, 2000])
    assert not {index % 544 for index in train} & {index % 544 for index in validation | test}
    assert 80 < len(test) < 140
    train, validation, test = indices("searchqa", tasks={"train": [50, 149], "test": [0, 59]})
    assert test == set(range(60))
    assert train | validation == set(range(60, 150))
    assert train & validation == set()
    train, validation, test = indices("maze")
    assert sorted([*train, *validation, *test]) == list(range(25))
    assert len(test) == 9


def descriptions(**settings):
    return {entry.name: entry.description for entry in Catalog(Settings(**settings)).listing().environments}


def test_names_and_addresses_settle_the_dialect_and_no_password_is_shown():
    servers = {"BabyAI-large": "http://me:secret@a:1", "any": "wss://b", "mine": {"url": "http://c", "dialect": "maze"}}
    found = descriptions(EVOMESH_ENV_SERVERS=servers, AGENTGYM_ENV_URL="http://d:36000/")
    assert [found[name] for name in (*servers, "pmoves-hirag")] == [
        "babyai, at a:1",
        "openenv, at b",
        "maze, at c",
        "textcraft, at d:36000",
    ]
    otherwise = {"pmoves-hirag": {"dialect": "searchqa"}}
    assert descriptions(EVOMESH_ENV_SERVERS=otherwise, AGENTGYM_ENV_URL="http://d")["pmoves-hirag"] == "searchqa, at d"
    with pytest.raises(NotFound, match="Set AGENTGYM_ENV_URL"):
        Catalog(Settings()).load("pmoves-hirag")


def test_without_websockets_an_openenv_server_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "websockets", None)
    catalog = Catalog(Settings(EVOMESH_ENV_SERVERS={"mine": "ws://127.0.0.1:1"}))
    with pytest.raises(Invalid, match="The OpenEnv protocol needs the `server` extra"):
        catalog.load("mine")


@pytest.mark.parametrize(
    ("servers", "complaint"),
    [
        ("textcraft=http://a", "EVOMESH_ENV_SERVERS must be JSON"),
        ('{"mine": "http://a"}', "say what mine speaks"),
        ('{"maze": "a:80"}', "EVOMESH_ENV_SERVERS.maze.url: must be an address"),
        ('{"maze": "http://a:port"}', "EVOMESH_ENV_SERVERS.maze.url"),
        ('{"maze": {"concurrency": 2}}', "maze needs a `url`"),
        ('{"a": {"url": "http://a", "dialect": "chess"}}', "dialect: must be one of textcraft"),
        ('{"a": {"url": "ws://a", "dialect": "maze"}}', "must start with http"),
        ('{"maze": {"url": "http://a", "tasks": [9, 1]}}', "the first and the last"),
        ('{"maze": {"url": "http://a", "taks": [1, 9]}}', "maze.taks"),
    ],
)
def test_a_wrong_map_of_servers_is_named(monkeypatch, servers, complaint):
    monkeypatch.setenv("EVOMESH_ENV_SERVERS", servers)
    with pytest.raises(Invalid, match=complaint):
        load_settings()
