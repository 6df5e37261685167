"""Makes numba's thread pool follow torch's."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

_IMPORTING_PROCESS = os.getpid()
_POOL_LOCK = threading.Lock()  # numba's fallback pool aborts when two threads launch at once.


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
