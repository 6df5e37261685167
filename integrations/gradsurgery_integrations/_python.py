"""The check that stops an old Python with one line, before it meets syntax that it cannot read."""

import platform
import sys

_TRAINER_PYTHON = (3, 10)


def require_trainer_python() -> None:
    if sys.version_info < _TRAINER_PYTHON:
        raise ImportError(
            "the trainer and the commands need Python 3.10 or newer, and this is "
            f"{platform.python_version()}: it runs only the library, `cameras` and `splatting`"
        )
