"""Gaussians painted by the pull of the regimes."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

import torch
from matplotlib.colors import to_rgb
from torch import Tensor

from gradsurgery_integrations.cameras import Regimes
from gradsurgery_integrations.scene_regimes.plot import COLORS
from gradsurgery_integrations.training.backbones.fitting import plain_model
from gradsurgery_integrations.training.backbones.parts import color_to_sh0
from gradsurgery_integrations.training.backbones.vanilla import Vanilla
from gradsurgery_integrations.training.pull import Pull

PHOTO, REGIME, CONFLICT = "Photo", "Regime that pulls", "Conflict"
_NEUTRAL, _OPPOSED = "#D9D9D9", "#E6007E"
_FULL_CONFLICT = 0.5


def regime_color(label: int) -> str:
    """As in the plot of the cameras."""
    return COLORS[label % len(COLORS)]


def painted(pull: Pull, regimes: Regimes, colouring: str) -> Vanilla:
    """The model in false colours, shaded by its own so that the scene can still be made out."""
    neutral = pull.shares.new_tensor(to_rgb(_NEUTRAL))
    if colouring == REGIME:
        palette = [to_rgb(regime_color(regimes.names.index(name))) for name in pull.regimes]
        top = pull.shares.topk(2, dim=0)
        tints, strengths = (
            neutral.new_tensor(palette)[top.indices[0]],
            top.values[0] - top.values[1],
        )
    else:
        tints = neutral.new_tensor(to_rgb(_OPPOSED))
        strengths = (pull.conflict / _FULL_CONFLICT).clamp(max=1)
    splats = pull.model.export()
    colors = neutral.lerp(tints, strengths[:, None]) * _shades(splats["sh0"])
    splats |= {"sh0": color_to_sh0(colors), "shN": splats["shN"][:, :0]}
    return plain_model(splats, pull.model.setup)


def _shades(sh0: Tensor) -> Tensor:
    return 0.45 + 0.55 * torch.sigmoid(2 * sh0.mean(dim=2))


def regime_legend(regimes: Regimes) -> str:
    return _legend(
        [
            (regime_color(label), f"{name}: {len(cameras):,} cameras")
            for label, (name, cameras) in enumerate(regimes.groups.items())
        ]
    )


def pull_legend(pull: Pull, regimes: Regimes, colouring: str) -> str:
    if colouring == REGIME:
        led = (pull.shares > 2 / 3).float().mean(dim=1).tolist()
        entries = [
            (regime_color(regimes.names.index(name)), f"{name} pulls most on {share:.0%}")
            for name, share in zip(pull.regimes, led, strict=True)
        ]
        return _legend([*entries, (_NEUTRAL, f"{1 - sum(led):.0%} are shared or unseen")])
    share = float((pull.conflict >= _FULL_CONFLICT).float().mean())
    opposed = f"the regimes pull against each other on {share:.1%}"
    return _legend([(_OPPOSED, opposed), (_NEUTRAL, "they agree, or one pulls alone")])


def paragraph(text: str) -> str:
    return _block(escape(text))


def _legend(entries: Sequence[tuple[str, str]]) -> str:
    lines = (f'<span style="color:{color}">■</span> {escape(text)}' for color, text in entries)
    return _block("<br>".join(lines))


def _block(html: str) -> str:
    return f'<div style="padding:0 .75em .6em;font-size:.8em;overflow-wrap:anywhere">{html}</div>'
