"""LPIPS (Zhang et al., 2018), from TorchMetrics."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from importlib import util

import torch
from torch import Tensor

from gradsurgery_integrations._shortages import describe_shortage

_SHORTEST_SIDE = 32  # AlexNet's pooling leaves nothing of less


class Lpips:
    """The perceptual distance between a render and its photo. Lower is better.

    `network` is vgg, alex or vgg-3dgs. LPIPS is defined on images from -1 to 1, and the last
    leaves them from 0 to 1, as the 3DGS code does. The first use downloads the weights.
    """

    def __init__(self, network: str) -> None:
        self.network = network
        if not all(map(util.find_spec, ("torchmetrics", "torchvision"))):
            raise ValueError(
                'LPIPS needs the lpips extra: in the gradsurgery checkout, pip install ".[lpips]"'
            )
        try:
            with redirect_stdout(sys.stderr):  # torch announces the download on stdout
                from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

                self._metric = LearnedPerceptualImagePatchSimilarity(
                    "alex" if network == "alex" else "vgg", normalize=network != "vgg-3dgs"
                )
        except OSError as error:
            raise ValueError(f"LPIPS could not get the weights of {network}: {error}") from error
        except Exception as error:  # a mismatched torchvision or damaged weights raise anything
            if describe_shortage(error):
                raise
            raise ValueError(
                f"LPIPS could not load {network} ({error}): torchvision must match torch, and the "
                f"weights in {torch.hub.get_dir()} be whole"
            ) from error

    @torch.no_grad()
    def __call__(self, render: Tensor, photo: Tensor, mask: Tensor | None) -> float:
        """Images are H x W x 3. Masked pixels are black in both."""
        if min(photo.shape[:2]) < _SHORTEST_SIDE:
            raise ValueError(
                f"LPIPS needs photos of at least {_SHORTEST_SIDE} pixels a side: pass --lpips none"
            )
        pair = torch.stack([render, photo]).permute(0, 3, 1, 2).clamp(0, 1)
        pair = pair if mask is None else pair * mask
        return float(self._metric.to(pair.device)(pair[:1], pair[1:]))
