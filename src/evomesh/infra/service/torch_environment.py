"""Environment variables for a process that will load torch. They are read when it does."""

import os
import sys


def set_torch_environment() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if sys.platform == "linux":  # huge pages for large tensors, because page faults are dear in a virtual machine
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if "OMP_WAIT_POLICY" not in os.environ:  # by default a thread spins for one that is pushed off its core
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
