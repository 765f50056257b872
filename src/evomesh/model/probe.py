"""Tests the device, and prints a JSON report. `evomesh doctor` runs this in a subprocess, to avoid loading torch."""

import json

import torch

from evomesh.model import hardware
from evomesh.model.base_models import default_model
from evomesh.model.kernels import library

if __name__ == "__main__":
    device = hardware.device()
    square = torch.ones(8, 8, device=device, dtype=hardware.precision())
    (square @ square).sum().item()  # a build without kernels for the GPU fails only here
    needs_kernels = not hardware.on_gpu() and library.suit_this_machine()
    report = {
        "device": device.type,
        "name": torch.cuda.get_device_name() if hardware.on_gpu() else f"{torch.get_num_threads()} threads",
        "free_gb": hardware.free_memory() / 1e9,
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "model": default_model(),
        "lacks_kernels": needs_kernels and library.load(hardware.precision()) is None,
    }
    print(json.dumps(report))
