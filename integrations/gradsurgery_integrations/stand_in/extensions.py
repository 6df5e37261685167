"""The repos' small CUDA extensions, on the CPU."""

from collections.abc import Iterable
from typing import Any

import torch
from scipy.spatial import KDTree
from torch import Tensor

from gradsurgery_integrations.losses import ssim


def squared_gaps(points: Tensor) -> Tensor:
    """`simple_knn`'s `distCUDA2`: the mean squared distance to each point's three nearest."""
    if len(points) < 4:
        raise ValueError(f"at least 4 points are needed, found {len(points)}")
    places = points.detach().numpy()
    return points.new_tensor(KDTree(places).query(places, k=4)[0][:, 1:]).square().mean(dim=1)


def fused_ssim(first: Tensor, second: Tensor, padding: str = "same", train: bool = True) -> Tensor:
    """The mean SSIM of two batches of B x 3 x H x W images."""
    if padding != "same":
        raise NotImplementedError(f"the CPU stand-in has only padding='same', not {padding!r}")
    pairs = zip(first.permute(0, 2, 3, 1), second.permute(0, 2, 3, 1), strict=True)
    return torch.stack([ssim(*pair) for pair in pairs]).mean()


def compute_relocation(
    opacities: Tensor, scales: Tensor, copies: Tensor, binomials: Tensor, most: int
) -> tuple[Tensor, Tensor]:
    """The opacity and scales at which several copies look like one (arXiv 2404.09591, eq. 9)."""
    shared = 1 - (1 - opacities.double()) ** (1 / copies.double())
    powers = torch.arange(1, most + 1).double()
    terms = -((-shared[:, None]) ** powers) / powers.sqrt()
    coverage = (binomials.double().cumsum(dim=0)[copies.long() - 1] * terms).sum(dim=1)
    return shared.to(opacities), scales * (opacities / coverage).to(scales)[:, None]


class SparseGaussianAdam(torch.optim.Adam):
    """Adam on the visible Gaussians alone. Like the CUDA one, it has no bias correction."""

    def __init__(self, params: Iterable[Any], lr: float, eps: float) -> None:
        super().__init__(params, lr=lr, eps=eps)

    @torch.no_grad()
    def step(self, visibility: Tensor, count: int) -> None:  # type: ignore[override]
        for group in self.param_groups:
            (parameter,) = group["params"]
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            if not state:
                zeros = torch.zeros_like(parameter)
                state.update(step=torch.tensor(0.0), exp_avg=zeros, exp_avg_sq=zeros.clone())
            grad, (first, second) = parameter.grad[visibility], group["betas"]
            mean = state["exp_avg"][visibility].lerp_(grad, 1 - first)
            square = state["exp_avg_sq"][visibility].lerp_(grad.square(), 1 - second)
            state["exp_avg"][visibility], state["exp_avg_sq"][visibility] = mean, square
            parameter[visibility] -= group["lr"] * mean / (square.sqrt() + group["eps"])
