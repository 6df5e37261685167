"""How numba is set up: compilation, loops on raw addresses, and torch's count of threads."""

from __future__ import annotations

import os
import pickle
import threading
from typing import Any, Callable, TypeVar, cast

import numba
import numpy as np
import numpy.typing as npt
import torch
from numba.extending import intrinsic

Table = npt.NDArray[np.int64]
Array = npt.NDArray[Any]

BLOCK = 1024

Function = TypeVar("Function", bound=Callable[..., Any])

#: Gives a literal and an unsigned loop counter one type, so that a callee is compiled once.
signed = cast(Callable[[int], int], np.int64)

_IMPORTING_PROCESS = os.getpid()
_POOL_LOCK = threading.Lock()  # numba's fallback pool aborts when two threads launch at once.


def cached(dispatcher: Function) -> Function:
    """Keep a compiled function's machine code on disk, where the disk allows it."""
    try:
        cast(Any, dispatcher).enable_caching()
    except RuntimeError:  # No folder can be written to.
        return dispatcher
    cache = getattr(dispatcher, "_cache", None)
    for name in ("load_overload", "save_overload"):
        if hasattr(cache, name):
            setattr(cache, name, _unless_the_disk_fails(getattr(cache, name)))
    return dispatcher


def _unless_the_disk_fails(access: Callable[..., Any]) -> Callable[..., Any]:
    def attempt(*arguments: Any) -> Any:
        try:
            return access(*arguments)
        except (OSError, EOFError, pickle.UnpicklingError):  # Full, or a file was cut short.
            return None

    return attempt


def jit(**options: Any) -> Callable[[Function], Function]:
    # Sums may be reordered, which lets them vectorise; infinities and NaNs are still honoured.
    decorator = numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy", **options)
    return cast(Callable[[Function], Function], decorator)


def _intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], intrinsic(definition))


@_intrinsic
def pointer(typing_context: Any, address: Any, sample: Any) -> Any:
    """An address as a pointer to the element type of the array `sample`."""
    pointer_type = numba.types.CPointer(sample.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer_type))

    return pointer_type(address, sample), generate


@jit(inline="always")
def values_at(table: Table, column: int, group: int, offset: int, sample: Array) -> Any:
    return pointer(table[column, group] + offset * sample.itemsize, sample)


@jit(inline="always")
def share_of(count: int, share: int, shares: int) -> tuple[int, int]:
    return count * share // shares, count * (share + 1) // shares


@jit(inline="always")
def pair_products(first: Any, second: Any, start: int, length: int) -> tuple[Any, Any, Any]:
    aa = ab = bb = 0.0
    for index in range(length):
        a, b = np.float64(first[start + index]), np.float64(second[start + index])
        aa += a * a
        ab += a * b
        bb += b * b
    return aa, ab, bb


@jit(inline="always")
def blend_in_place(first: Any, second: Any, start: int, length: int, u: float, v: float) -> None:
    for index in range(length):
        first[start + index] = u * first[start + index] + v * second[start + index]


def _start_pool() -> int:
    threads = torch.get_num_threads()
    numba.get_num_threads()  # Starts the pool, which overwrites the OpenMP setting torch reads.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return int(numba.config.NUMBA_NUM_THREADS)


_POOL_SIZE = _start_pool()


def thread_count() -> int:
    """As many as torch uses. A forked process gets one, since OpenMP does not survive a fork."""
    return min(torch.get_num_threads(), _POOL_SIZE) if os.getpid() == _IMPORTING_PROCESS else 1


def on_threads(threads: int, kernel: Callable[..., Any], *arguments: Any) -> Any:
    """Call a parallel kernel. With a team of another size than torch's, OpenMP would rebuild it."""
    with _POOL_LOCK:
        if threads in (1, _POOL_SIZE):
            return kernel(*arguments)
        before = numba.get_num_threads()
        numba.set_num_threads(threads)
        try:
            return kernel(*arguments)
        finally:
            numba.set_num_threads(before)
