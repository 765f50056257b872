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
STATUS_FIELDS = """
    id run_id config status current_epoch total_epochs checkpoint_path final_reward mean_reward std_reward
    started_at completed_at created_at updated_at error_message exit_code
"""
TRAJECTORY_FIELDS = """
    id session_id trajectory_data event_count task_type environment agent_id
    published_to_hf hf_dataset_id hf_repo_url created_at updated_at
"""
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


async def request(mesh, method, path, body=None, **query):
    response = await mesh.coordinator.http.request(method, path, json=body, params=query)
    return response.raise_for_status().json()


async def bare_event(outsider, name, run_id):
    """Wait for a run's only event of a kind, and read it as PMOVES' consumers do: without an envelope."""

    def matching():
        return [event for event in outsider.documents(name) if event["training_run_id"] == run_id]

    [event] = await until(matching)
    return event


async def test_a_deployment_moves_over(mesh, outsider, hub, tmp_path):
    await outsider.jetstream.add_stream(name="AGENTGYM", subjects=["agentgym.>"])
    await outsider.jetstream.add_stream(name="GEOMETRY", subjects=["geometry.>", "tokenism.>"])
    await outsider.send("train.started", STARTED | {"training_run_id": "history"})
    piece_model(tmp_path / "small")
    with application(Crafting().app) as server:
        Path(".env").write_text(DOTENV.format(broker=mesh.broker.url, token=TOKEN, server=server))
        settings = load_settings()
        mesh.settings |= settings.model_dump(by_alias=True, include=settings.model_fields_set)
        env_servers = {"pmoves-hirag": {"tasks": [0, 9], "max_new_tokens": 2}}  # to keep the test short
        await mesh.start("coordinator", "controller", "publisher")
        await mesh.start("worker", EVOMESH_MODEL_ALIASES={MODEL: tmp_path / "small"}, EVOMESH_ENV_SERVERS=env_servers)
        await check_each_way_to_start_a_run(mesh, outsider, hub)

    trajectory_id = await check_reported_steps_become_a_trajectory(mesh, outsider)
    await check_an_outside_trainers_runs_are_published(mesh, outsider, hub, trajectory_id)

    datasets = await request(mesh, "GET", "/agentgym/datasets")
    assert datasets["count"] == 6
    runs = await request(mesh, "GET", "/agentgym/train/jobs")
    assert runs["count"] == 3  # none from the stream's history
    health = await request(mesh, "GET", "/healthz")
    assert health["huggingface"] == "connected"
    controller_config = await mesh.controller.http.get("/config")
    assert controller_config.json()["poll_seconds"] == 120
    enveloped = [json.loads(body) for _, body in outsider.heard if b'"payload"' in body]
    assert enveloped == []
    assert await mesh.rejected() == []


async def check_each_way_to_start_a_run(mesh, outsider, hub):
    accepted = await request(mesh, "POST", "/agentgym/train/start", START)
    assert accepted["environment"] == "pmoves-hirag"
    assert accepted["population_id"] == "pop-9"
    assert accepted["status"] == "pending"
    await outsider.send("train.started", envelope("train.started", STARTED, source="evo-controller"))
    trainer_config = {"trainer": {"total_epochs": 1}, "critic": {"strategy": "fsdp"}}
    await request(mesh, "POST", "/agentgym/train/start", trainer_config, run_id="run-wren")

    for run_id, epochs in ((accepted["training_run_id"], 2), ("run-heron", 1), ("run-wren", 1)):
        published = await bare_event(outsider, "model.published", run_id)
        status = await ended(mesh, run_id)
        assert status.keys() >= set(STATUS_FIELDS.split())
        assert status["status"] == "completed"
        assert status["current_epoch"] == epochs
        assert status["total_epochs"] == epochs

        completed = await bare_event(outsider, "train.completed", run_id)
        assert completed["run_id"] == run_id
        assert completed["model_id"] == MODEL
        assert completed["epoch"] == epochs

        assert published["dataset_id"] == f"acme/agentgym-{run_id}"
        assert published["mean_reward"] == completed["mean_reward"]
        assert published["trajectory_count"] == len(completed["trajectory_ids"])
        assert "hf_id" not in published
        benchmark = await bare_event(outsider, BENCHMARK, run_id)
        assert benchmark["repo_url"] == published["repo_url"]
        assert any(name.endswith(".parquet") for name in hub["dataset", published["dataset_id"]].files)


async def check_reported_steps_become_a_trajectory(mesh, outsider):
    """Returns the trajectory's id."""
    session = str(uuid4())
    step = {"session_id": session, "type": "retrieval_step", "task_type": "multi_hop", "environment": "pmoves-hirag"}
    await outsider.send("geometry.event.v1", step | {"ts": "2026-05-02T06:01:00Z", "query": "ferry times"})
    await outsider.send("hf.model.downloaded.v1", {"model_id": MODEL, "path": "/models/x", "timestamp": 17.25})
    await outsider.drained("rl-coordinator", "geometry.event.v1", "GEOMETRY")

    listing = await request(mesh, "GET", "/agentgym/trajectories", session_id=session, limit=10)
    [trajectory] = listing["trajectories"]
    assert trajectory.keys() >= set(TRAJECTORY_FIELDS.split())
    assert [event["data"]["query"] for event in trajectory["trajectory_data"].values()] == ["ferry times"]
    return trajectory["id"]


async def check_an_outside_trainers_runs_are_published(mesh, outsider, hub, trajectory_id):
    result = {
        "model_id": MODEL,
        "population_id": "pop-9",
        "fitness_metrics": {"avg_reward": 0.5},
        "epoch": 3,
        "generation": 1,
    }
    relayed = result | {"training_run_id": "relayed", "trajectory_ids": [trajectory_id]}
    event = {"topic": subject("train.completed"), "source": "evo-controller", "payload": relayed}
    await request(mesh, "POST", "/events/publish", event)
    bare = result | {"training_run_id": "bare", "trajectory_ids": [trajectory_id, "episode-1"]}
    await outsider.send("train.completed", bare)
    for run_id in ("relayed", "bare"):
        published = await bare_event(outsider, "model.published", run_id)
        assert published["trajectory_count"] == 1
        assert published["mean_reward"] == 0.5
        assert "private" not in published

    query = {"dataset_name": "ferries", "private": "true"}
    dataset = await request(mesh, "POST", "/agentgym/dataset/publish", [trajectory_id], **query)
    assert dataset["dataset_id"] == "acme/ferries"
    assert dataset["private"] is True
    assert hub["dataset", "acme/ferries"].private
