"""What a worker on this machine would train on."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec

from evomesh.cli.checks.finding import Finding, sentence
from evomesh.core.settings import Settings

_LEAST_GB = 3


def device(settings: Settings) -> Finding:
    if not find_spec("torch"):
        return Finding("skipped", "There is no torch, so no worker runs here.", "For one, install the `train` extra.")
    done = subprocess.run([sys.executable, "-P", "-m", "evomesh.model.probe"], capture_output=True, text=True)
    if done.returncode:
        cause = sentence(done.stderr.strip().rpartition("\n")[2] or f"It ended with status {done.returncode}")
        cure = "Install the `train` extra again, with a torch that suits the driver. CUDA_VISIBLE_DEVICES= hides a GPU."
        return Finding("failed", f"torch does not work: {cause}", cure)
    found = json.loads(done.stdout.strip().rpartition("\n")[2])
    detail = (
        f"{found['device']} ({found['name']}), {found['free_gb']:.1f} GB free, torch {found['torch']}. "
        f"The default model is {settings.base_model or found['model']}."
    )
    if found["device"] == "cpu" and _has_gpu():
        cure = "Install torch's CUDA build and a driver that suits it, and check CUDA_VISIBLE_DEVICES."
        return Finding("warning", f"There is an NVIDIA GPU, which torch does not see. {detail}", cure)
    if found["free_gb"] < _LEAST_GB:
        return Finding("warning", detail, f"The demo takes {_LEAST_GB} GB. Free some, or lower memory_budget_gb.")
    return Finding("ok", detail)


def _has_gpu() -> bool:
    program = shutil.which("nvidia-smi")
    return bool(program and b"GPU " in subprocess.run([program, "-L"], capture_output=True).stdout)
