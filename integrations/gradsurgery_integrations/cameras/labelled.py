"""Regimes that the user names, by label or by image name."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any, Mapping, Sequence, Union

import numpy as np
import torch

from gradsurgery_integrations.cameras.geometry.arrays import Floats
from gradsurgery_integrations.cameras.geometry.capture import require_two_cameras
from gradsurgery_integrations.cameras.regimes import MAX_REGIMES, Regimes, ranked

Patterns = Mapping[str, Union[str, Sequence[str]]]

_RANK_OF_WORD = {
    **dict.fromkeys(["near", "close", "street", "ground", "low"], 0),
    **dict.fromkeys(["mid", "middle"], 1),
    **dict.fromkeys(["far", "aerial", "air", "drone", "high"], 2),
}


def regimes_from_labels(labels: Any, farness: Floats | None = None) -> Regimes:
    """Whole numbers are ranks, lowest nearest. Strings become the regimes' names.

    Names are ordered by their meaning if all are familiar, else by the median of `farness`.
    """
    values = np.asarray(labels.cpu() if isinstance(labels, torch.Tensor) else labels)
    if values.dtype == object:
        values = np.array(values.tolist())
    if values.ndim != 1:
        raise ValueError(f"expected one label per camera, found shape {values.shape}")
    if farness is not None and len(values) != len(farness):
        raise ValueError(f"found {len(values)} labels for {len(farness)} cameras")
    require_two_cameras(len(values))
    whole = values.dtype.kind in "biuf" and np.isfinite(values).all() and not (values % 1).any()
    if not whole and values.dtype.kind != "U":
        raise ValueError("labels must be whole numbers or strings, with none missing")
    distinct, index = np.unique(values, return_inverse=True)
    if len(distinct) > MAX_REGIMES:
        raise ValueError(f"found {len(distinct)} different labels; the limit is {MAX_REGIMES}")
    reason = "the regimes were given"
    if whole:
        return ranked(index, reason, None)
    ranks: list[float] = [_RANK_OF_WORD.get(name.lower(), 1) for name in distinct]
    if farness is not None and any(name.lower() not in _RANK_OF_WORD for name in distinct):
        ranks = [float(np.median(farness[index == i])) for i in range(len(distinct))]
    order = np.argsort(ranks, kind="stable")
    return Regimes(np.argsort(order)[index], tuple(distinct[order].tolist()), reason)


def labels_from_patterns(names: Sequence[str], patterns: Patterns) -> list[str]:
    """Label each image by the first regime with a matching pattern, ignoring case.

    A pattern with `*`, `?` or `[` is a glob over the whole name; any other is a substring.
    """
    globs = [
        (regime, _as_glob(pattern))
        for regime, given in patterns.items()
        for pattern in ([given] if isinstance(given, str) else given)
    ]
    labels = []
    for name in names:
        plain = _plain(str(name))
        label = next((regime for regime, glob in globs if fnmatchcase(plain, glob)), None)
        if label is None:
            raise ValueError(
                f"image {name!r} matches no pattern; a last pattern '*' takes the rest"
            )
        labels.append(label)
    used = set(labels)
    for regime in patterns:
        if regime not in used:
            raise ValueError(
                f"no image is left for regime {regime!r}; names look like {names[0]!r}"
            )
    return labels


def _plain(name: str) -> str:
    return name.replace("\\", "/").lower()


def _as_glob(pattern: str) -> str:
    return _plain(pattern if any(mark in pattern for mark in "*?[") else f"*{pattern}*")
