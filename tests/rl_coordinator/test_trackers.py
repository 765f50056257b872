"""Copies of runs in a real MLflow server, in files that TensorBoard reads, and in Weights & Biases offline."""

import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from unittest.mock import patch

import pytest
from sqlalchemy import select

from evomesh import AsyncClient
from evomesh.core.errors import Invalid
from evomesh.core.settings import Settings
from rl_coordinator.service import Coordinator
from rl_coordinator.tables import tracked_runs
from tests.support.broker import free_port, is_listening, until

SECRET = "password: opensesame1"


@pytest.fixture
async def mesh(mesh, novice, monkeypatch):
    monkeypatch.setattr("rl_coordinator.trackers.copier._RETRY_SECONDS", 0.1)
    mesh.settings |= {"EVOMESH_MODEL_ALIASES": {"tiny": novice}, "EVOMESH_DASHBOARD_URL": "https://mesh.example"}
    with patch.dict(os.environ, MLFLOW_DISABLE_TELEMETRY="true", WANDB_MODE="offline"):
        yield mesh


class MlflowServer:
    def __init__(self, folder):
        self._folder = folder
        self._port = free_port()
        self._process = None
        self.url = f"http://127.0.0.1:{self._port}"

    async def start(self):
        # The application that `mlflow server` runs, without its extra processes.
        store = {
            "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{self._folder}/mlflow.db",
            "_MLFLOW_SERVER_ARTIFACT_ROOT": ".",
        }
        command = [sys.executable, "-m", "flask", "--app", "mlflow.server:app", "run", "--port", str(self._port)]
        self._process = subprocess.Popen(command, env=os.environ | store)
        await until(lambda: is_listening(self._port))

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()


@pytest.fixture
def mlflow_server(tmp_path):
    server = MlflowServer(tmp_path)
    yield server
    server.kill()


async def all_copied(mesh):
    async def is_done():
        return not await mesh.coordinator.process.database.run(lambda sql: sql.execute(select(tracked_runs)).all())

    await until(is_done)


async def train(mesh, run_id, **settings):
    await mesh.train(run_id, **{"steps": 3, "eval_tasks": 4, "publish": "none", "system_prompt": SECRET} | settings)
    return await AsyncClient(mesh.coordinator.url, quiet=True).run(run_id)


async def curve(run, name="entropy"):
    return [(step["step"], pytest.approx(step[name])) for step in await run.metrics()]


async def send_again(mesh, tracker):
    """As after a kill between the copy and the note that it is done."""
    again = tracked_runs.insert().values(tracker=tracker, run=1)
    await mesh.coordinator.process.database.run(lambda sql: sql.execute(again))
    await all_copied(mesh)


async def test_mlflow_gets_every_step_once_though_it_was_down_for_the_whole_run(mesh, mlflow_server):
    from mlflow import MlflowClient

    mesh.settings |= {"EVOMESH_TRACKERS": "mlflow", "MLFLOW_TRACKING_URI": mlflow_server.url}
    await mesh.start("coordinator", "worker")
    run = await train(mesh, "mine")
    status = await run.wait()
    steps = await curve(run)
    await (await train(mesh, "stopped", steps=1000)).cancel()
    await mesh.train("broken", metric="loss")

    async def complains():
        return "Runs wait to be copied to mlflow" in json.dumps(await mesh.coordinator.health())

    await until(complains)
    await mesh.stop("coordinator")
    await mlflow_server.start()
    await mesh.start("coordinator")
    await all_copied(mesh)
    await send_again(mesh, "mlflow")

    client = MlflowClient(mlflow_server.url)
    copies = client.search_runs([client.get_experiment_by_name("evomesh").experiment_id])
    states = sorted((copy.info.run_name, copy.info.status) for copy in copies)
    assert states == [("broken", "FAILED"), ("mine", "FINISHED"), ("stopped", "KILLED")]
    (copy,) = (copy for copy in copies if copy.info.run_name == "mine")
    assert (
        sorted((point.step, point.value) for point in client.get_metric_history(copy.info.run_id, "entropy")) == steps
    )
    assert copy.data.metrics["test/task_success_rate"] == status.score
    assert (copy.data.params["learning_rate"], copy.data.params["system_prompt"]) == ("0.002", "password: [REDACTED]")
    assert copy.data.tags["evomesh.url"] == "https://mesh.example/#/runs/mine"

    client.delete_run(copy.info.run_id)
    await send_again(mesh, "mlflow")
    assert not await complains()


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data
    from tensorboard.util.tensor_util import make_ndarray

    reader = EventAccumulator(str(folder))
    reader.Reload()
    tags = [tag for tag in reader.Tags()["tensors"] if not tag.startswith("_hparams_")]
    values = {
        tag: [(event.step, make_ndarray(event.tensor_proto).item()) for event in reader.Tensors(tag)] for tag in tags
    }
    (session,) = reader.PluginTagToContent("hparams").values()
    return values, parse_session_start_info_plugin_data(session).hparams


def read_wandb(path):
    """A log of LevelDB: after 7 bytes of its own, each piece has a header of 7 bytes, within blocks of 32 KB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()
    records = defaultdict(list)
    position = 7
    pending = b""
    while position + 7 <= len(data):
        room = -position % 2**15
        if 0 < room < 7:
            position += room
        length = int.from_bytes(data[position + 4 : position + 6], "little")
        is_last = data[position + 6] in (1, 4)
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if is_last:
            record = Record.FromString(pending)
            records[record.WhichOneof("record_type")].append(getattr(record, record.WhichOneof("record_type")))
            pending = b""
    return records


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


async def test_tensorboard_and_wandb_get_a_run_and_an_outage_of_one_holds_up_neither_it_nor_the_other(mesh, tmp_path):
    import wandb

    board = tmp_path / "board"
    board.write_text("A file is in the way.")
    await mesh.start("coordinator", "worker")
    await (await train(mesh, "earlier", steps=1)).wait()
    await mesh.stop("coordinator")
    await mesh.start("coordinator", EVOMESH_TRACKERS="wandb, tensorboard", EVOMESH_TENSORBOARD_DIR=board)
    run = await train(mesh, "mine")
    status = await run.wait()

    def finished_in_wandb():
        copies = [read_wandb(path) for path in (mesh.home / "trackers/wandb").rglob("run-*.wandb")]
        return copies if copies and copies[0]["exit"] else None

    (copy,) = await until(finished_in_wandb)
    board.unlink()
    await all_copied(mesh)
    wandb.teardown()
    history = [as_dict(row.item) for row in copy["history"]]
    assert [(row["_step"], row["entropy"]) for row in history] == await curve(run)
    (started,) = copy["run"]
    assert (started.project, started.display_name) == ("evomesh", "mine")
    assert started.notes == "https://mesh.example/#/runs/mine"
    assert as_dict(started.config.update)["system_prompt"] == "password: [REDACTED]"
    summary = as_dict(item for update in copy["summary"] for item in update.update)
    assert summary["test/task_success_rate"] == status.score
    assert not copy["output_raw"]

    (folder,) = board.glob("*/*")
    assert folder == board / "fetch/mine"
    values, settings = read_tensorboard(folder)
    assert values["entropy"] == await curve(run)
    assert values["test/task_success_rate"] == [(3, status.score)]
    assert values["link"] == [(0, b"<https://mesh.example/#/runs/mine>")]
    assert settings["learning_rate"].number_value == 0.002

    (file,) = folder.iterdir()
    first_bytes = file.read_bytes()
    shutil.rmtree(folder)
    again = tracked_runs.insert().values(tracker="tensorboard", run=2)
    await mesh.coordinator.process.database.run(lambda sql: sql.execute(again))
    await all_copied(mesh)
    assert file.read_bytes() == first_bytes


def test_a_tracker_without_its_address_or_its_package_is_refused_at_the_start(monkeypatch):
    with pytest.raises(Invalid, match="set MLFLOW_TRACKING_URI"):
        Coordinator(Settings(EVOMESH_TRACKERS="mlflow"))
    monkeypatch.setattr("evomesh.core.extras.find_spec", lambda _: None)
    with pytest.raises(Invalid, match=r"Install evomesh with `\[wandb\]`"):
        Coordinator(Settings(EVOMESH_TRACKERS="wandb"))
