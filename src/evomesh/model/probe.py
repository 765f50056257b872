"""Tries the device, and prints what it is as JSON. `evomesh doctor` runs this, so as not to load torch itself."""

import json

import torch

from evomesh.model import hardware
from evomesh.model.base_models import default_model

if __name__ == "__main__":
    device = hardware.device()
    square = torch.ones(8, 8, device=device, dtype=hardware.precision())
    (square @ square).sum().item()  # a build without kernels for the GPU fails only here
    found = {
        "device": device.type,
        "name": torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} threads",
        "free_gb": hardware.free_memory() / 1e9,
        "torch": torch.__version__,
        "model": default_model(),
    }
    print(json.dumps(found))
