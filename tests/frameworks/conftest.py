import os
from unittest import mock

import pytest

from tests.frameworks import plain


@pytest.fixture(autouse=True)
def own_environment():
    """The frameworks leave settings in environment variables."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def make_accelerator():
    """Each accelerator starts afresh: accelerate keeps its settings in process-wide state."""
    accelerate = pytest.importorskip("accelerate")

    def reset():
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()

    def make(**options):
        reset()
        return accelerate.Accelerator(cpu=True, **options)

    reset()
    yield make
    reset()


@pytest.fixture(params=["one optimizer", "a dict of them"])
def any_inner_optimizers(request, monkeypatch):
    one = plain.make_inner
    if request.param == "a dict of them":
        monkeypatch.setattr(
            plain, "make_inner", lambda net: {"trunk": one(net.trunk), "heads": one(net.heads)}
        )
