"""Checks the device that a worker on this machine would train on."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

from pydantic import BaseModel

from evomesh.cli.checks.finding import Finding, sentence
from evomesh.core.settings import Settings
from evomesh.core.text import last_line

_MIN_FREE_GB = 3
_MIN_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version


class _Probe(BaseModel):
    """What `evomesh.model.probe` prints."""

    device: str
    name: str
    free_gb: float
    torch: str
    cuda: str | None  # the version that torch was built for
    model: str
    lacks_kernels: bool  # which this CPU could use


def device(settings: Settings) -> Finding:
    if not find_spec("torch") or not find_spec("transformers"):
        detail = "Without torch and transformers, no worker runs here."
        return Finding("skipped", detail, "For a worker, install the `train` extra.")
    process = subprocess.run([sys.executable, "-P", "-m", "evomesh.model.probe"], capture_output=True, text=True)
    if process.returncode:
        cause = sentence(last_line(process.stderr) or f"It ended with status {process.returncode}")
        fix = "Install the `train` extra again, with a torch that suits the driver. CUDA_VISIBLE_DEVICES= hides a GPU."
        return Finding("failed", f"torch does not work: {cause}", fix)

    probe = _Probe.model_validate_json(last_line(process.stdout))
    detail = (
        f"{probe.device} ({probe.name}), {probe.free_gb:.1f} GB free, torch {probe.torch}. "
        f"The default model is {settings.base_model or probe.model}."
    )
    driver = _gpu_driver() if probe.device == "cpu" else None
    if driver:
        cause, fix = _why_unused(probe.cuda, driver)
        return Finding("warning", f"There is an NVIDIA GPU, but it is unused: {cause}. {detail}", fix)
    if probe.free_gb < _MIN_FREE_GB:
        return Finding("warning", detail, f"The demo takes {_MIN_FREE_GB} GB. Free some, or lower memory_budget_gb.")
    if probe.lacks_kernels:
        fix = "The CPU kernels could not be built, so training is slower. Install gcc, or see a worker's log."
        return Finding("warning", detail, fix)
    return Finding("ok", detail)


def _gpu_driver() -> int | None:
    """The major version of NVIDIA's driver, if it has a GPU."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return None
    query = [program, "--query-gpu=driver_version", "--format=csv,noheader"]
    major = subprocess.run(query, capture_output=True, text=True).stdout.strip().partition(".")[0]
    return int(major) if major.isdigit() else None


def _why_unused(cuda: str | None, driver: int) -> tuple[str, str]:
    """The cause, and its fix."""
    if cuda is None:
        return "this torch is built for CPUs only", f"Install a CUDA build of torch that suits driver {driver}."
    needed = _MIN_DRIVERS.get(cuda.partition(".")[0], 0)
    if driver < needed:
        fix = f"Update the driver to {needed} or later"
        if driver >= _MIN_DRIVERS["12"]:
            fix += ", or install a torch that is built for CUDA 12. Any torch from 2.11 on works"
        return f"driver {driver} is too old for this torch, which is built for CUDA {cuda}", f"{fix}."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}", "Unset CUDA_VISIBLE_DEVICES, or have it name the GPU."
    fix = "For the reason, run: python -c 'import torch; torch.cuda.init()'"
    return f"torch can't start CUDA {cuda} on driver {driver}", fix
