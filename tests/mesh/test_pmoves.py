"""Moving from PMOVES: its variables, its requests and events, and a consumer that reads only bare payloads."""

import json
from pathlib import Path
from uuid import uuid4

from evomesh.core.settings import load_settings
from tests.support.broker import BENCHMARK, envelope, subject, until
from tests.support.crafting import Crafting
from tests.support.hub import TOKEN
from tests.support.runners import ended
from tests.support.toys import piece_model
from tests.support.web import application

MODEL = "Qwen/Qwen3-8B"
WEIGHTS = {"task_success_weight": 0.4, "retrieval_quality_weight": 0.3, "cgp_fitness_weight": 0.2}
START = {
    "environment": "pmoves-hirag",
    "base_model": MODEL,
    "population_id": "pop-9",
    "training_config": {
        "algorithm": "ppo",
        "horizon": 1,
        "num_epochs": 2,
        "batch_size": 1,
        "learning_rate": 1e-6,
        "kl_coef": 0.001,
    },
    "geometry_config": WEIGHTS | {"efficiency_weight": 0.1, "parameter_pack_id": None, "namespace": "pmoves.harbour"},
}
STARTED = {
    "training_run_id": "run-heron",
    "environment": "pmoves-hirag",
    "trigger_reason": "scheduled",
    "population_id": None,
    "algorithm": "reinforce++",
    "horizon": 1,
    "num_epochs": 1,
    "learning_rate": 1e-6,
    "geometry_config": WEIGHTS,
    "timestamp": "2026-05-02T06:00:00Z",
}
STATUS = "id run_id config status current_epoch total_epochs checkpoint_path final_reward mean_reward std_reward"
STATUS += " started_at completed_at created_at updated_at error_message exit_code"
TRAJECTORY = "id session_id trajectory_data event_count task_type environment agent_id"
TRAJECTORY += " published_to_hf hf_dataset_id hf_repo_url created_at updated_at"
DOTENV = """
NATS_URL={broker}
HF_TOKEN={token}  # add your token
HF_ORG=acme
LOG_LEVEL=info
SUPABASE_URL=  # optional
AGENTGYM_ENABLE=true
AGENTGYM_BASE_MODEL=Qwen/Qwen3-8B
AGENTGYM_ENV_URL={server}
AGENTGYM_DEFAULT_ALGORITHM=ppo
AGENTGYM_DEFAULT_EPOCHS=25
AGENTGYM_HORIZON_SCHEDULE=5,10,15
AGENTGYM_TASK_SUCCESS_WEIGHT=0.4
AGENTGYM_PBT_POPULATION_SIZE=8
EVOSWARM_POLL_SECONDS=120
EVOSWARM_NAMESPACE=
EVOMESH_WIRE=bare
"""


async def test_a_deployment_moves_over(mesh, outsider, hub, tmp_path):
    async def ask(method, path, body=None, **query):
        return (await mesh.coordinator.http.request(method, path, json=body, params=query)).raise_for_status().json()

    async def heard(name, run_id):
        """As its consumers read: the keys at the top, and no envelope."""
        [one] = await until(lambda: [one for one in outsider.documents(name) if one["training_run_id"] == run_id])
        return one

    await outsider.jetstream.add_stream(name="AGENTGYM", subjects=["agentgym.>"])
    await outsider.jetstream.add_stream(name="GEOMETRY", subjects=["geometry.>", "tokenism.>"])
    await outsider.send("train.started", STARTED | {"training_run_id": "history"})
    piece_model(tmp_path / "small")
    with application(Crafting().app) as server:
        Path(".env").write_text(DOTENV.format(broker=mesh.broker.url, token=TOKEN, server=server))
        settings = load_settings()
        mesh.settings |= settings.model_dump(by_alias=True, include=settings.model_fields_set)
        ours = {"pmoves-hirag": {"tasks": [0, 9], "max_new_tokens": 2}}  # to keep it short, like the small model
        await mesh.start("coordinator", "controller", "publisher")
        await mesh.start("worker", EVOMESH_MODEL_ALIASES={MODEL: tmp_path / "small"}, EVOMESH_ENV_SERVERS=ours)

        accepted = await ask("POST", "/agentgym/train/start", START)
        assert (accepted["environment"], accepted["population_id"], accepted["status"]) == (
            "pmoves-hirag",
            "pop-9",
            "pending",
        )
        await outsider.send("train.started", envelope("train.started", STARTED, source="evo-controller"))
        await ask(
            "POST",
            "/agentgym/train/start",
            {"trainer": {"total_epochs": 1}, "critic": {"strategy": "fsdp"}},
            run_id="run-wren",
        )
        for run_id, epochs in ((accepted["training_run_id"], 2), ("run-heron", 1), ("run-wren", 1)):
            published, status = await heard("model.published", run_id), await ended(mesh, run_id)
            assert status.keys() >= set(STATUS.split())
            assert (status["status"], status["current_epoch"], status["total_epochs"]) == ("completed", epochs, epochs)
            completed = await heard("train.completed", run_id)
            assert (completed["run_id"], completed["model_id"], completed["epoch"]) == (run_id, MODEL, epochs)
            assert (published["dataset_id"], published["mean_reward"]) == (
                f"acme/agentgym-{run_id}",
                completed["mean_reward"],
            )
            assert (published["trajectory_count"], "hf_id" in published) == (len(completed["trajectory_ids"]), False)
            assert (await heard(BENCHMARK, run_id))["repo_url"] == published["repo_url"]
            assert any(name.endswith(".parquet") for name in hub["dataset", published["dataset_id"]].files)

    # Its own trainer, with the steps that its agents have reported.
    session = str(uuid4())
    step = {"session_id": session, "type": "retrieval_step", "task_type": "multi_hop", "environment": "pmoves-hirag"}
    await outsider.send("geometry.event.v1", step | {"ts": "2026-05-02T06:01:00Z", "query": "ferry times"})
    await outsider.send("hf.model.downloaded.v1", {"model_id": MODEL, "path": "/models/x", "timestamp": 17.25})
    await outsider.drained("rl-coordinator", "geometry.event.v1", "GEOMETRY")
    [row] = (await ask("GET", "/agentgym/trajectories", session_id=session, limit=10))["trajectories"]
    assert row.keys() >= set(TRAJECTORY.split())
    assert [event["data"]["query"] for event in row["trajectory_data"].values()] == ["ferry times"]

    report = {
        "model_id": MODEL,
        "population_id": "pop-9",
        "fitness_metrics": {"avg_reward": 0.5},
        "epoch": 3,
        "generation": 1,
    }
    relayed = {"topic": subject("train.completed"), "source": "evo-controller"}
    await ask(
        "POST",
        "/events/publish",
        relayed | {"payload": report | {"training_run_id": "relayed", "trajectory_ids": [row["id"]]}},
    )
    await outsider.send(
        "train.completed", report | {"training_run_id": "bare", "trajectory_ids": [row["id"], "episode-1"]}
    )
    for run_id in ("relayed", "bare"):
        published = await heard("model.published", run_id)
        assert (published["trajectory_count"], published["mean_reward"], "private" in published) == (1, 0.5, False)
    named = await ask("POST", "/agentgym/dataset/publish", [row["id"]], dataset_name="ferries", private="true")
    assert (named["dataset_id"], named["private"], hub["dataset", "acme/ferries"].private) == (
        "acme/ferries",
        True,
        True,
    )
    assert (await ask("GET", "/agentgym/datasets"))["count"] == 6

    assert (await ask("GET", "/agentgym/train/jobs"))["count"] == 3  # none from the stream's history
    assert (await ask("GET", "/healthz"))["huggingface"] == "connected"
    assert (await mesh.controller.http.get("/config")).json()["poll_seconds"] == 120
    assert [json.loads(body) for _, body in outsider.heard if b'"payload"' in body] == []
    assert await mesh.rejected() == []
