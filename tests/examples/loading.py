import importlib
import sys
from pathlib import Path
from unittest import mock

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def example(name):
    """Import a script with its neighbours on the path, as they are when it is run."""
    with mock.patch.object(sys, "path", [*sys.path, str(EXAMPLES)]):
        return importlib.import_module(f"examples.{name}")
