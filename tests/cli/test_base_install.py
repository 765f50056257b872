"""The base install is a light client. These tests run evomesh where only its packages can be imported."""

import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.broker import ROOT, free_port

IMPORT_EVERYTHING = """
import importlib, pkgutil
from evomesh import Context, Environment, agent, cli, sdk

for package in (cli, sdk):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
"""


def base_packages():
    """The names of evomesh's own dependencies and of theirs, by the versions that are installed."""
    pending = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {"evomesh"}
    while pending:
        requirement = Requirement(pending.pop())
        name = canonicalize_name(requirement.name)
        if name in names or (requirement.marker and not requirement.marker.evaluate({"extra": ""})):
            continue
        assert not requirement.extras, f"What {requirement} brings would not be counted"
        names.add(name)
        pending += distribution(name).requires or []
    return names


@pytest.fixture(scope="module")
def base_site(tmp_path_factory):
    """A folder with links to the base packages, and to nothing else."""
    site = tmp_path_factory.mktemp("site")
    for name in base_packages():
        installed = distribution(name)
        for entry in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            (site / entry).symlink_to(installed.locate_file(entry))
    return site


@pytest.fixture
def base_python(base_site):
    def run(*arguments, **settings):
        environment = os.environ | settings
        environment["PYTHONPATH"] = f"{ROOT / 'src'}{os.pathsep}{base_site}"
        environment["EVOMESH_URL"] = f"http://127.0.0.1:{free_port()}"
        environment["NATS_URL"] = f"nats://127.0.0.1:{free_port()}"
        command = [sys.executable, "-S", *arguments]  # -S leaves out site-packages
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)

    Path("sums.csv").write_text("question,answer\n" + "".join(f"{n} + 1,{n + 1}\n" for n in range(100)))
    Path("mine.py").write_text("import evomesh\n@evomesh.agent(tasks=range(50))\ndef mine(task, context): ...")
    Path("chats.jsonl").write_text(
        json.dumps({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]})
    )
    Path("rows.parquet").write_bytes(b"PAR1" + bytes(100) + b"PAR1")
    return run


def test_it_has_at_most_25_packages_and_none_of_the_servers():
    names = base_packages()
    assert len(names) <= 25, sorted(names)
    assert not names & {"fastapi", "huggingface-hub", "numpy", "pyarrow", "scipy", "sqlalchemy", "supabase", "torch"}


def test_the_sdk_and_every_command_import_nothing_else(base_python):
    done = base_python("-c", IMPORT_EVERYTHING)
    assert done.returncode == 0, done.stderr
    assert "No module named 'sqlalchemy'" in base_python("-c", "import sqlalchemy").stderr


def test_a_dry_run_plans_without_the_model_and_names_the_extra(base_python):
    done = base_python("-m", "evomesh", "train", "--tasks", "sums.csv", "--dry-run")
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == 100
    assert "needs the `train` extra" in done.stderr
    assert "The plan:" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "--help",
        "envs",
        "envs check search",
        "train fetch --dry-run",
        "runner mine.py --dry-run",
        "train --agent mine.py --dry-run",
        "import chats.jsonl --run-id chats --dry-run",
    ],
)
def test_a_command_that_needs_no_mesh_works(base_python, command):
    done = base_python("-m", "evomesh", *command.split())
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("up", "train"),
        ("up --workers 0", "server"),
        ("demo", "train"),
        ("serve coordinator", "server"),
        ("serve worker", "train"),
        ("train --tasks rows.parquet", "server"),
        ("import rows.parquet --dry-run", "server"),
    ],
)
def test_a_command_that_needs_an_extra_names_it(base_python, command, extra):
    done = base_python("-m", "evomesh", *command.split())
    assert done.returncode == 1
    assert f"needs the `{extra}` extra" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_the_doctor_skips_the_checks_that_need_an_extra(base_python):
    address = f"127.0.0.1:{free_port()}"
    settings = {
        "DATABASE_URL": f"postgresql://me@{address}/none",
        "HF_TOKEN": "hf_made_up",
        "HF_ENDPOINT": f"http://{address}",
        "SUPABASE_URL": f"http://{address}",
        "SUPABASE_SERVICE_ROLE_KEY": "sb_secret_made_up",
    }
    done = base_python("-m", "evomesh", "doctor", "--json", **settings)
    reports = {report["check"]: report for report in json.loads(done.stdout)["checks"]}
    for check, extra in {"database": "cluster", "hub_token": "server", "supabase": "server", "device": "train"}.items():
        assert reports[check]["status"] == "skipped"
        assert f"`{extra}` extra" in str(reports[check])
