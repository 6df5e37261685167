"""Results that took long to compute, kept under a name made from their inputs."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradsurgery_integrations.scenes.raw.quiet import quiet_pycolmap


@contextmanager
def kept(folder: Path | None, name: str, compute: Callable[[Path, Path], None]) -> Iterator[Path]:
    """Yield `folder/name`, first calling `compute(scratch, result)` to fill it if it is absent.

    A result is whole or absent, and is never replaced: a checkpoint may depend on it. Without a
    `folder` it lasts until the block ends.
    """
    if folder is None:
        with tempfile.TemporaryDirectory() as passing, kept(Path(passing), name, compute) as result:
            yield result
        return
    result, scratch = folder / name, folder / f".{name}.partial"
    if not result.is_dir():
        shutil.rmtree(scratch, ignore_errors=True)  # left by a run that was killed
        (scratch / name).mkdir(parents=True)
        try:
            with quiet_pycolmap():
                compute(scratch, scratch / name)
            os.rename(scratch / name, result)
        except RuntimeError as error:  # as pycolmap reports a full disk, among other things
            raise OSError(f"structure from motion failed in {folder}: {error}") from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            with suppress(OSError):
                folder.rmdir()  # only if it is empty
    yield result
