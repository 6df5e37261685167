"""The model and data that the framework examples share."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

HEIGHT_UNIT = 30.0  # a target in awkward units, whose loss dwarfs the others


class MultiTaskNet(nn.Module):
    """One trunk and three heads. Its output is each task's loss."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.trunk = nn.Sequential(
            nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )
        self.heads = nn.ModuleDict(
            {name: nn.Linear(width, 1) for name in ("height", "ripple", "tile")}
        )

    def forward(self, points: Tensor) -> dict[str, Tensor]:
        x, y = points.float().unbind(1)
        features = self.trunk(points)
        height, ripple, tile = (head(features)[:, 0].float() for head in self.heads.values())
        return {
            "height": functional.mse_loss(HEIGHT_UNIT * height, HEIGHT_UNIT * (x * x - y.cos())),
            "ripple": functional.mse_loss(ripple, (2 * (x + y)).sin()),
            "tile": functional.binary_cross_entropy_with_logits(
                tile, ((2 * x).sin() * (2 * y).sin() > 0).float()
            ),
        }


def sample_points(count: int, seed: int) -> Tensor:
    return 4 * torch.rand(count, 2, generator=torch.Generator().manual_seed(seed)) - 2


def batches(count: int, size: int = 64) -> DataLoader:
    return DataLoader(TensorDataset(sample_points(count * size, seed=0)), batch_size=size)
