"""Trajectories in and out of a running coordinator, and into TRL."""

import asyncio
import json
from pathlib import Path
from uuid import uuid4

import pytest
from datasets import load_dataset

from tests.support.broker import envelope, until
from tests.support.episodes import YOUTU, calling, chat, export, files_in, jsonl, load, publish, tool, upload


@pytest.fixture
async def mesh(mesh, novice):
    mesh.settings["EVOMESH_MODEL_ALIASES"] = {"tiny": novice}
    await mesh.start("coordinator", "publisher")
    return mesh


async def get(mesh, path, **query):
    return (await mesh.coordinator.http.get(f"/agentgym/{path}", params=query)).json()


async def test_importing_twice_adds_nothing_and_a_bad_row_stores_none(mesh):
    many = [chat(str(number), "a") for number in range(1200)]
    assert "line 1201" in (await upload(mesh, jsonl(many) + b"{"))["detail"]
    assert (await get(mesh, "stats"))["total_trajectories"] == 0
    assert await upload(mesh, [*YOUTU, YOUTU[0]]) == {"rows": 3, "added": 2, "known": 1, "good": 0, "bad": 0}
    counts = await asyncio.gather(upload(mesh, [*many, *YOUTU]), upload(mesh, many))
    assert sum(reply["added"] for reply in counts) == 1200
    for format in ("jsonl", "parquet"):
        counts = await upload(mesh, await export(mesh, format=format))
        assert (counts["rows"], counts["added"], counts["known"]) == (1202, 0, 1202)


async def test_filters_and_the_training_forms_keep_held_out_episodes_apart(mesh):
    rewards = {"5": 0, "4": 1, "4?": 0.5}
    group = [chat("2+2", reply, reward=reward, success=reward == 1) for reply, reward in rewards.items()]
    await upload(mesh, group, run_id="a")
    await upload(mesh, [chat("1+1", "2", reward=1), chat("1+1", "two", reward=1), YOUTU[1]], run_id="b")
    await upload(mesh, [chat("3+3", "6", reward=1), chat("3+3", "7", reward=0)], split="test")
    await upload(mesh, [chat("3+3", "six", reward=1), chat("3+3", "seven", reward=0)])  # these lost their label

    async def replies(**query):
        return [row["messages"][-1]["content"] for row in await export(mesh, **query)]

    assert await replies(run_id="a", min_reward=0.5) == ["4", "4?"]
    assert await replies(split="train", max_reward=0) == ["5"]
    assert await replies(form="sft") == ["4", "2", "two"]
    assert await replies(form="sft", split="test", min_reward=1) == ["6"]
    [pair] = await export(mesh, form="dpo")
    assert [pair[key][0]["content"] for key in ("prompt", "chosen", "rejected")] == ["2+2", "4", "5"]
    assert "No pair matches" in (await get(mesh, "trajectories/export", form="dpo", run_id="b"))["detail"]
    assert "nearest known one is run_id" in (await get(mesh, "trajectories/export", run="a"))["detail"]

    splits = load(files_in((await publish(mesh, "all")).json()["repo_url"]))
    assert {row["messages"][0]["content"] for row in splits["train"]} == {"2+2", "1+1", "富士山は?"}
    assert len(splits["test"]) == 4


@pytest.mark.filterwarnings("ignore")
async def test_trls_trainers_take_a_step_on_the_exports_of_a_run_and_of_tool_calls(mesh, outsider, novice):
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    await mesh.start("worker")
    await mesh.train("run", steps=2)
    completed = await outsider.wait("train.completed")
    rows = await export(mesh, run_id="run")
    assert [row["id"] for row in rows] == completed["trajectory_ids"]
    await upload(mesh, [YOUTU[0] | {"reward": 1}, YOUTU[0] | chat(YOUTU[0]["messages"][0]["content"], "No.", reward=0)])
    successes = sum(row["success"] for row in rows if row["split"] == "train")

    for form, trainer, config in (("sft", SFTTrainer, SFTConfig), ("dpo", DPOTrainer, DPOConfig)):
        for format, builder in (("jsonl", "json"), ("parquet", "parquet")):
            file = Path(f"{form}.{format}")
            file.write_bytes(await export(mesh, form=form, format=format))
            dataset = load_dataset(builder, data_files=str(file), cache_dir="cache", split="train")
            if form == "sft":
                assert len(dataset) == successes + 1, "the imported row with a reward of 0 is left out"
            else:
                assert len(dataset) > 4
            assert json.loads(dataset[-1]["tools"]) == YOUTU[0]["tools"]
            size = {"per_device_train_batch_size": len(dataset), "max_steps": 1, "save_strategy": "no"}
            arguments = config("out", use_cpu=True, bf16=False, report_to="none", disable_tqdm=True, **size)
            result = await asyncio.to_thread(trainer(str(novice), args=arguments, train_dataset=dataset).train)
            assert result.global_step == 1
            assert result.training_loss > 0


async def test_load_dataset_gives_back_unlike_tools_and_arguments(mesh, monkeypatch):
    monkeypatch.setattr("hf_publisher.exports.repository_builder._MAX_EPISODES_PER_FILE", 5000)
    arguments = [{"n": 1}, {"n": "1"}, {}, {"n": 0.1 + 0.2, "m": [None]}]
    tools = [[tool("a", n="integer")], [tool("b", n="string", m="array"), tool("c")]]
    rows = [
        {"messages": [{"role": "user", "content": str(n)}, calling("a", arguments[n % 4])], "tools": tools[n % 2]}
        for n in range(5002)
    ]
    rows[-1] = rows[-1] | {
        "reward": 1 / 3,
        "messages": [*rows[-1]["messages"], calling("c", {}, reasoning_content="Hm.")],
    }
    await upload(mesh, rows)
    files = files_in((await publish(mesh, "tools")).json()["repo_url"])
    assert sum(name.endswith(".parquet") for name in files) == 2
    train = load(files)["train"]
    for index in (0, 1, 2, 3, 5001):
        expected = {"reward": None} | rows[index]
        assert json.dumps({key: train[index][key] for key in expected}) == json.dumps(expected)


async def test_events_with_one_session_make_one_trajectory_that_another_trainer_can_publish(mesh, outsider):
    session = str(uuid4())
    step = {"type": "lookup", "ts": "2026-05-01T10:00:00Z", "payload": [1], "task_type": "hop"}
    repeated = envelope("tokenism.geometry.event.v1", {"session": session, "environment": "maps"})
    for body in (step | {"session_id": session}, step | {"session_id": "named"}, step):
        await outsider.send("geometry.event.v1", body)
    for _ in range(2):
        await outsider.send("tokenism.geometry.event.v1", repeated)
    await outsider.send("hf.model.downloaded.v1", {"model_id": "org/model", "path": "/m", "timestamp": 12.5})
    for name in ("geometry.event.v1", "tokenism.geometry.event.v1", "hf.model.downloaded.v1"):
        await outsider.drained("rl-coordinator", name)
    [row] = (await get(mesh, "trajectories", session_id=session))["trajectories"]
    assert row["event_count"] == 2
    assert row["task_type"] == "hop"
    assert row["environment"] == "maps"
    assert await mesh.rejected() == []
    event = {"timestamp": step["ts"], "subject": "geometry.event.v1", "event_type": "lookup"}
    assert event | {"data": step | {"session_id": session}} in row["trajectory_data"].values()
    assert await get(mesh, f"trajectories/{row['id']}") == row

    report = {"trajectory_ids": [row["id"], "episode-1", str(uuid4())], "fitness_metrics": {"avg_reward": 0.25}}
    for _ in range(2):
        await outsider.send("train.completed", report | {"training_run_id": "theirs", "model_id": "/home/me/model"})
    published = await outsider.wait("model.published")
    assert published["dataset_id"] == "local/agentgym-theirs"
    assert published["trajectory_count"] == 1
    assert published["mean_reward"] == 0.25
    assert len(published["warnings"]) == 2
    assert not published.keys() & {"gate", "model_url", "hf_id"}
    files = files_in(published["repo_url"])
    assert b"/home/me" not in files["README.md"]
    assert load(files)["train"][0]["metadata"]["events"] == row["trajectory_data"]

    assert (await get(mesh, f"trajectories/{row['id']}"))["hf_repo_url"] == published["repo_url"]
    counts = {"total_trajectories": 2, "total_events": 3, "unpublished_count": 1, "published_count": 1}
    assert await get(mesh, "trajectories/stats") == counts
    assert await get(mesh, "stats") == counts | {"nats_connected": True, "supabase_connected": False}
    assert (await get(mesh, "trajectories", unpublished_only=True))["count"] == 1
    assert (await publish(mesh, "named", session_id="named")).json()["trajectory_count"] == 1
    datasets = (await get(mesh, "datasets"))["datasets"]
    assert [dataset["dataset_id"] for dataset in datasets] == ["local/named", "local/agentgym-theirs"]
    assert await until(lambda: not list(mesh.home.glob("artifacts/selections/*")))
    assert len(outsider.events("model.published")) == 1


async def test_a_later_import_can_hold_rows_out(mesh):
    await upload(mesh, [chat("q", "a"), chat("held", "out")])
    await upload(mesh, [chat("held", "out")], split="test")
    assert [row["messages"] for row in await export(mesh, form="sft")] == [chat("q", "a")["messages"]]


async def test_a_dataset_grows_under_its_name_and_what_it_drops_is_unpublished(mesh):
    for count, question in enumerate("abc", 1):
        await upload(mesh, [chat(question, "x")], run_id=question)
        assert (await publish(mesh, "set")).json()["trajectory_count"] == count
    await publish(mesh, "set", run_id="b")
    unpublished = (await get(mesh, "trajectories", unpublished_only=True))["trajectories"]
    assert [row["agent_id"] for row in unpublished] == ["c", "a"]


async def test_the_routes_say_what_is_wrong(mesh):
    http = mesh.coordinator.http
    await upload(mesh, YOUTU)
    (mesh.home / "published/datasets/local/mine").mkdir(parents=True)
    (mesh.home / "published/datasets/local/mine/notes.txt").write_text("keep")
    for response, status, words in (
        (await http.get("/agentgym/trajectories/episode-1"), 400, "not a UUID"),
        (await http.get(f"/agentgym/trajectories/{uuid4()}"), 404, "no trajectory"),
        (await publish(mesh, "../up"), 422, "dataset_name"),
        (await publish(mesh, "agentgym-run"), 422, "kept for runs"),
        (await publish(mesh, "set", ["episode-1"]), 422, "ids.0"),
        (await publish(mesh, "set", []), 422, "no such trajectory"),
        (await publish(mesh, "mine"), 422, "did not write it"),
    ):
        assert response.status_code == status, response.text
        assert words in response.json()["detail"]


async def test_imported_pairs_with_one_prompt_are_exported_as_they_came(mesh):
    pairs = [("best", "fair"), ("fair", "poor")]
    await upload(mesh, [{"prompt": "q", "chosen": chosen, "rejected": rejected} for chosen, rejected in pairs])
    rows = await export(mesh, form="dpo")
    assert [(row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in rows] == pairs
