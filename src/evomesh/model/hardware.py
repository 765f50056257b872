"""The device that trains, and how much memory it has to give."""

import ctypes
import gc
import os
import platform
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path

import psutil
import torch

# Where a container's limit and use stand, under cgroup v2 and v1.
_CGROUPS = (
    (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory.stat"), "anon"),
    (Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"), Path("/sys/fs/cgroup/memory/memory.stat"), "total_rss"),
)
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # torchrun's ranks have a GPU each. Without the index, transformers would load every model onto the first.
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))


def precision() -> torch.dtype:
    # Without hardware for it, bf16 is many times slower than fp32.
    native = device().type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def mixed_precision() -> AbstractContextManager[object]:
    """Compute in `precision()`, also with weights that are trained in fp32."""
    if precision() == torch.float32:
        return nullcontext()
    # Its cache would keep copies of weights that have since been swapped or updated.
    return torch.autocast(device().type, precision(), cache_enabled=False)


def free_memory() -> int:
    if device().type == "cuda":
        torch.cuda.empty_cache()  # what torch keeps for reuse is free too
        return int(torch.cuda.mem_get_info(device())[0])
    free = psutil.virtual_memory().available
    for limit_file, stat_file, used in _CGROUPS:
        if limit_file.exists() and stat_file.exists() and (limit := limit_file.read_text().strip()).isdigit():
            stats = dict(line.split() for line in stat_file.read_text().splitlines())
            free = min(free, int(limit) - int(stats.get(used, 0)))
    return free


@cache
def tune_process() -> None:
    """Call it after the imports and before a model is loaded."""
    gc.freeze()  # or each full collection walks through all of torch and transformers
    # oneDNN keeps a kernel for each number of rows that it meets, which adds up to 500 MB.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    # By default glibc maps each large tensor anew, and pays for every page.
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    if device().type == "cuda":
        torch.cuda.empty_cache()
