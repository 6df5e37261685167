"""A trained model as files that other programs open."""

from __future__ import annotations

import math
import re
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize, pad

from gradsurgery_integrations.training.evaluation import Metrics, render_and_photo
from gradsurgery_integrations.training.storage import atomic
from gradsurgery_integrations.training.trainer import Trainer

_HIGHER_HARMONICS = 15  # many viewers read degree 3 only
_ANTIALIASED_MARK = b"comment SplatRenderMode: mip\n"  # Brush's convention


def write_ply(trainer: Trainer, path: Path) -> None:
    """Write the Gaussians in the 3DGS layout and in the scene's own coordinates."""
    from gsplat import export_splats

    frame = trainer.capture.frame
    splats = {name: value.detach().cpu() for name, value in trainer.backbone.export().items()}
    splats["means"] = torch.from_numpy(frame.to_world(splats["means"].double().numpy())).float()
    splats["scales"] = splats["scales"] + math.log(frame.radius)
    splats["quats"] = normalize(splats["quats"], dim=1)
    splats["shN"] = pad(splats["shN"], (0, 0, 0, _HIGHER_HARMONICS - splats["shN"].shape[1]))
    # gsplat drops non-finite Gaussians itself, but for one bad opacity it drops them all.
    kept = splats["opacities"].isfinite()
    splats = {name: value[kept] for name, value in splats.items()}
    content = export_splats(**splats, format="ply")
    if trainer.settings.recipe.antialiased:
        content = content.replace(b"element vertex", _ANTIALIASED_MARK + b"element vertex", 1)
    with atomic(path) as file:
        file.write(content)


def write_renders(trainer: Trainer, metrics: Metrics, folder: Path) -> None:
    """Write each scored view as a PNG, and note its file in the metrics."""
    folder.mkdir(exist_ok=True)
    for view in metrics["views"]:
        file = folder / render_name(view["index"], view["name"])
        to_image(render_and_photo(trainer, view["index"])[0]).save(file)
        view["file"] = f"{folder.name}/{file.name}"


def render_name(index: int, image_name: str) -> str:
    """One flat name per view: the number keeps it unique, whatever folders the image was in."""
    words = re.findall(r"[\w-]+", re.sub(r"\.\w+$", "", image_name))
    return f"{index:05d}_{'_'.join(words)[-60:]}.png"


def to_image(rgb: Tensor) -> Image.Image:
    return Image.fromarray((rgb * 255).round().to("cpu", torch.uint8).numpy())
