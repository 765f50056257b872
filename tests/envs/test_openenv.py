"""The OpenEnv client, against the real `openenv` server."""

import os
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import httpx2
import pytest

from evomesh.core.errors import Invalid, Unavailable
from evomesh.core.settings import Settings
from evomesh.envs.catalog import Catalog
from evomesh.rollout.env_check import check
from tests.support.environments import heard, play, reply, served


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            sys.executable,
            "-P",
            Path(__file__).parents[1] / "support/openenv_server.py",
            str(listener.fileno()),
        ]
        quiet = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], env=os.environ | quiet)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        assert open_sessions(url) == 0
        yield url
    finally:
        server.kill()
        server.wait()


def open_sessions(url):
    return httpx2.get(f"{url}/playing", trust_env=False, timeout=120).json()


def open_mixture(url, name, config=(), **more):
    return served(name, {"url": f"{url}/{name}", "dialect": "openenv", **more}, **dict(config))


@pytest.mark.slow
def test_an_action_of_one_text_is_the_reply_itself(url):
    with open_mixture(url, "parrot", instructions="Obey.", reward_weights={"style": 0.1}) as mixture:
        _, task = mixture.draw("train", 1, "seed")[0]
        word = f"word{task.data['index']}"
        played = play(mixture, "hello", f" {word}\n")
    assert [message["content"] for message in played.messages[:2]] == ["Obey.", f"Say {word}."]
    assert heard(played) == ["No.", "Yes."]
    assert played.tools == []
    assert played.success is True
    assert played.turn_rewards == [0.05, 1.05]
    assert played.reward_parts == {"task_success": 1, "style": 1}
    assert open_sessions(url) == 0


def test_any_other_action_is_a_tool_and_listed_tasks_keep_the_servers_splits(url):
    with served("corridor", url.replace("http", "ws") + "/corridor/ws") as mixture:
        assert {task.id for _, task in mixture.draw("validation", 64, "")} == {f"hard_{index}" for index in range(7)}
        goal = mixture.draw("train", 1, "seed")[0][1].data["index"] + 1
        played = play(mixture, "right", ("act", {"direction": "up"}), ("act", {"direction": "right", "steps": goal}))
    (function,) = (tool["function"] for tool in played.tools)
    assert function["description"] == "Walk along the corridor."
    assert list(function["parameters"]["properties"]) == ["direction", "steps"]
    assert heard(played) == [
        "Call one of the tools.",
        "That is no valid action. direction: Input should be 'left' or 'right'",
        f"position: {goal}\ngoal: {goal}",
    ]
    assert played.reward == 10
    assert played.success is True


def test_the_operator_says_which_reward_is_a_success(url):
    with open_mixture(url, "corridor", success_at=11) as mixture:
        goal = mixture.draw("train", 1, "seed")[0][1].data["index"] + 1
        played = play(mixture, ("act", {"direction": "right", "steps": goal}))
    assert played.reward == 10
    assert played.ending == "done"
    assert played.success is False


def test_mcp_tools_are_listed_and_called(url):
    with open_mixture(url, "calculator") as mixture:
        played = play(mixture, ("add", {"a": 2, "b": 3}), ("add", {"a": "two"}))
    assert [tool["function"]["name"] for tool in played.tools] == ["add"]
    assert played.messages[0]["content"].startswith("Add 1 to ")
    assert heard(played)[0] == "5"
    assert heard(played)[1].startswith("Error: ")
    assert played.error is None


def test_a_full_server_is_waited_for_and_errors_leave_no_session_open(url):
    with open_mixture(url, "parrot", concurrency=6) as mixture:
        tasks = mixture.draw("train", 24, "seed")
        words = ["break" if n % 4 == 0 else f"word{task.data['index']}" for n, (_, task) in enumerate(tasks)]
        played = mixture.replay([(*pair, [reply(word)]) for pair, word in zip(tasks, words, strict=True)])
    assert [episode.reward for episode in played] == [None, 1, 1, 1] * 6
    assert played[0].error == "the server gave the error EXECUTION_ERROR: It broke."
    assert open_sessions(url) == 0


def test_a_step_that_times_out_frees_its_session(url):
    with open_mixture(url, "parrot", {"env_timeout": 0.7}) as mixture:
        assert play(mixture, "dawdle").ending == "timeout"
    while open_sessions(url):
        time.sleep(0.05)


def test_a_server_that_is_no_openenv_is_named(url):
    with pytest.raises(Unavailable, match="The environment other can't be used: /schema gave HTTP 404"):
        open_mixture(url, "other")
    with pytest.raises(Invalid, match="lists its own tasks"):
        open_mixture(url, "corridor", tasks=[0, 9])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["parrot", "corridor", "calculator"])
def test_they_pass_the_check(url, name):
    catalog = Catalog(Settings(EVOMESH_ENV_SERVERS={name: {"url": f"{url}/{name}", "dialect": "openenv"}}))
    report = check(name, partial(catalog.load, name), 30)
    assert report.problems == []
    assert report.warnings == []
