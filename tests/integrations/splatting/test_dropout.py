import pytest
import torch

from gradsurgery_integrations.splatting import few_view_dropout


def test_fifteen_views_drop_a_tenth_and_keep_the_mean():
    torch.manual_seed(0)
    dropped = few_view_dropout(torch.full((100_000,), 0.5), views=15)
    assert (dropped == 0).float().mean() == pytest.approx(0.1, abs=0.005)
    assert dropped.mean() == pytest.approx(0.5, abs=0.005)
    assert few_view_dropout(torch.ones(100), views=15).max() == 1


def test_thirty_views_drop_nothing():
    opacities = torch.rand(100)
    assert few_view_dropout(opacities, views=30) is opacities
    with pytest.raises(ValueError, match="at least 1"):
        few_view_dropout(opacities, views=0)
