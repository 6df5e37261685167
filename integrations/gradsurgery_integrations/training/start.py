"""Trained Gaussians as the start of a run."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from gradsurgery_integrations.training.backbones import parts
from gradsurgery_integrations.training.backbones.protocol import Backbone
from gradsurgery_integrations.training.backbones.vanilla import Vanilla

_UNCOVERED = 2.0  # times a point's distance to its neighbours
_GROWTH = 4  # room for each new Gaussian to densify into
_MOST_REPLACED = 0.25  # of the cap


def adopt(model: Backbone, splats: Mapping[str, Tensor], *, same_scene: bool = False) -> None:
    """Put `splats` in place of a new model's Gaussians, but for those on ground that they lack.

    Such ground comes with new photos. At the cap, the faintest of `splats` make room for it.
    """
    if not isinstance(model, Vanilla):
        raise ValueError("this backbone cannot start from Gaussians: take vanilla or pixel")
    setup, seeds = model.setup, model.export()
    given = dict(splats)
    given["shN"] = given["shN"][:, : (setup.recipe.sh_degree + 1) ** 2 - 1]
    seeds["shN"] = given["shN"].new_zeros(model.gaussians, *given["shN"].shape[1:])
    gaps = parts.nearest_distances(seeds["means"], given["means"])
    gaps /= parts.neighbour_distances(seeds["means"])
    if same_scene:  # a point without a Gaussian lost it to pruning
        gaps[: len(setup.points)] = 0
    room = max(setup.max_gaussians - len(given["means"]), int(_MOST_REPLACED * setup.max_gaussians))
    added = parts.strongest(gaps, room) & (gaps > _UNCOVERED)
    freed = min(_GROWTH * int(added.sum()), room)
    kept = parts.strongest(given["opacities"], setup.max_gaussians - freed)
    joined = {name: torch.cat([given[name][kept], seeds[name][added]]) for name in seeds}
    parts.replace_parameters(model.params, model.optimizers, joined)
