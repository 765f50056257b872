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
_FLAGS = ("-O2", "-march=native", "-fopenmp", "-fno-math-errno", "-ffp-contract=fast", "-fPIC")
_LINKER_FLAGS = ("-shared", "-Wl,-Bsymbolic", "-lm")  # a kernel calls those of its own library, whatever else is loaded
_TYPE_FLAGS = {torch.float32: (), torch.bfloat16: ("-DBF16",)}
# By a tensor's number of axes: its address, sizes and strides.
_LAYOUTS = {axes: struct.Struct(f"q{axes}q{8 * (3 - axes)}x{axes}q{8 * (3 - axes)}x") for axes in (1, 2, 3)}

Argument = Tensor | bytes | int | float | None


class Kernels:
    """The kernels for one type of number."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self.multiplies = hasattr(self._library, "multiply")  # only some CPUs get that kernel

    def call(self, name: str, *arguments: Argument) -> None:
        """Nothing is checked: the caller answers for the tensors' types, shapes and strides."""
        getattr(self._library, name)(*map(_for_c, arguments))

    def call_allocating(self, name: str, *arguments: Argument) -> None:
        """For a kernel that returns whether memory ran out."""
        if getattr(self._library, name)(*map(_for_c, arguments)):
            raise MemoryError(f"The kernel {name} could not allocate its working memory.")


def describe(tensor: Tensor | None) -> bytes:
    """As `Tensor` in vectors.h."""
    if tensor is None:
        return bytes(_LAYOUTS[1].size)
    strides = tensor.stride()
    return _LAYOUTS[len(strides)].pack(tensor.data_ptr(), *tensor.shape, *strides)


def _for_c(value: Argument) -> object:
    if isinstance(value, float):
        return ctypes.c_float(value)
    if isinstance(value, int):
        return ctypes.c_long(value)
    if value is None or isinstance(value, bytes):
        return value
    return describe(value)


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
        return _load_from_any_folder(dtype)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or error
        log.warning("Training is slower, because gcc could not build the CPU kernels: %s", reason)
        return None


def _load_from_any_folder(dtype: torch.dtype) -> Kernels:
    try:
        return Kernels(build(dtype, cache_folder() / "kernels"))
    except (OSError, RuntimeError):  # a container's user may have no home, or a read-only one
        with TemporaryDirectory() as folder:
            return Kernels(build(dtype, Path(folder)))


def build(dtype: torch.dtype, folder: Path, *more_flags: str) -> Path:
    """The shared library, which is named after its sources, its compiler and the CPU's features."""
    command = ["gcc", *_FLAGS, *_TYPE_FLAGS[dtype], *more_flags]
    macros = _run([*command, "-E", "-dM", "-x", "c", os.devnull])  # they name the compiler's version and the features
    sources = [path.read_text() for path in sorted(_SOURCES.glob("*.[ch]"))]
    digest = hashlib.sha256(repr([command, sorted(macros.splitlines()), sources]).encode()).hexdigest()
    path = folder / f"{digest[:16]}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as own_folder:  # other workers may be building it too
            built = Path(own_folder, path.name)
            _run([*command, *map(str, sorted(_SOURCES.glob("*.c"))), *_LINKER_FLAGS, "-o", str(built)])
            with built.open("rb") as file:
                os.fsync(file.fileno())  # a library that a power cut has truncated would crash every later run
            built.replace(path)
    return path


def _run(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
