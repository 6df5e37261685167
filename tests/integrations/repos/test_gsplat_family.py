"""What gsplat's trainer and nerfstudio do with their dicts of optimizers."""

from itertools import islice

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader

from gradsurgery import ReconciledOptimizer, available_rules, reconcile
from gradsurgery_integrations.cameras import AltitudeBalancedSampler
from gradsurgery_integrations.splatting import GsplatDropIn, multi_view, view_batches
from tests.integrations.repos.small_trainers import initial_values, loss_of
from tests.integrations.repos.toy_scene import FOCAL, HEIGHT, WIDTH, splat


@pytest.fixture(scope="module")
def pair(scene):
    return {camera.label: camera for camera in scene.cameras}


def make_params(scene):
    params = torch.nn.ParameterDict(initial_values(scene))
    return params, {name: torch.optim.Adam([p], 0.01, eps=1e-15) for name, p in params.items()}


def rasterized(camera, means, sizes, opacities, colors):
    """As `splat`, but through gsplat's interface, with its `info` and `absgrad`."""
    pytest.importorskip("numba")
    from gradsurgery_integrations.raster import rasterization

    quats = torch.ones(len(means), 4)
    intrinsics = torch.tensor([[FOCAL, 0, WIDTH / 2], [0, FOCAL, HEIGHT / 2], [0, 0, 1]])
    gaussians = means, quats, sizes.exp().expand(-1, 3), opacities[:, 0].sigmoid(), colors
    view = camera.world_view_transform.T[None], intrinsics[None], WIDTH, HEIGHT
    image, _, info = rasterization(*gaussians, *view, packed=False, absgrad=True)
    return {"image": image[0], "screen": info["means2d"], "info": info}


def gradients_of(params, camera):
    return torch.autograd.grad(loss_of(splat(camera, **params), camera), list(params.values()))


@pytest.mark.parametrize("rule", available_rules())
def test_the_optimizers_state_holds_nothing_of_ours(scene, pair, rule):
    """gsplat's operations would index any entry that they found there."""
    params, optimizers = make_params(scene)
    surgery = ReconciledOptimizer(optimizers, rule)
    surgery.backward({name: loss_of(splat(view, **params), view) for name, view in pair.items()})
    surgery.step()
    for name, optimizer in optimizers.items():
        (state,) = optimizer.state.values()
        assert set(state) == {"step", "exp_avg", "exp_avg_sq"}
        assert not vars(params[name])


def test_each_rasterizer_runs_backward_once_and_keeps_its_absgrad(scene, pair):
    params, optimizers = make_params(scene)
    renders = {name: rasterized(camera, **params) for name, camera in pair.items()}
    passes = []
    for name, rendered in renders.items():
        rendered["screen"].register_hook(lambda _, name=name: passes.append(name))
    ReconciledOptimizer(optimizers).backward({n: loss_of(renders[n], pair[n]) for n in pair})
    assert passes == list(pair)
    for name, camera in pair.items():
        alone = rasterized(camera, **params)
        loss_of(alone, camera).backward()
        assert alone["screen"].absgrad.any()
        assert torch.equal(renders[name]["screen"].absgrad, alone["screen"].absgrad)


def test_sparse_gradients_cover_the_union_of_the_views(scene, pair):
    params, optimizers = make_params(scene)
    dense = [gradients_of(params, camera) for camera in pair.values()]
    seen = [splat(camera, **params)["radii"] > 0 for camera in pair.values()]
    assert not torch.equal(*seen)
    for number, gradients in ReconciledOptimizer(optimizers).grouped(dense):
        for parameter, gradient in zip(params.values(), gradients):
            parameter.grad = (gradient * seen[number][:, None]).to_sparse(1)
    for parameter, expected in zip(params.values(), reconcile(dense)):
        assert torch.equal(parameter.grad.coalesce().indices(), (seen[0] | seen[1]).nonzero().T)
        torch.testing.assert_close(parameter.grad.to_dense(), expected, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("inside", [False, True], ids=["not wrapped", "excluded"])
def test_per_image_parameters_are_summed(scene, pair, inside):
    params, optimizers = make_params(scene)
    exposure = torch.ones(len(scene.cameras), requires_grad=True)
    if inside:
        optimizers["exposure"] = torch.optim.Adam([exposure])
    surgery = ReconciledOptimizer(optimizers, "mgda", exclude=["exposure"] if inside else [])

    def loss(camera):
        return loss_of({"image": splat(camera, **params)["image"] * exposure[camera.uid]}, camera)

    for _, camera in surgery.grouped(pair):
        loss(camera).backward()
    (expected,) = torch.autograd.grad(sum(map(loss, pair.values())), exposure)
    assert torch.equal(exposure.grad, expected)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this torch scales on CUDA only")
def test_a_scaler_clipping_and_schedulers_on_each_inner_optimizer(scene, pair):
    """As in nerfstudio, which steps only the optimizers that have a gradient."""

    def train(backward, scaler):
        params, optimizers = make_params(scene)
        unused = torch.ones(3, requires_grad=True)
        optimizers["unused"] = torch.optim.AdamW([unused])
        surgery, schedule = ReconciledOptimizer(optimizers), ExponentialLR(optimizers["means"], 0.5)
        stepped = set()
        for _ in range(4):
            backward(params, surgery, scaler)
            for name, optimizer in optimizers.items():
                (parameter,) = optimizer.param_groups[0]["params"]
                if parameter.grad is not None:
                    scaler.unscale_(optimizer)
                    torch.nn.utils.clip_grad_norm_(parameter, 1e-3)
                    scaler.step(optimizer)
                    stepped.add(name)
                optimizer.zero_grad()
            scaler.update()
            schedule.step()
        assert stepped == set(params)
        return list(params.values())

    def grouped(params, surgery, scaler):
        for _, camera in surgery.grouped(pair):
            scaler.scale(loss_of(splat(camera, **params), camera)).backward()

    def by_hand(params, *_):
        results = reconcile([gradients_of(params, camera) for camera in pair.values()])
        for parameter, result in zip(params.values(), results):
            parameter.grad = result

    ours = train(grouped, torch.amp.GradScaler("cpu", growth_interval=2))
    torch.testing.assert_close(ours, train(by_hand, torch.amp.GradScaler("cpu", enabled=False)))


def test_refinement_runs_once_per_step_when_a_callback_passes_only_the_last_view(scene, pair):
    refinements = []

    class Counting(pytest.importorskip("gsplat").DefaultStrategy):
        def _grow_gs(self, params, optimizers, state, step, **options):
            refinements.append((step, state["count"].max().item()))
            return 0, 0

    params, optimizers = make_params(scene)
    strategy = multi_view(Counting(refine_start_iter=0, refine_every=2, absgrad=True))
    state, surgery = strategy.initialize_state(), ReconciledOptimizer(optimizers)
    for step in range(1, 5):
        for _, camera in surgery.grouped(pair):
            rendered = rasterized(camera, **params)
            strategy.step_pre_backward(params, optimizers, state, step, rendered["info"])
            loss_of(rendered, camera).backward()
        strategy.step_post_backward(params, optimizers, state, step, rendered["info"], packed=False)
    assert refinements == [(2, 4), (4, 4)]


LABELS = [0, 0, 1, 1, 1]
VIEWS = [{"image": torch.zeros(2 + index, 3), "image_id": index} for index in range(5)]


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_follow_the_sampler_and_may_differ_in_size(workers):
    loader = DataLoader(VIEWS, shuffle=True, num_workers=workers, persistent_workers=bool(workers))
    sampler, twin = (AltitudeBalancedSampler(labels=LABELS) for _ in range(2))
    for batches in islice(view_batches(loader, sampler), 12):
        expected = next(twin)
        assert {name: batch["image_id"].item() for name, batch in batches.items()} == expected
        assert batches["far"]["image"].shape == (1, 2 + expected["far"], 3)
    resumed = AltitudeBalancedSampler(labels=LABELS)
    resumed.load_state_dict(sampler.state_dict())
    assert [next(resumed) for _ in range(6)] == [next(twin) for _ in range(6)]


def test_loaders_that_do_not_fit_are_refused():
    sampler = AltitudeBalancedSampler(labels=LABELS)
    with pytest.raises(ValueError, match="batch_size=1, found 2"):
        view_batches(DataLoader(VIEWS, batch_size=2), sampler)
    with pytest.raises(ValueError, match="4 views but the sampler has 5"):
        view_batches(DataLoader(VIEWS[:4]), sampler)


@pytest.mark.parametrize(
    ("steps", "span"),
    [(5, (0, 2)), (1000, (99, 549)), (7000, (500, 3750)), (30_000, (500, 15_000))],
)
def test_the_drop_in_fits_refinement_into_the_run(scene, steps, span):
    stock = pytest.importorskip("gsplat").DefaultStrategy()
    poses = torch.eye(4).repeat(2, 1, 1)
    ours = GsplatDropIn(make_params(scene)[1], poses, steps).strategy(stock)
    assert (ours.refine_start_iter, ours.refine_stop_iter) == span
    assert (stock.refine_start_iter, stock.refine_stop_iter) == (500, 15_000)
