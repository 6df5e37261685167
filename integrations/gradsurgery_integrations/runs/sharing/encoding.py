"""Gaussians as the bytes of a 3DGS PLY, or of an SPZ (Niantic's compressed format, version 3).

The SPZ is packed here because PyPI's writer, gsply, cannot set the antialiasing flag.
"""

from __future__ import annotations

import gzip
import math
import struct
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

Splats = Mapping[str, Tensor]  # as `Backbone.export` names them

_HIGHER_HARMONICS = 15  # many viewers read PLYs of degree 3 only
_ANTIALIASED_MARK = b"comment SplatRenderMode: mip\n"  # Brush's convention
_SPZ_VERSION = 3  # PlayCanvas reads no earlier one, and version 4 needs Zstandard
_MOST_FRACTIONAL_BITS = 16  # finer than the smallest scale that an SPZ holds
_HARMONIC_STEPS = (4, 8, 16, 32)  # in 128ths; any reader takes any step
_SPZ_BYTES_EACH = 36  # under a sixth of a PLY's 236
_TRIAL_GAUSSIANS = 10_000


def encode_ply(splats: Splats, *, antialiased: bool) -> bytes:
    from gsplat import export_splats

    higher = pad(splats["shN"], (0, 0, 0, _HIGHER_HARMONICS - splats["shN"].shape[1]))
    columns = {**splats, "quats": normalize(splats["quats"]), "shN": higher}
    content: bytes = export_splats(**{k: v.float() for k, v in columns.items()}, format="ply")
    mark = _ANTIALIASED_MARK if antialiased else b""
    return content.replace(b"element vertex", mark + b"element vertex", 1)


def encode_spz(splats: Splats, *, antialiased: bool) -> bytes:
    """With the harmonics rounded as finely as a sixth of the PLY's size allows."""
    stride = len(splats["means"]) // _TRIAL_GAUSSIANS + 1
    trial = {name: value[::stride] for name, value in splats.items()}
    room = _SPZ_BYTES_EACH * len(trial["means"])
    fitting = (step for step in _HARMONIC_STEPS if len(_spz(trial, antialiased, step)) <= room)
    return _spz(splats, antialiased, next(fitting, _HARMONIC_STEPS[-1]))


def _spz(splats: Splats, antialiased: bool, harmonic_step: int) -> bytes:
    means, degree = splats["means"], math.isqrt(splats["shN"].shape[1] + 1) - 1
    reach = float(means.abs().max())
    bits = min(23 - math.ceil(math.log2(reach + 2)), _MOST_FRACTIONAL_BITS)
    if bits < 0:
        raise ValueError(f"an SPZ cannot hold coordinates of {reach:.3g}: export it upright")
    planes = (
        _little_endian((means * 2**bits).round().long(), 3),
        splats["opacities"].sigmoid() * 255,
        (splats["sh0"] * 0.15 + 0.5) * 255,
        (splats["scales"] + 10) * 16,
        _little_endian(_smallest_three(splats["quats"]), 4),
        (splats["shN"] * 128 / harmonic_step).round() * harmonic_step + 128,
    )
    header = struct.pack("<4sIIBB?x", b"NGSP", _SPZ_VERSION, len(means), degree, bits, antialiased)
    body = (plane.round().clamp(0, 255).byte().numpy().tobytes() for plane in planes)
    return gzip.compress(b"".join([header, *body]), compresslevel=6, mtime=0)


def _little_endian(integers: Tensor, size: int) -> Tensor:
    return (integers[..., None] >> 8 * torch.arange(size)) & 255


def _smallest_three(quats: Tensor) -> Tensor:
    """Two bits for which of x, y, z, w is largest, then a sign and nine bits for the others."""
    quats = normalize(quats.roll(-1, dims=1))
    largest = quats.abs().argmax(dim=1, keepdim=True)
    others = (quats * quats.gather(1, largest).sign())[torch.arange(4) != largest].view(-1, 3)
    fields = (others.abs() * 511 * math.sqrt(2)).round().long() + 512 * (others < 0)
    return (torch.cat([largest, fields], dim=1) << torch.tensor([30, 20, 10, 0])).sum(dim=1)
