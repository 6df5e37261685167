"""A small city trained in each of gsplat's modes. The CPU runs those that need no CUDA kernel."""

import numpy as np
import pytest
import torch

from gradsurgery import ReconciledOptimizer
from gradsurgery_integrations.cameras import AltitudeBalancedSampler
from gradsurgery_integrations.splatting import multi_view

gsplat = pytest.importorskip("gsplat")
pytest.importorskip("pycolmap")

from examples import train_gsplat as example  # noqa: E402
from gradsurgery_integrations.city import write_city  # noqa: E402
from gradsurgery_integrations.losses import photometric_loss  # noqa: E402
from gradsurgery_integrations.scenes import load_scene  # noqa: E402

STEPS = 60
REFINEMENT = {"refine_start_iter": 5, "refine_every": 10, "refine_stop_iter": 25}


@pytest.fixture(scope="module")
def city(tmp_path_factory):
    folder = tmp_path_factory.mktemp("city")
    return load_scene(write_city(folder, width=48, height=32, aerial_views=24, street_views=16))


def selective_adam(groups):
    return gsplat.SelectiveAdam(groups, eps=1e-15, betas=(0.9, 0.999))


def plain_step(optimizer, visible):
    optimizer.step()


def masked_step(optimizer, visible):
    opacities = optimizer.optimizers["opacities"].param_groups[0]["params"][0]
    before = opacities.detach().clone()
    assert not opacities.grad[~visible].any()
    optimizer.step(visible)
    assert torch.equal(opacities[~visible], before[~visible])


def sparse_step(optimizer, visible):
    """gsplat leaves some gradients dense, and its trainer turns those sparse."""
    rows = visible.nonzero()[:, 0]
    for group in optimizer.param_groups:
        (parameter,) = group["params"]
        grad = parameter.grad
        if grad.is_sparse:
            assert torch.equal(grad.coalesce().indices()[0], rows)
        else:
            assert not grad[~visible].any()
            parameter.grad = torch.sparse_coo_tensor(
                rows[None], grad[rows], grad.shape, check_invariants=True
            )
    optimizer.step()


def check_training(
    scene, device, strategy, adam=torch.optim.Adam, take_step=plain_step, scope=None, **mode
):
    torch.manual_seed(0)
    splats = example.create_splats(scene, str(device))
    optimizers = {
        name: adam([{"params": [splats[name]], "lr": lr, "eps": 1e-15}])
        for name, lr in example.learning_rates(scene).items()
    }
    optimizer = ReconciledOptimizer(optimizers, scope=scope)
    strategy = multi_view(strategy)
    strategy.check_sanity(splats, optimizers)
    if isinstance(strategy, gsplat.MCMCStrategy):
        # Its noise is tuned to scenes of unit size, and grows with the variance of a Gaussian.
        state, options = strategy.initialize_state(), {"lr": 1.6e-4 / example.extent_of(scene)}
    else:
        state, options = strategy.initialize_state(example.extent_of(scene)), {}
    training = scene.train_indices
    sampler = AltitudeBalancedSampler(labels=["aerial" in scene.views[i].name for i in training])
    count, before = len(splats["means"]), example.evaluate(scene, splats)

    for step in range(STEPS):
        for _, drawn in optimizer.grouped(next(sampler)):
            image, info = example.render(splats, scene.views[training[drawn]], **mode)
            strategy.step_pre_backward(splats, optimizers, state, step, info)
            photometric_loss(image, scene.photo(training[drawn]).rgb.to(device)).backward()
        if mode.get("sparse_grad"):
            assert splats["quats"].grad.is_sparse
        take_step(optimizer, strategy.visible())
        optimizer.zero_grad()
        strategy.step_post_backward(splats, optimizers, state, step, info, **options)

    after = example.evaluate(scene, splats)
    assert len(splats["means"]) > count
    assert all(value.isfinite().all() for value in splats.values())
    assert np.mean([after[regime] - before[regime] for regime in before]) > 1, (before, after)


@pytest.mark.parametrize("packed", [False, True])
def test_default_strategy(city, device, packed):
    strategy = gsplat.DefaultStrategy(**REFINEMENT, absgrad=packed)
    check_training(city, device, strategy, packed=packed, absgrad=packed)


def test_sparse_adam(city, device):
    strategy, sparse = gsplat.DefaultStrategy(**REFINEMENT), device.type == "cuda"
    check_training(
        city, device, strategy, torch.optim.SparseAdam, sparse_step, packed=True, sparse_grad=sparse
    )


@pytest.mark.gpu
def test_sparse_gradients_in_row_scope(city):
    strategy, mode = gsplat.DefaultStrategy(**REFINEMENT), {"packed": True, "sparse_grad": True}
    check_training(city, "cuda", strategy, torch.optim.SparseAdam, sparse_step, "row", **mode)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_mcmc_strategy(city, packed):
    check_training(city, "cuda", gsplat.MCMCStrategy(**REFINEMENT), packed=packed)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_selective_adam_with_the_union_mask(city, packed):
    strategy = gsplat.DefaultStrategy(**REFINEMENT)
    check_training(city, "cuda", strategy, selective_adam, masked_step, packed=packed)
