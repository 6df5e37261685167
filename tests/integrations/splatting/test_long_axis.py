import pytest
import torch
from scipy.spatial.transform import Rotation

from gradsurgery_integrations.splatting import long_axis_halves, split_long_axis


def covariances(quats, log_scales):
    rotations = Rotation.from_quat(quats.roll(-1, dims=1).numpy()).as_matrix()
    axes = torch.from_numpy(rotations) * log_scales.exp()[:, None, :]
    return axes @ axes.mT


def test_the_halves_keep_the_covariance_and_lie_along_the_longest_axis():
    generator = torch.Generator().manual_seed(0)
    quats, log_scales = torch.randn(200, 7, generator=generator).double().split([4, 3], dim=1)
    offsets, halved = long_axis_halves(quats, log_scales)
    together = covariances(quats, halved) + offsets[:, :, None] * offsets[:, None, :]
    torch.testing.assert_close(together, covariances(quats, log_scales))
    torch.testing.assert_close(offsets.norm(dim=1), 0.7 * log_scales.amax(dim=1).exp())


def stepped_model(device):
    pytest.importorskip("gsplat")
    shapes = {"means": (5, 3), "scales": (5, 3), "quats": (5, 4), "opacities": (5,)}
    params = torch.nn.ParameterDict({k: torch.randn(v, device=device) for k, v in shapes.items()})
    optimizers = {name: torch.optim.Adam([value]) for name, value in params.items()}
    for name, value in params.items():
        value.grad = torch.ones_like(value)
        optimizers[name].step()
    return params, optimizers


def test_splitting_replaces_the_masked_gaussians_and_clears_their_moments(device):
    params, optimizers = stepped_model(device)
    old = {name: value.detach().clone() for name, value in params.items()}
    mask = torch.tensor([False, True, False, True, False], device=device)
    state = {"count": torch.arange(5, device=device)}
    split_long_axis(params, optimizers, state, mask)
    offsets, halved = long_axis_halves(old["quats"][mask], old["scales"][mask])
    for rows, sign in (([1, 3], 1), ([5, 6], -1)):
        torch.testing.assert_close(params["means"][rows], old["means"][mask] + sign * offsets)
        assert params["scales"][rows].equal(halved)
        assert params["opacities"][rows].equal(old["opacities"][mask])
    assert state["count"].tolist() == [0, 1, 2, 3, 4, 1, 3]
    for name, value in params.items():
        assert value[[0, 2, 4]].equal(old[name][~mask])
        moments = optimizers[name].state[value]["exp_avg_sq"].reshape(7, -1)
        assert moments.any(dim=1).nonzero().flatten().tolist() == [0, 2, 4]


def test_an_empty_mask_changes_nothing():
    params, optimizers = stepped_model("cpu")
    means = params["means"].detach().clone()
    split_long_axis(params, optimizers, {}, torch.zeros(5, dtype=torch.bool))
    assert params["means"].equal(means)
