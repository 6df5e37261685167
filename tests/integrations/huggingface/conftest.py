import os

import pytest

# TRL reports each trainer that is made to the Hub. This is read when the packages are imported.
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from tests.frameworks.conftest import make_accelerator, own_environment  # noqa: F401


@pytest.fixture(autouse=True)
def without_full_collections(monkeypatch):
    """accelerate collects garbage before each run, which takes longer than these runs do."""
    monkeypatch.setattr("gc.collect", lambda *_: 0)
