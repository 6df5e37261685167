"""One photo's correction: how it changes an image, and how it is fitted to the photo.

A correction is 2 x 3: a log gain and an offset for each channel. Images are H x W x 3.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

WHITE = 0.985  # a photo says only that what it shows as white is at least that bright
_CELLS = 16  # down the image: exposure is judged on blocks, which blur and detail do not bias
_OUTLIER = 0.02  # a larger error counts linearly, so that passers-by count little
_GAIN_PRIOR, _OFFSET_PRIOR = 1e-4, 1e-2  # towards no change; exposure is mostly gain
_DAMPING = 1e-4
_RATE = 0.8  # of a full step. With less, the model learns a whole regime's exposure first
_MAX_STEP = 0.5


def corrected(image: Tensor, correction: Tensor) -> Tensor:
    log_gain, offset = correction.to(image)
    return torch.addcmul(offset, image, log_gain.exp())


@torch.no_grad()
def improvement(correction: Tensor, image: Tensor, photo: Tensor, mask: Tensor | None) -> Tensor:
    """A Gauss-Newton step towards the correction that makes `image` look like `photo`.

    Unlike a gradient step it needs no learning rate, and only a few visits to each photo.
    """
    rendered, seen, shares = _block_means(image.to(correction), photo.to(correction), mask)
    log_gain, offset = correction
    gained = rendered * log_gain.exp()
    errors = seen - gained - offset
    errors = torch.where(seen > WHITE, errors.clamp_min(0), errors)
    weights = shares * (errors.square().mean(dim=1) + _OUTLIER**2).rsqrt()
    weights = weights / weights.sum()
    # The 2 x 2 normal equations of each channel, solved by hand: torch's solvers wait for the GPU.
    by_gain, cross = weights @ gained.square() + (_GAIN_PRIOR + _DAMPING), weights @ gained
    by_offset = 1 + _OFFSET_PRIOR + _DAMPING
    gain_pull = weights @ (gained * errors) - _GAIN_PRIOR * log_gain
    offset_pull = weights @ errors - _OFFSET_PRIOR * offset
    step: Tensor = torch.stack(
        [by_offset * gain_pull - cross * offset_pull, by_gain * offset_pull - cross * gain_pull]
    ) / (by_gain * by_offset - cross.square())
    # A broken render or an empty mask teaches nothing.
    return _RATE * step.nan_to_num(0, 0, 0).clamp(-_MAX_STEP, _MAX_STEP)


def _block_means(image: Tensor, photo: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
    """The blocks' mean colours in both images, and the share of each block that counts."""
    side = max(1, min(image.shape[:2]) // _CELLS)

    def pooled(pixels: Tensor) -> Tensor:
        return avg_pool2d(pixels[None].permute(0, 3, 1, 2), side)[0].flatten(1).T

    if mask is None:
        means = pooled(image)
        return means, pooled(photo), means.new_ones(len(means))
    counted = mask.to(image)[..., None]
    shares = pooled(counted)
    divisor = shares.clamp_min(1e-9)
    return pooled(image * counted) / divisor, pooled(photo * counted) / divisor, shares[:, 0]
