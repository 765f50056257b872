"""The whole loop: calls, feedback, retraining, the gate, the canary and the promotion."""

import asyncio
import gzip
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest

from evomesh.cli.main import parser
from evomesh.core.settings import load_settings
from evomesh.sdk import feedback as sdk
from tests.mesh.test_manual import code_blocks
from tests.support.agents import decided, listed, report
from tests.support.broker import ROOT, until
from tests.support.episodes import folder
from tests.support.runners import ended
from tests.support.traffic import PLACES, TAUGHT, correcting, first_champion, question, task_file, thumbs, until_canary

pytestmark = pytest.mark.usefixtures("little_traffic")


async def use_until(app, outsider, run_id, status, rate=correcting):
    async def is_reached():
        await app.use(20, rate)
        return any(event["status"] == status for event in outsider.events("challenger.changed", run_id))

    await until(is_reached)


def stored_text(home):
    texts = []
    for path in (path for name in ("artifacts", "published") for path in (home / name).rglob("*")):
        with suppress(FileNotFoundError, IsADirectoryError):
            texts.append(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
    return b"".join(texts)


async def test_corrections_make_a_new_champion_without_a_command(mesh, outsider, novice):
    app = await first_champion(mesh, novice)
    assert await app.accuracy("first") <= 0.8
    await app.use(
        30, user="ann", stop=["zebra crossing"], messages=[{"role": "user", "content": "zebra rope"}], things=["rope"]
    )
    run_id = await until_canary(app, outsider)
    assert outsider.events("train.requested")[0]["trigger_reason"] == "new_feedback"

    # The canary is sticky, and outlives both services.
    await mesh.stop("controller", "coordinator")
    await mesh.start("controller", "coordinator")
    app.http = mesh.coordinator.http
    by_episode = [
        {(await app.ask("key", {"X-Evomesh-Episode": str(number)}))["model"] for _ in range(2)} for number in range(16)
    ]
    assert all(len(models) == 1 for models in by_episode)
    assert set().union(*by_episode) == {"first", run_id}
    assert (await app.agent())["champion"] == "first"

    await use_until(app, outsider, run_id, "promoted")
    assert (await app.ask("key"))["model"] == run_id
    assert await app.accuracy("places") == 1
    assert [event["status"] for event in outsider.events("challenger.changed", run_id)] == ["canary", "promoted"]
    decisions = [
        (each["action"], each["reason"]) for each in await listed(mesh, "decisions") if each["run_id"] == run_id
    ]
    assert decisions[::-1] == [("train", "new_feedback"), ("canary", "gate_passed"), ("promote", "canary_better")]

    changed = await outsider.wait("champion.changed", run_id)
    assert changed["gate"]["feedback"]["after"] > changed["gate"]["feedback"]["before"]
    assert changed["gate"]["trained"] == 1, "nothing is forgotten"
    assert "ratings and corrections of its users' calls" in (folder(changed["model_url"]) / "README.md").read_text()
    await until(lambda: b"zebra" not in stored_text(mesh.home))
    assert not outsider.events("model.published", run_id)

    # Its descendants have learnt from a user too.
    await mesh.train("child", environment="places", from_run=run_id, steps=1, publish="none")
    await ended(mesh, "child")
    forgotten = await app.post("traffic/forget", user="ann")
    assert forgotten == {"calls": 30, "feedback": 30, "trained_runs": [run_id, "child"], "cancelled_runs": []}
    assert (await app.post("traffic/forget", user="ann"))["trained_runs"] == [run_id, "child"]

    # The next run learns only the rest, and replays the others.
    await app.use(30, lambda reply, right: {"thumb": "down" if right == "cave" else "up"})
    await mesh.train("next", environment="places", algorithm="feedback", from_run=run_id, steps=None, publish="none")
    method = next(line for line in (await ended(mesh, "next"))["plan"]["lines"] if line["topic"] == "Method")
    assert "replays 0 earlier" not in method["reason"]


async def test_the_tutorial_ends_in_a_promotion(mesh, outsider, novice, monkeypatch):
    """Only the data, the sizes, the rate and the model are the test's."""
    mesh.settings |= {"EVOMESH_MODEL_ALIASES": {"tiny": novice}, "AGENTGYM_BASE_MODEL": "tiny"}
    await mesh.start("coordinator", "controller", "publisher", "worker", "inference")
    monkeypatch.setenv("EVOMESH_URL", mesh.coordinator.url)
    sdk._api.cache_clear()
    rng = Random(0)
    asked = "".join(f"{question(thing, rng)},{PLACES[thing]}\n" for thing in list(PLACES) * 30)
    Path("train.csv").write_text(task_file().replace("prompt,answer", "text,category") + asked)
    flags = {
        "train": "--epochs 4 --learning-rate 0.01",
        "improve": "--min-feedback 100 --canary-share 0.5 --learning-rate 0.01 --epochs 6",
    }

    async def follow(language, text):
        if language == "python":
            text = text.replace("LABELLED = 5", "LABELLED = 36").replace("http://127.0.0.1:8114", mesh.coordinator.url)
            return await asyncio.to_thread(exec, text, {})
        for _, *words in map(str.split, text.splitlines()):
            arguments = parser().parse_args([*words, *flags.get(words[0], "").split()])
            assert not await asyncio.to_thread(arguments.command, arguments, load_settings())

    *setting_up, application, watching = code_blocks(ROOT / "docs/improve-from-feedback.md")
    for block in (*setting_up, application):
        await follow(*block)
    assert (await outsider.wait("challenger.changed", count=2))["status"] == "canary"

    async def is_promoted():
        await follow(*application)
        return outsider.events("challenger.changed")[2:]

    await until(is_promoted, timeout=200)
    await follow(*watching)
    steps = [(each["action"], each["reason"]) for each in await listed(mesh, "decisions") if each["action"] != "wait"]
    assert steps[::-1][1:4] == [("train", "new_feedback"), ("canary", "gate_passed"), ("promote", "canary_better")]


async def test_thumbs_alone_teach_and_a_promotion_can_wait_for_approval(mesh, outsider, novice):
    app = await first_champion(mesh, novice, approval=True)
    before = await app.accuracy("first")
    run_id = await until_canary(app, outsider, thumbs, calls=240)
    assert await app.accuracy(run_id) >= before + 0.2
    assert (await app.http.post("/agentgym/champions/approve", json={"environment": "places"})).status_code == 409

    await use_until(app, outsider, run_id, "awaiting_approval", thumbs)
    assert (await app.agent())["champion"] == "first"
    await until(lambda: mesh.controller.metric("evomesh_canary_awaits_approval", environment="places"))
    scores = [
        await mesh.controller.metric("evomesh_live_score", environment="places", model=model)
        for model in ("champion", "challenger")
    ]
    assert scores[0] < scores[1]
    assert "--approve" in (await mesh.command("traffic", "places")).stderr
    assert run_id in (await mesh.command("champions", "places", "--approve")).stdout
    assert (await app.post("champions/rollback", environment="places"))["champion"] == "first"


async def test_a_canary_that_is_ahead_gets_more_and_episodes_under_way_stay_where_they_are(mesh, outsider, novice):
    async def models_of(prefix):
        headers = [{"X-Evomesh-Episode": f"{prefix}{number}"} for number in range(100)]
        return [reply["model"] for reply in await asyncio.gather(*(app.ask("key", header) for header in headers))]

    async def has_grown():
        for reply in await asyncio.gather(*(app.ask("key") for _ in range(50))):
            await app.report(reply["id"], score=0.51 if reply["model"] == run_id else 0.5)
        return outsider.events("challenger.changed", run_id)[1:]

    app = await first_champion(mesh, novice, canary_share=0.2)
    run_id = await until_canary(app, outsider)
    early = await models_of("early")
    (step,) = await until(has_grown)
    assert (step["status"], step["reason"]) == ("canary", "canary_ahead")

    await mesh.stop("controller", "coordinator")
    await mesh.start("controller", "coordinator")
    app.http = mesh.coordinator.http
    canary = (await app.agent())["canary"]
    assert (canary["grown_from"], canary["share"]) == (0.2, 0.5)
    assert canary["challenger"]["episodes"] >= 50
    assert await models_of("early") == early
    assert (await models_of("late")).count(run_id) > early.count(run_id)
    assert len(outsider.events("challenger.changed", run_id)) == 2


async def test_each_way_for_a_canary_to_be_withdrawn(mesh, outsider, novice):
    async def challenge(run_id):
        await mesh.train(run_id, environment="places", **training)
        return await outsider.wait("challenger.changed", run_id)

    app = await first_champion(mesh, novice, retrain=False, canary_days=1e-5)
    await app.use(100)
    training = {"algorithm": "feedback", "from_run": "first", "epochs": 6, "learning_rate": 0.01, "steps": None}
    assert (await challenge("unused"))["status"] == "canary"
    assert (await decided(mesh, "too_little_traffic", "unused"))["action"] == "withdraw"

    async def is_withdrawn():
        for reply in await asyncio.gather(*(app.ask("key") for _ in range(10))):
            await app.report(reply["id"], thumb="up" if reply["model"] == "first" else "down")
        return outsider.events("challenger.changed", "disliked")[1:]

    await app.improve(canary_days=1)
    await challenge("disliked")
    (withdrawn,) = await until(is_withdrawn)
    assert (withdrawn["status"], withdrawn["reason"]) == ("withdrawn", "canary_worse")
    assert {(await app.ask("key"))["model"] for _ in range(10)} == {"first"}

    await app.improve(canary_episodes=20)
    await challenge("tied")
    await app.use(20, lambda *_: {"score": 0.5}, things=TAUGHT)
    assert (await decided(mesh, "canary_undecided", "tied"))["action"] == "withdraw"

    # The champion answers for a challenger that can't.
    await challenge("broken")
    await mesh.stop("inference")
    for weights in (mesh.home / "artifacts" / (await mesh.status("broken"))["checkpoint_path"]).glob("*.safetensors"):
        weights.write_bytes(b"")
    await mesh.start("inference")
    assert {(await app.ask("key"))["model"] for _ in range(40)} == {"first"}
    assert (await decided(mesh, "canary_failing", "broken"))["action"] == "withdraw"

    await challenge("stopped")
    await report(outsider, [1], environment="places")  # a second agent, without a base model
    await app.post("agents/stop-improving", environment="places")
    assert (await decided(mesh, "requested", "stopped"))["action"] == "withdraw"
    assert "episode_id" not in await app.ask("key")
    assert [event["training_run_id"] for event in outsider.events("model.published")] == ["first"]


async def test_feedback_that_contradicts_the_fixed_tasks_does_not_pass(mesh, outsider, novice):
    app = await first_champion(mesh, novice, retrain=False)
    swapped = {"cave": "hut", "hut": "cave"}
    app.fillers = 2
    await app.use(120, lambda _, right: {"correction": swapped[right]}, things=TAUGHT)
    await app.improve(retrain=True)
    refused = await decided(mesh, "gate_failed")
    assert refused["numbers"]["feedback"]["p_value"] < 0.01
    assert "which is a loss" in refused["explanation"]
    assert (await app.agent())["next_gate_level"] == 0.05 / 2, "it has not used up a try"
    assert "ask a held-out task are not trained on" in str((await mesh.status(refused["run_id"]))["warnings"])
    assert (await app.agent())["champion"] == "first"


async def test_a_falling_score_retrains_early_and_forgetting_cancels_the_run(mesh, outsider, novice):
    app = await first_champion(mesh, novice, min_feedback=200)
    await mesh.stop("worker")
    await app.use(60, lambda *_: {"thumb": "up"}, things=TAUGHT)
    await until(lambda: listed(mesh, "fitness"))
    assert [(each["source"], each["fitness"]) for each in await listed(mesh, "fitness")] == [("feedback", 1)]
    assert (await app.agent())["improvement_status"]["reason"] == "collecting_feedback"

    await app.improve(retrain=False)
    await app.use(10, lambda *_: {"thumb": "down"}, user="bob")
    await app.use(40, lambda *_: {"thumb": "down"})
    await app.improve(retrain=True)
    request = await outsider.wait("train.requested")
    assert request["trigger_reason"] == "falling_score"
    await until(lambda: mesh.controller.metric("evomesh_live_score_fallen", environment="places"))

    async def has_its_feedback():
        return (await mesh.status(request["training_run_id"])).get("phase") == "waiting for a worker"

    await until(has_its_feedback)
    assert (await app.post("traffic/forget", user="bob"))["cancelled_runs"] == [request["training_run_id"]]
    await until(lambda: not list(mesh.home.rglob("calls.jsonl.gz")))
    await decided(mesh, "run_cancelled")

    async def counts_again():
        status = (await app.agent())["improvement_status"]
        return (status["reason"], status["new_episodes"]) == ("backing_off", 100)

    await until(counts_again)
