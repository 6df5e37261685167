import copy
import pickle
import subprocess
import sys

import pytest
import torch

from gradsurgery import ReconciledOptimizer
from gradsurgery_integrations.splatting import multi_view

gsplat = pytest.importorskip("gsplat")
DefaultStrategy, MCMCStrategy = gsplat.DefaultStrategy, gsplat.MCMCStrategy
pytest.importorskip("numba")

from gradsurgery_integrations.raster import rasterization  # noqa: E402


def make_splats(count=40, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    values = {
        "means": torch.randn(count, 3, generator=generator) * torch.tensor([1.5, 0.5, 0.2]),
        "scales": torch.rand(count, 3, generator=generator) - 2.5,
        "quats": torch.randn(count, 4, generator=generator),
        "opacities": torch.zeros(count),
        "colors": torch.rand(count, 3, generator=generator),
    }
    params = torch.nn.ParameterDict(values).to(device)
    return params, {name: torch.optim.Adam([value], lr=1e-2) for name, value in params.items()}


def view_loss(params, shift, **options):
    device = params["means"].device
    pose = torch.eye(4, device=device)
    pose[0, 3], pose[2, 3] = shift, 3.0
    intrinsics = torch.tensor([[24.0, 0, 8], [0, 24, 8], [0, 0, 1]], device=device)
    activated = params["scales"].exp(), params["opacities"].sigmoid(), params["colors"]
    image, _, info = rasterization(
        params["means"], params["quats"], *activated, pose[None], intrinsics[None], 16, 16,
        **{"packed": False, **options},
    )  # fmt: skip
    return (image - torch.linspace(0, 1, 16, device=device)[:, None]).abs().mean(), info


def pack(info):
    """The packed form of an unpacked `info`, after its backward pass."""
    seen = (info["radii"][0] > 0).all(-1)
    means2d = info["means2d"][0, seen].detach()
    means2d.grad = info["means2d"].grad[0, seen]
    ids = seen.nonzero()[:, 0]
    return {**info, "means2d": means2d, "radii": info["radii"][0, seen], "gaussian_ids": ids}


def watch_views(strategy, params, optimizers, state, step=1, **options):
    infos = []
    for shift in (-1.0, 1.0):
        loss, info = view_loss(params, shift, **options)
        strategy.step_pre_backward(params, optimizers, state, step, info)
        loss.backward()
        infos.append(info)
    return infos


def test_sum_through_densification_is_plain_accumulation():
    settings = {"refine_start_iter": 0, "refine_every": 4, "grow_scale3d": 0.15}

    torch.manual_seed(0)
    plain, optimizers = make_splats()
    strategy = DefaultStrategy(**settings)
    state = strategy.initialize_state()
    for step in range(14):
        first, last = watch_views(strategy, plain, optimizers, state, step)
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        strategy._update_state(plain, state, first)
        strategy.step_post_backward(plain, optimizers, state, step, last)

    torch.manual_seed(0)
    params, optimizers = make_splats()
    strategy = multi_view(DefaultStrategy(**settings))
    state = strategy.initialize_state()
    optimizer = ReconciledOptimizer(optimizers, rule="sum")
    for step in range(14):
        for _, shift in optimizer.grouped([-1.0, 1.0]):
            loss, info = view_loss(params, shift)
            strategy.step_pre_backward(params, optimizers, state, step, info)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        strategy.step_post_backward(params, optimizers, state, step)

    assert len(params["means"]) > 80
    assert all(params[name].equal(plain[name]) for name in plain)


@pytest.mark.parametrize("absgrad", [False, True])
def test_every_view_adds_its_own_statistics(absgrad, device):
    params, optimizers = make_splats(device=device)
    strategy = multi_view(DefaultStrategy(absgrad=absgrad))
    state = strategy.initialize_state()
    infos = watch_views(strategy, params, optimizers, state, absgrad=absgrad)
    strategy.step_post_backward(params, optimizers, state, 1, infos[-1], packed=False)

    gradients = [getattr(info["means2d"], "absgrad" if absgrad else "grad")[0] for info in infos]
    torch.testing.assert_close(state["grad2d"], sum(8 * g.norm(dim=1) for g in gradients))
    assert set(state["count"].tolist()) == {0, 1, 2}


def test_packed_views_give_the_same_mask_and_statistics():
    params, optimizers = make_splats()
    strategy = multi_view(DefaultStrategy())
    dense, packed = strategy.initialize_state(), strategy.initialize_state()
    infos = watch_views(strategy, params, optimizers, dense)
    visible = strategy.visible()
    strategy.step_post_backward(params, optimizers, dense, 1)
    for info in map(pack, infos):
        info["means2d"].requires_grad_()
        strategy.step_pre_backward(params, optimizers, packed, 2, info)

    assert strategy.visible().equal(visible)
    assert visible.equal(dense["count"] > 0)
    strategy.step_post_backward(params, optimizers, packed, 2)
    assert packed["grad2d"].equal(dense["grad2d"])


@pytest.mark.parametrize(("step", "reset"), [(0, False), (9, False), (10, True), (20, False)])
def test_opacity_is_reset_on_schedule(step, reset):
    params, optimizers = make_splats()
    strategy = multi_view(DefaultStrategy(reset_every=10, refine_stop_iter=20))
    state = strategy.initialize_state()
    watch_views(strategy, params, optimizers, state, step)
    strategy.step_post_backward(params, optimizers, state, step)
    assert params["opacities"].sigmoid().max().item() == pytest.approx(0.01 if reset else 0.5)


def test_a_subclass_is_called_once_per_step_with_the_trainers_options():
    calls = []

    class Logging(DefaultStrategy):
        def step_post_backward(self, params, optimizers, state, step, info, packed, scene):
            calls.append((step, scene))
            super().step_post_backward(params, optimizers, state, step, info, packed)

    params, optimizers = make_splats()
    strategy = multi_view(Logging())
    state = strategy.initialize_state()
    watch_views(strategy, params, optimizers, state)
    strategy.step_post_backward(params, optimizers, state, 1, scene="theirs")
    assert calls == [(1, "theirs")]
    assert state["count"].max() == 2


def test_views_of_a_skipped_step_are_dropped():
    params, optimizers = make_splats()
    strategy = multi_view(DefaultStrategy())
    state = strategy.initialize_state()
    watch_views(strategy, params, optimizers, state, step=1)
    watch_views(strategy, params, optimizers, state, step=2)
    strategy.step_post_backward(params, optimizers, state, 2)
    assert state["count"].max() == 2
    with pytest.raises(RuntimeError, match="once per view"):
        strategy.step_post_backward(params, optimizers, state, 3)


def test_mcmc_adds_noise_once_per_step(monkeypatch):
    noises = []
    monkeypatch.setattr(  # the real one needs CUDA
        "gsplat.strategy.mcmc.inject_noise_to_position", lambda **given: noises.append(given)
    )
    params, optimizers = make_splats()
    strategy = multi_view(MCMCStrategy(noise_lr=10))
    state = strategy.initialize_state()
    infos = watch_views(strategy, params, optimizers, state)
    assert strategy.visible().sum() > (infos[-1]["radii"] > 0).all(-1).sum()
    strategy.step_post_backward(params, optimizers, state, step=1, info=infos[-1], lr=0.5)
    assert [noise.get("scaler", noise.get("noise_scale")) for noise in noises] == [5]


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [DefaultStrategy, MCMCStrategy])
def test_selective_adam_moves_what_either_view_saw(kind, packed):
    from gsplat import SelectiveAdam

    params, _ = make_splats(device="cuda")
    optimizers = {name: SelectiveAdam([p], 1e-15, (0.9, 0.999)) for name, p in params.items()}
    optimizer = ReconciledOptimizer(optimizers)
    strategy = multi_view(kind(refine_start_iter=0, refine_every=2))
    state = strategy.initialize_state()
    options = {"lr": 1e-4} if kind is MCMCStrategy else {"packed": packed}
    for step in range(5):
        for _, shift in optimizer.grouped([-1.0, 1.0]):
            loss, info = view_loss(params, shift, packed=packed)
            strategy.step_pre_backward(params, optimizers, state, step, info)
            loss.backward()
        before, touched = params["colors"].detach().clone(), params["colors"].grad.any(dim=1)
        visible = strategy.visible()
        optimizer.step(visible)
        optimizer.zero_grad()
        moved = (params["colors"] != before).any(dim=1)
        assert visible[touched].all()
        assert not moved[~visible].any()
        strategy.step_post_backward(params, optimizers, state, step, info, **options)
    assert len(params["means"]) > 40


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_it_is_still_the_strategy_it_was_given(clone):
    original = DefaultStrategy(refine_every=7)
    strategy = clone(multi_view(original))
    assert isinstance(strategy, DefaultStrategy)
    assert strategy.refine_every == 7
    assert multi_view(strategy) is strategy
    assert type(original) is DefaultStrategy
    with pytest.raises(TypeError, match="gsplat strategy"):
        multi_view(DefaultStrategy)


def test_importing_needs_no_gsplat():
    script = "import sys, gradsurgery_integrations.splatting; sys.exit('gsplat' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
