"""A full disk or exhausted memory, recognised however a library reports it."""

from __future__ import annotations

import errno

_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
# torch raises a plain RuntimeError for the CPU's memory.
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")


def describe_shortage(error: BaseException | None) -> str | None:
    """One line with a way forward, if `error` or what led to it is a shortage."""
    # A ValueError already names its cause, such as a file that claims to be endless.
    while error is not None and not isinstance(error, ValueError):
        number = error.errno if isinstance(error, OSError) else None
        if isinstance(error, OSError) and number in _NO_ROOM:
            return (
                f"no room to write {error.filename or 'the results'} ({error.strerror}). What was "
                "saved before is intact: free some space and run again (train: with --resume), "
                "or choose another --out"
            )
        said = isinstance(error, RuntimeError) and any(text in str(error) for text in _NO_MEMORY)
        if said or isinstance(error, MemoryError) or number == errno.ENOMEM:
            return (
                "out of memory. What was saved before is intact: run again with a lower "
                "--cache-gb (train: with --resume), or start afresh with a lower --max-gaussians "
                "or a higher --downscale"
            )
        error = error.__cause__ or error.__context__
    return None
