import pytest


@pytest.fixture(params=["fused", "torch"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("GRADSURGERY_KERNELS", request.param)
