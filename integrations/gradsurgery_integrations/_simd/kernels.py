"""Kernels that compile once and run on as many threads as torch uses."""

import functools
import math
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from gradsurgery._kernels.numba_runtime import cached, on_threads, thread_count
from gradsurgery_integrations._simd.memory import claim

Array: TypeAlias = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_HUGE_PAGES_FROM = 2**20  # float32 values; numpy's own threshold

# glibc returns freed memory to the system until it has seen a block this large freed. Without this
# line every step's buffers are faulted in again, which costs as much as shading them.
np.empty(31 * 2**20, np.uint8)

# Kernels allocate nothing, so they can do without reference counts.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


@functools.cache
def _revision(folder: Path) -> int:
    """A checksum of the code that the kernels in `folder` can inline: theirs and this package's.

    numba's cache notices edits to a kernel's own file only, so the names carry the rest.
    """
    sources = (
        path for each in (Path(__file__).parent, folder) for path in sorted(each.glob("*.py"))
    )
    return zlib.crc32(b"".join(path.read_bytes() for path in sources))


def inlined(function: Function) -> Function:
    """Compile a helper into the kernels that call it."""
    return cast(
        Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
    )


def kernel(function: Function) -> Function:
    """Compile at first call, and keep the machine code on disk."""
    function.__qualname__ += f"_{_revision(Path(function.__code__.co_filename).parent):08x}"
    return cast(Function, cached(numba.njit(nogil=True, **_OPTIONS)(function)))


@inlined
def shared_range(counter: Array, stop: int, step: int) -> Iterator[int]:
    """`range(0, stop, step)`, with each value going to whichever thread asks first."""
    value = claim(counter) * step
    while value < stop:
        yield value
        value = claim(counter) * step


def threaded(function: Callable[..., None]) -> Callable[..., None]:
    """Run `function(counter, *arguments)` on each thread; it takes tasks from `shared_range`.

    A task must write only its own part of the output, which makes results independent of the
    thread count.
    """
    serial = kernel(function)
    parallel = _on_each_thread(serial, function)

    def launch(*arguments: Any) -> None:
        counter = np.zeros(1, np.int64)
        if (threads := thread_count()) == 1:
            serial(counter, *arguments)
        else:
            on_threads(threads, parallel, threads, (counter, *arguments))

    return launch


_work: Any = None  # each copy of _fan_out sees its own kernel under this name


def _fan_out(threads: int, arguments: tuple[Any, ...]) -> None:
    for _ in numba.prange(threads):
        _work(*arguments)


def _on_each_thread(serial: Any, source: Any) -> Any:
    """A copy of `_fan_out` filed under the kernel's name, since numba cannot cache a closure."""
    code = _fan_out.__code__.replace(co_filename=source.__code__.co_filename)
    copy = FunctionType(code, {"__name__": source.__module__, "numba": numba, "_work": serial})
    copy.__qualname__ = f"{source.__qualname__}_threaded"
    return cached(numba.njit(parallel=True, nogil=True, no_cfunc_wrapper=True)(copy))


def as_array(tensor: torch.Tensor) -> Array:
    """A contiguous array with the tensor's values, sharing its memory where possible."""
    return tensor.detach().contiguous().numpy()


def new_array(*shape: int) -> Array:
    """Uninitialised float32 values, aligned to a cache line.

    numpy asks for huge pages, which makes large gradients several times cheaper than torch's.
    """
    size = math.prod(shape)
    if size < _HUGE_PAGES_FROM:
        return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()
    buffer = np.empty(size + 16, np.float32)
    skip = -buffer.ctypes.data % 64 // 4
    return buffer[skip : skip + size].reshape(shape)
