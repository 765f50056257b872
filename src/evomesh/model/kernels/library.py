"""Building the kernels for this CPU on first use, and calling them."""

import ctypes
import hashlib
import logging
import os
import platform
import struct
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from evomesh.core.cache_folder import cache_folder

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent
# gcc's OpenMP is the one that torch loads, so the kernels run on torch's threads.
_FLAGS = ("-O2", "-march=native", "-fopenmp", "-fno-math-errno", "-ffp-contract=fast", "-shared", "-fPIC")
_TYPE_FLAGS = {torch.float32: (), torch.bfloat16: ("-DBF16",)}
# By its number of axes, a tensor as `Tensor` in vectors.h.
_LAYOUTS = {axes: struct.Struct(f"q{axes}q{8 * (3 - axes)}x{axes}q{8 * (3 - axes)}x") for axes in (1, 2, 3)}


class Kernels:
    """The kernels for one type of number."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self.multiplies = hasattr(self._library, "multiply")  # only some CPUs get that kernel

    def call(self, name: str, *arguments: Tensor | int | float | None) -> int:
        """Nothing is checked: the caller answers for the tensors' types, shapes and strides."""
        result: int = getattr(self._library, name)(*map(_as_argument, arguments))
        return result


def _as_argument(value: Tensor | int | float | None) -> object:
    if value is None:
        return None
    if type(value) is float:
        return ctypes.c_float(value)
    if isinstance(value, int):
        return ctypes.c_long(value)
    assert isinstance(value, Tensor)
    strides = value.stride()
    return _LAYOUTS[len(strides)].pack(value.data_ptr(), *value.shape, *strides)


def kernels_for(first: Tensor, *others: Tensor) -> Kernels | None:
    """The kernels that take these tensors together, if there are any."""
    dtype = first.dtype
    if not first.is_cpu or dtype not in _TYPE_FLAGS:
        return None
    for other in others:
        if other.dtype != dtype:
            return None
    return load(dtype)


def with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def suit_this_machine() -> bool:
    return platform.system() == "Linux" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@cache
def load(dtype: torch.dtype) -> Kernels | None:
    if not suit_this_machine():
        return None
    try:
        return Kernels(build(dtype))
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or error
        log.warning("The CPU kernels could not be built, so training is slower. They need gcc: %s", reason)
        return None


def build(dtype: torch.dtype, *more_flags: str) -> Path:
    """The shared library, which is cached by its sources, its compiler and the CPU's features."""
    command = ["gcc", *_FLAGS, *_TYPE_FLAGS[dtype], *more_flags]
    macros = _run([*command, "-E", "-dM", "-x", "c", os.devnull])  # they name the compiler's version and the features
    sources = [path.read_text() for path in sorted(_SOURCES.glob("*.[ch]"))]
    digest = hashlib.sha256(repr([command, sorted(macros.splitlines()), sources]).encode()).hexdigest()
    path = cache_folder() / "kernels" / f"{digest[:16]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as folder:  # other workers may be building it too
            built = Path(folder, path.name)
            _run([*command, *map(str, sorted(_SOURCES.glob("*.c"))), "-lm", "-o", str(built)])
            with built.open("rb") as file:
                os.fsync(file.fileno())  # a library that a power cut has truncated would crash every later run
            built.replace(path)
    return path


def _run(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
