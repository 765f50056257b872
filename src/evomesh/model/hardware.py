"""The device that trains, its precision and its free memory."""

import ctypes
import gc
import os
import platform
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path

import psutil
import torch

# For cgroup v2 and v1: the file with a container's limit, the file with its usage, and the key in that file.
_CGROUPS = (
    (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory.stat"), "anon"),
    (Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"), Path("/sys/fs/cgroup/memory/memory.stat"), "total_rss"),
)
# Options of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

_chosen_precision: torch.dtype | None = None


def device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # torchrun's ranks have a GPU each. Without the index, transformers would load every model onto the first.
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))


def on_gpu() -> bool:
    return device().type == "cuda"


def set_precision(name: str) -> None:
    """For this process, from the setting EVOMESH_PRECISION."""
    global _chosen_precision
    _chosen_precision = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def precision() -> torch.dtype:
    """Of frozen weights and of activations. Without hardware for it, bf16 is many times slower than fp32."""
    return _chosen_precision or (torch.bfloat16 if has_bf16() else torch.float32)


def has_bf16() -> bool:
    if on_gpu():
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return _cpu_has_bf16()


@cache
def _cpu_has_bf16() -> bool:
    """Every CPU with AMX has AVX-512's bf16 too. oneDNN emulates bf16 on older ones, and so must not be asked alone."""
    has_instructions = torch.cpu._is_avx512_bf16_supported()
    return bool(
        has_instructions and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def mixed_precision() -> AbstractContextManager[object]:
    """Compute in `precision()`, also with weights that are trained in fp32."""
    if precision() == torch.float32:
        return nullcontext()
    # Autocast's cache would keep copies of weights that have since been swapped or updated.
    return torch.autocast(device().type, precision(), cache_enabled=False)


def free_memory() -> int:
    """In bytes, on the GPU or else within the container's limit."""
    if on_gpu():
        torch.cuda.empty_cache()  # what torch keeps for reuse is free too
        return int(torch.cuda.mem_get_info(device())[0])
    free = psutil.virtual_memory().available
    for limit_file, stat_file, usage_key in _CGROUPS:
        if not (limit_file.exists() and stat_file.exists()):
            continue
        limit = limit_file.read_text().strip()
        if limit.isdigit():
            stats = dict(line.split() for line in stat_file.read_text().splitlines())
            free = min(free, int(limit) - int(stats.get(usage_key, 0)))
    return free


@cache
def tune_process() -> None:
    """Tune the garbage collector and the allocators. Call it after the imports, and before a model is loaded."""
    gc.freeze()  # or each full collection walks through all of torch and transformers
    # oneDNN keeps a kernel for each number of rows that it meets, which adds up to 500 MB.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")
    # By default glibc maps each large tensor anew, and pays for every page.
    if _has_glibc():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)
    if on_gpu():
        torch.cuda.empty_cache()


def _has_glibc() -> bool:
    name, _ = platform.libc_ver()
    return name == "glibc"
