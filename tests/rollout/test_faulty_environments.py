"""A real outside game behind a real server, and what happens when that server fails, hangs or restarts."""

import asyncio
import re
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from random import Random

import pytest

from evomesh.core import env_dialects
from evomesh.core.completions import Completion
from evomesh.core.errors import EvomeshError, Unavailable
from evomesh.core.settings import Settings
from evomesh.envs.catalog import Catalog
from evomesh.rollout.env_check import check
from evomesh.rollout.record import EpisodeRecord
from tests.support.crafting import Crafting
from tests.support.environments import heard, play, reply, served
from tests.support.models import random_model
from tests.support.toys import Scripted, WatchedTrainer, piece_tokenizer
from tests.support.web import application


@pytest.fixture(scope="module")
def running():
    server = Crafting()
    with application(server.app) as server.url:
        yield server


@pytest.fixture
def server(running):
    running.restart()
    return running


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    random_model(folder, "llama", piece_tokenizer(), max_position_embeddings=4096)
    return folder


@pytest.fixture
def make_trainer(server, toy, monkeypatch):
    """The toy can't spell `Action:`, so whatever it says goes to the game."""
    eager = replace(env_dialects.DIALECTS["textcraft"], action=lambda reply: f"say {reply}")
    monkeypatch.setattr("evomesh.envs.servers.agentgym.DIALECTS", {"textcraft": eager})

    def build(concurrency=16, **settings):
        servers = {"textcraft": {"url": server.url, "concurrency": concurrency, "max_new_tokens": 2, "tasks": [0, 39]}}
        source = Catalog(Settings(EVOMESH_ENV_SERVERS=servers)).load("textcraft")
        settings = {"horizon": 2, "entropy_coef": 0.01} | settings
        return WatchedTrainer(toy, {"textcraft": source}, **settings)

    return build


def plan(prompt):
    """Commands that craft the goal, by the recipes in the prompt."""
    recipes = {found[2]: found for found in re.finditer(r"craft (\d+) (.+) using (.+)", prompt)}

    def make(item, amount):
        if item not in recipes:
            return [f"get {amount} {item}"]
        needs = [part.split(" ", 1) for part in recipes[item][3].split(", ")]
        once = [*(command for number, need in needs for command in make(need, int(number))), recipes[item][0]]
        return once * -(-amount // int(recipes[item][1]))

    return make(re.search(r"Goal: craft (.+)\.", prompt)[1], 1)


def test_the_real_game_is_won_over_pooled_connections(server):
    with served("textcraft", {"url": server.url, "concurrency": 4}) as mixture:
        tasks = mixture.draw("test", 12, "")
        prompts = [episode.messages[1]["content"] for episode in mixture.replay([(*pair, []) for pair in tasks])]
        scripts = [[reply(f"Thought: next.\nAction: {command}") for command in plan(prompt)] for prompt in prompts]
        played = mixture.replay([(*pair, script) for pair, script in zip(tasks, scripts, strict=True)])
    won = [episode for episode in played if episode.success]
    assert len(won) >= 6  # the planner knows nothing of recipes that name a kind of item
    assert all(episode.reward == 1 and heard(episode)[-1].startswith("Crafted") for episode in won)
    assert {(episode.reward, episode.ending) for episode in played if not episode.success} <= {(0, "horizon")}
    assert server.most_open == 4
    assert server.created == 24
    assert server.closed == 24
    assert len(server.ports) < 24 < len(server.actions)


def test_it_passes_the_check(server):
    load = partial(Catalog(Settings(EVOMESH_ENV_SERVERS={"textcraft": server.url})).load, "textcraft")
    assert check("textcraft", load, 30).problems == []
    assert server.open == {}


def test_one_of_twelve_never_answers(server, make_trainer):
    server.trouble = lambda path, number: "hang" if (path, number) == ("step", 5) else None
    trainer = make_trainer(batch_size=3, group_size=4, env_timeout=3)
    episodes, metrics = trainer.step(1)
    assert Counter(episode.ending for episode in episodes) == {"horizon": 11, "timeout": 1}
    assert metrics["episode_timeouts"] == 1
    assert len(trainer.examples) == 2 * 11
    assert [number for number, _ in server.actions].count(5) == 1
    assert server.open == {}


@pytest.mark.parametrize("path", ["create", "reset", "step"])
def test_a_500_for_one_of_four_trains_on_three_and_is_no_zero(server, make_trainer, path):
    server.trouble = lambda asked, number: "500" if (asked, number) == (path, 2) else None
    trainer = make_trainer(batch_size=1, group_size=4)
    episodes, metrics = trainer.step(1)
    assert Counter(episode.reward for episode in episodes) == {0: 3, None: 1}
    assert [episode.error for episode in episodes if episode.error] == [f"/{path} gave HTTP 500: Internal Server Error"]
    assert metrics["episode_errors"] == 1
    assert len(trainer.examples) == 2 * 3
    assert server.open == {}
    assert [number for number, _ in server.actions].count(2) == (path == "step")


def test_a_server_that_always_fails_or_is_gone_is_named(server, make_trainer):
    server.trouble = lambda path, number: "500"
    with pytest.raises(Unavailable, match="in the environment textcraft: /create gave HTTP 500"):
        make_trainer().step(1)
    with application(server.app) as gone:
        pass
    with served("textcraft", gone) as mixture:
        assert play(mixture).error.startswith("/create got no answer from the server")


def test_a_server_that_never_answers_is_given_up_after_a_few_episodes(server, make_trainer):
    server.trouble = lambda path, number: "hang" if path == "reset" else None
    with pytest.raises(Unavailable, match=r"textcraft: no answer within 0\.3 s"):
        make_trainer(concurrency=1, env_timeout=0.3, eval_tasks=100).context.evaluate()
    assert server.created <= 3


class Cancelled(Exception):
    pass


@pytest.mark.slow
def test_five_hundred_episodes_with_errors_and_cancellations_are_all_closed(server, make_trainer):
    rng = Random(0)
    stop_at = []
    spared = set()

    def trouble(path, number):
        if path != "close":
            return rng.choice([None] * 6 + ["500", "error", 0.01, 0.03])
        if number in spared or rng.random() > 0.1:
            return None
        spared.add(number)  # closing fails at most once
        return "500"

    def check_cancelled():
        if stop_at and server.created >= stop_at[0]:
            raise Cancelled

    server.trouble = trouble
    endings = Counter()
    cancelled = 0
    trainer = make_trainer(concurrency=12, check_cancelled=check_cancelled, batch_size=4, group_size=10, entropy_coef=0)
    while server.created < 500:
        stop_at[:] = [server.created + rng.randint(1, 60)]
        try:
            endings.update(episode.ending for episode in trainer.step(1)[0])
        except Cancelled:
            cancelled += 1
        assert server.open == {}
    assert server.closed == server.created
    assert cancelled > 3
    assert endings["error"] > 10


def test_an_instance_whose_creation_timed_out_is_closed_all_the_same(server):
    server.trouble = lambda path, number: 1.4 if path == "create" else None
    with served("textcraft", server.url, env_timeout=1) as mixture:
        assert play(mixture).ending == "timeout"
    assert server.created == 1
    assert server.closed == 1


def completion(text):
    return Completion(message=reply(text), finish_reason="stop", prompt_tokens=1, completion_tokens=1)


def test_after_a_restart_an_old_handle_does_not_reach_a_new_episode(server):
    with served("textcraft", server.url) as mixture:
        episode_runner = mixture.episode_runners["textcraft"]
        name, task = mixture.draw("train", 1, "")[0]
        old = EpisodeRecord(name, task)
        new = EpisodeRecord(name, task)
        restarted = asyncio.Event()

        async def both():
            async def sleeper(request, seed):
                server.restart()
                playing.append(asyncio.create_task(episode_runner.play(new, waker, 1)))
                await restarted.wait()
                return completion("Action: get 1 old")

            async def waker(request, seed):
                restarted.set()
                await playing[0]
                return completion("Action: inventory")

            playing = [asyncio.create_task(episode_runner.play(old, sleeper, 1))]
            await playing[0]
            await playing[1]

        mixture.loop.run(both())
    assert old.reward is None
    assert "restarted" in old.error
    assert new.error is None
    assert server.actions == [(0, "inventory")]
    assert server.closed == 1


@pytest.mark.parametrize("how", ["blocking", "deaf"])
def test_code_that_no_timeout_can_reach_fails_the_run_by_name(toy, monkeypatch, how):
    monkeypatch.setattr("evomesh.rollout.event_loop._LEEWAY_SECONDS", 0.1)
    over = []

    async def stuck():
        while not over:
            with suppress(asyncio.CancelledError):
                if how == "blocking":
                    time.sleep(0.01)
                else:
                    await asyncio.sleep(0.01)

    with pytest.raises(EvomeshError, match="The environment toy blocks"):
        WatchedTrainer(toy, Scripted([stuck]), env_timeout=0.1).step(1)
    over.append(True)


def test_a_cancellation_is_heard_while_every_episode_waits(toy):
    def check_cancelled():
        if waiting:
            raise Cancelled

    async def never():
        waiting.append(True)
        await asyncio.Event().wait()

    waiting = []
    trainer = WatchedTrainer(toy, Scripted([never]), check_cancelled=check_cancelled, env_timeout=86_400)
    with pytest.raises(Cancelled):
        trainer.step(1)
