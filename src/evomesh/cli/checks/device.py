"""Checks the device that a worker on this machine would train on."""

import shutil
import subprocess
import sys
from importlib.util import find_spec

from pydantic import BaseModel

from evomesh.cli.checks.finding import Finding, sentence
from evomesh.core.settings import Settings

_MIN_FREE_GB = 3


class _Probe(BaseModel):
    """What `evomesh.model.probe` prints."""

    device: str
    name: str
    free_gb: float
    torch: str
    model: str


def device(settings: Settings) -> Finding:
    if not find_spec("torch") or not find_spec("transformers"):
        detail = "Without torch and transformers, no worker runs here."
        return Finding("skipped", detail, "For a worker, install the `train` extra.")
    process = subprocess.run([sys.executable, "-P", "-m", "evomesh.model.probe"], capture_output=True, text=True)
    if process.returncode:
        cause = sentence(_last_line(process.stderr) or f"It ended with status {process.returncode}")
        fix = "Install the `train` extra again, with a torch that suits the driver. CUDA_VISIBLE_DEVICES= hides a GPU."
        return Finding("failed", f"torch does not work: {cause}", fix)

    probe = _Probe.model_validate_json(_last_line(process.stdout))
    detail = (
        f"{probe.device} ({probe.name}), {probe.free_gb:.1f} GB free, torch {probe.torch}. "
        f"The default model is {settings.base_model or probe.model}."
    )
    if probe.device == "cpu" and _has_gpu():
        fix = "Install torch's CUDA build and a driver that suits it, and check CUDA_VISIBLE_DEVICES."
        return Finding("warning", f"There is an NVIDIA GPU, which torch does not see. {detail}", fix)
    if probe.free_gb < _MIN_FREE_GB:
        return Finding("warning", detail, f"The demo takes {_MIN_FREE_GB} GB. Free some, or lower memory_budget_gb.")
    return Finding("ok", detail)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _has_gpu() -> bool:
    program = shutil.which("nvidia-smi")
    if program is None:
        return False
    return b"GPU " in subprocess.run([program, "-L"], capture_output=True).stdout
