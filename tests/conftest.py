import fcntl
import gc
import logging
import os

import pytest
import torch
from hypothesis import settings

from evomesh.cli.local.nats_server import find_nats_server
from evomesh.core.settings import Settings
from evomesh.model import hardware
from tests.support import models
from tests.support.broker import Broker, Outsider
from tests.support.cluster import seaweed
from tests.support.hub import serving
from tests.support.mesh import Mesh
from tests.support.postgres import postgres
from tests.support.runners import Runners

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny models gain nothing from more, and the mesh needs a core too
hardware.set_precision("float32")  # so that results are the same on every CPU. The tests of bf16 ask for it.
gc.set_threshold(50_000)  # one process holds a whole mesh, so the default collects far too often

SLOW_FIXTURES = {"nats_server", "novice", "postgres_server", "postgres", "database_url", "store", "s3", "hub"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out slow tests, and those that need a server")
    parser.addoption("--postgres", action="store_true", help="run every mesh of the tests on PostgreSQL")


def is_slow(item):
    return bool(item.get_closest_marker("slow") or SLOW_FIXTURES & set(item.fixturenames))


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if is_slow(item)])
        items[:] = [item for item in items if not is_slow(item)]

    # The longest files go first, or one process would be left with them at the end.
    longest = [
        "manual",
        "end_to_end",
        "improving",
        "engines",
        "local_mesh",
        "vllm",
        "serving",
        "traffic",
        "runtimes",
        "clients",
        "standby",
        "verdicts",
        "dashboard",
        "supabase",
        "hub",
        "dashboard_truth",
        "controller",
        "best_checkpoint",
        "upgrades",
        "notebook",
        "python_client",
        "dashboard_use",
        "trackers",
        "damage",
        "populations",
        "budgeted_populations",
        "own_tasks",
        "planning",
        "lineage",
        "devices",
        "own_agents",
        "trajectories",
        "results",
        "upkeep",
        "ranks",
        "endpoint",
        "trainer",
        "worker",
        "teachers",
        "judged_runs",
        "improving_agents",
        "official_splits",
        "cluster",
        "learning_from_logs",
    ]
    places = {f"test_{name}.py": place for place, name in enumerate(longest)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


def pytest_runtest_logstart():
    """Or each collection, as a worker makes after a run, would walk through all that earlier tests have left."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish(session):
    skipped = session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped")
    if skipped and os.environ.get("CI"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Neither the developer's settings nor their .env reach a test."""
    monkeypatch.chdir(tmp_path)
    for name in (*(field.alias for field in Settings.model_fields.values()), "SUPABASE_SERVICE_KEY", "SUPABASE_KEY"):
        monkeypatch.delenv(name, raising=False)
    if "SSL_CERT_DIR" in os.environ:  # the folder is read as needed, but each new client would parse the whole file
        monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("EVOMESH_PRECISION", "float32")
    yield
    hardware.set_precision("float32")
    assert torch.get_default_dtype() == torch.float32  # or later tests would fail, far from the cause


@pytest.fixture(autouse=True)
def loggers_left_alone():
    """Or a later test of the same process would miss its lines, in some orders only."""
    yield
    packages = ("evomesh", "evo_controller", "rl_coordinator", "rl_worker", "hf_publisher", "inference_server")
    ours = [logging.getLogger(name) for name in list(logging.root.manager.loggerDict) if name.startswith(packages)]
    assert [logger for logger in ours if logger.level or logger.disabled or not logger.propagate] == []
    assert (logging.root.level, logging.root.manager.disable) == (logging.WARNING, logging.NOTSET)


@pytest.fixture
def little_traffic(monkeypatch):
    """Of so few calls, chance would sometimes hold out too few for a test."""
    monkeypatch.setattr("evo_controller.monitoring.live._REST_FACTOR", 0)
    monkeypatch.setattr("evomesh.data.feedback.HELD_OUT_SHARE", 0.4)


@pytest.fixture(scope="session")
def nats_server():
    return find_nats_server(print)


@pytest.fixture(scope="session")
def novice(tmp_path_factory):
    """Made once, by whichever of the test processes asks first."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if os.environ.get("PYTEST_XDIST_WORKER") else own
    with (shared / "novice.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (shared / "novice").exists():
            models.novice(own / "making")
            (own / "making").rename(shared / "novice")
    return shared / "novice"


@pytest.fixture(scope="session")
def postgres_server():
    with postgres() as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    with seaweed() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request):
    return request.getfixturevalue("postgres_server").fresh() if request.param == "postgresql" else None


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "hub") as hub:
        yield hub


@pytest.fixture
def broker(nats_server, tmp_path):
    broker = Broker(nats_server, tmp_path / "broker")
    broker.start()
    yield broker
    broker.kill()


@pytest.fixture
async def outsider(broker):
    outsider = await Outsider().connect(broker.url)
    yield outsider
    await outsider.client.close()


@pytest.fixture
async def mesh(broker, tmp_path, request):
    mesh = Mesh(broker, tmp_path / "a home [1] 100%")
    if request.config.getoption("postgres"):
        mesh.settings["DATABASE_URL"] = request.getfixturevalue("postgres_server").fresh()
    yield mesh
    await mesh.stop()


@pytest.fixture
async def runners(mesh):
    runners = Runners(mesh)
    yield runners
    await runners.stop()
