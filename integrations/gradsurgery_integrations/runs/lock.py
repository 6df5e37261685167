"""The lock that keeps a second run out of a folder. It ends with its process, however that ends."""

from __future__ import annotations

import errno
import itertools
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gradsurgery_integrations.runs.storage import require_folder

LOCK = ".gradsurgery.lock"
_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_held: set[tuple[int, Path]] = set()


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Hold the folder `out`, or refuse at once if another run does. A thread may nest this.

    The folder is made if need be, and removed again if nothing was put into it.
    """
    folder = out.resolve()
    holder = threading.get_ident(), folder
    if holder in _held:
        yield
        return
    require_folder(out)
    new = list(itertools.takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
    with ExitStack() as undo:
        undo.callback(_remove_if_empty, new)
        folder.mkdir(parents=True, exist_ok=True)
        file = undo.enter_context((folder / LOCK).open("ab"))
        if not _take(file, folder / LOCK):
            raise BlockingIOError(f"another run is using {out}: let it end or choose another --out")
        undo.callback(_release, file, folder / LOCK)
        _held.add(holder)
        undo.callback(_held.remove, holder)
        yield


def _take(file: BinaryIO, path: Path) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have deleted the file since it was opened here.
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except (BlockingIOError, PermissionError, FileNotFoundError):
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS_HERE:
            raise
    logging.getLogger(__name__).warning(
        "The file system of %s has no locks: start no second run there.", path.parent
    )
    return True


def _release(file: BinaryIO, path: Path) -> None:
    if sys.platform == "win32":  # which deletes no open file
        file.close()
    with suppress(OSError):
        path.unlink()


def _remove_if_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
