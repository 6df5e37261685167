"""Train Gaussian splats with our recipe or the paper's, against gsplat's own API.

    python examples/train_gsplat.py                # on a small generated city
    python examples/train_gsplat.py --scene PATH   # on a COLMAP or transforms.json scene

The lines marked `# +` are all that differs from a stock gsplat loop.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import gsplat
import numpy as np
import torch
import tyro
from rich.progress import track
from scipy.spatial import KDTree

from gradsurgery_integrations import raster
from gradsurgery_integrations.city import write_city
from gradsurgery_integrations.losses import photometric_loss, psnr
from gradsurgery_integrations.scene_regimes import split_scene
from gradsurgery_integrations.scenes import Scene, View, load_scene
from gradsurgery_integrations.splatting import GsplatDropIn

SH_DEGREE = 3
SH_CONSTANT = 0.28209479177387814
RATES = {"scales": 5e-3, "quats": 1e-3, "opacities": 5e-2, "sh0": 2.5e-3, "shN": 2.5e-3 / 20}


@dataclass
class Config:
    scene: Path | None = None
    """A capture with sparse points. By default, a generated city."""
    out: Path = Path("results/train_gsplat.ply")
    steps: int = 1000
    recipe: Literal["default", "crossgrad"] = "default"
    """The paper's "crossgrad" renders two views per step."""
    downscale: int = 1
    device: str = "cuda" if torch.cuda.is_available() else "cpu"


def create_splats(scene: Scene, device: str) -> torch.nn.ParameterDict:
    """One faint, round Gaussian per sparse point, as wide as the gaps to its neighbours."""
    count = len(scene.points)
    if count < 4:
        raise ValueError(f"this example starts from sparse points, and the scene has {count}")
    gaps = KDTree(scene.points).query(scene.points, k=4)[0][:, 1:].mean(axis=1)
    values = {
        "means": torch.tensor(scene.points),
        "scales": torch.tensor(gaps).float().clamp_min(1e-7).log()[:, None].repeat(1, 3),
        "quats": torch.tensor([1.0, 0, 0, 0]).repeat(count, 1),
        "opacities": torch.full((count,), 0.1).logit(),
        "sh0": (torch.tensor(scene.colors)[:, None] - 0.5) / SH_CONSTANT,
        "shN": torch.zeros(count, (SH_DEGREE + 1) ** 2 - 1, 3),
    }
    return torch.nn.ParameterDict(values).to(device)


def extent_of(scene: Scene) -> float:
    positions = scene.poses[:, :3, 3]
    return 1.1 * float(np.linalg.norm(positions - positions.mean(axis=0), axis=1).max())


def learning_rates(scene: Scene) -> dict[str, float]:
    return {"means": 1.6e-4 * extent_of(scene), **RATES}


def render(
    splats: torch.nn.ParameterDict, view: View, sh_degree: int = SH_DEGREE, **options: bool
) -> tuple[torch.Tensor, dict]:
    means = splats["means"]
    # gsplat rasterizes on CUDA only. Ours takes the same arguments.
    rasterization = gsplat.rasterization if means.is_cuda else raster.rasterization
    colors, _, info = rasterization(
        means=means,
        quats=splats["quats"],
        scales=splats["scales"].exp(),
        opacities=splats["opacities"].sigmoid(),
        colors=torch.cat([splats["sh0"], splats["shN"]], dim=1),
        viewmats=means.new_tensor(np.linalg.inv(view.camera_to_world)[None]),
        Ks=means.new_tensor(view.intrinsics[None]),
        width=view.width,
        height=view.height,
        sh_degree=sh_degree,
        **{"packed": False, **options},
    )
    return colors[0], info


def train(scene: Scene, splats: torch.nn.ParameterDict, config: Config) -> GsplatDropIn:
    optimizers = {
        name: torch.optim.Adam([splats[name]], lr=lr, eps=1e-15)
        for name, lr in learning_rates(scene).items()
    }
    decay = torch.optim.lr_scheduler.ExponentialLR(optimizers["means"], 0.01 ** (1 / config.steps))
    strategy = gsplat.DefaultStrategy(
        refine_start_iter=config.steps // 10,
        refine_stop_iter=config.steps // 2,
        refine_every=min(100, max(1, config.steps // 5)),
    )
    training = scene.train_indices
    dropin = GsplatDropIn(
        optimizers, scene.poses[training], config.steps, recipe=config.recipe
    )  # +
    strategy = dropin.strategy(strategy)  # +
    state = strategy.initialize_state(scene_scale=extent_of(scene))

    for step in track(range(config.steps), "Training"):
        sh_degree = min(SH_DEGREE, step * 2 * SH_DEGREE // config.steps)
        picked = int(torch.randint(len(training), ()))
        for index in dropin.views(step, picked):  # +
            image, info = render(splats, scene.views[training[index]], sh_degree)
            photo = scene.photo(training[index]).rgb.to(image.device)
            image = dropin.fitted(image[None], photo[None], index)[0]  # +
            strategy.step_pre_backward(splats, optimizers, state, step, info)
            photometric_loss(image, photo).backward()
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        decay.step()
        strategy.step_post_backward(splats, optimizers, state, step, info)
    return dropin


@torch.no_grad()
def evaluate(
    scene: Scene, splats: torch.nn.ParameterDict, dropin: GsplatDropIn | None = None
) -> dict[str, float]:
    """Mean PSNR over each regime's test views."""
    regimes, scores = split_scene(scene), {}
    for index in scene.test_indices:
        image = render(splats, scene.views[index])[0]
        if dropin is not None:
            image = dropin.shown(image[None], scene.poses[[index]])[0]  # +
        score = psnr(image.clamp(0, 1), scene.photo(index).rgb.to(image.device)).item()
        scores.setdefault(regimes.names[regimes.labels[index]], []).append(score)
    return {regime: float(np.mean(values)) for regime, values in scores.items()}


def main(config: Config) -> dict[str, float]:
    if config.out.exists():
        raise SystemExit(f"{config.out} exists; remove it or choose another --out")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        scene = load_scene(config.scene or write_city(scratch), downscale=config.downscale)
        splats = create_splats(scene, config.device)
        scores = evaluate(scene, splats, train(scene, splats, config))
    config.out.parent.mkdir(parents=True, exist_ok=True)
    gsplat.export_splats(**splats, save_to=str(config.out))
    print(", ".join(f"{regime} {score:.2f} dB" for regime, score in scores.items()))
    print(f"{len(splats['means'])} Gaussians in {config.out}")
    return scores


if __name__ == "__main__":
    main(tyro.cli(Config))
