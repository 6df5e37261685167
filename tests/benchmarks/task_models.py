"""Models with K losses on one shared representation. Each gives the losses and the features."""

import torch
from torch import nn


class WithHeads(nn.Module):
    def __init__(self, trunk, inputs, width, tasks):
        super().__init__()
        self.trunk, self.inputs = trunk, inputs
        self.heads = nn.ModuleList(nn.Linear(width, 10) for _ in range(tasks))
        self.labels = torch.randint(10, (tasks, len(inputs)))

    def forward(self):
        features = self.trunk(self.inputs)
        losses = [
            nn.functional.cross_entropy(head(features), labels)
            for head, labels in zip(self.heads, self.labels, strict=True)
        ]
        return losses, features


def conv(tasks):
    layers = []
    for before, after in ((3, 32), (32, 64), (64, 128), (128, 128)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    trunk = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 128), nn.ReLU())
    return WithHeads(trunk, torch.randn(32, 3, 32, 32), 128, tasks)


def transformer(tasks):
    layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(3)]
    trunk = nn.Sequential(nn.Embedding(1000, 128), *layers, nn.AdaptiveAvgPool2d((1, 128)))
    return WithHeads(trunk.append(nn.Flatten()), torch.randint(1000, (16, 64)), 128, tasks)


def mlp(tasks):
    """So small that Python's share of a step shows."""
    trunk = nn.Sequential(nn.Linear(21, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
    return WithHeads(trunk, torch.randn(128, 21), 128, tasks)


class Pinn(nn.Module):
    """Burgers' equation, with one loss for each window of time."""

    def __init__(self, tasks):
        super().__init__()
        hidden = [layer for _ in range(3) for layer in (nn.Linear(64, 64), nn.Tanh())]
        self.trunk = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), *hidden, nn.Linear(64, 1))
        self.heads, self.tasks = [], tasks
        self.points = torch.stack([torch.linspace(0, 1, 4800), 2 * torch.rand(4800) - 1], 1)

    def forward(self):
        points = self.points.clone().requires_grad_()
        u = self.trunk(points)
        (first,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        (second,) = torch.autograd.grad(first[:, 1].sum(), points, create_graph=True)
        features = torch.cat([u, first, second[:, 1:]], 1)
        u, u_t, u_x, u_xx = features.unbind(1)
        residual = u_t + u * u_x - 0.003 * u_xx
        return [window.square().mean() for window in residual.chunk(self.tasks)], features


MODELS = {"conv": conv, "transformer": transformer, "pinn": Pinn, "mlp": mlp}
