import pytest
import torch
from torch import nn

from gradsurgery import ReconciledOptimizer, reconcile

TORCH = torch.__version__
A, B = torch.tensor([1.0, 0.0]), torch.tensor([-1.0, 1.0])
RECONCILED = [0.5, 1.5]


def needs_torch(version):
    return pytest.mark.skipif(version > TORCH, reason=f"needs torch {version}")


def wrapped(*parameters, **options):
    return ReconciledOptimizer(torch.optim.SGD(parameters, lr=1.0), **options)


def reconciled(gradients, *arguments, **options):
    """`reconcile` with a loss of one for each group, which every rule accepts."""
    return reconcile(gradients, *arguments, losses=[1.0] * len(gradients), **options)


def sparse(rows, values, size):
    checks = {"check_invariants": True} if TORCH >= "2.0" else {}
    return torch.sparse_coo_tensor([rows], values, size, **checks)


def zeros(*shape, **options):
    return torch.zeros(shape, requires_grad=True, **options)


def pull(optimizer, parameter, groups, **options):
    """A round in which each group's gradient is the given tensor, through autograd."""
    for _, gradient in optimizer.grouped(groups, **options):
        (parameter * gradient).sum().backward()


def assign(optimizer, parameters, groups, **options):
    for _, gradients in optimizer.grouped(groups, **options):
        optimizer.record_loss(1.0)
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = None if gradient is None else gradient.clone()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.trunk = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5))
            self.heads = nn.ModuleList([nn.Linear(5, 1), nn.Linear(5, 1)])

    def forward(self, inputs):
        features = self.trunk(inputs)
        # The shared term makes the tasks pull the trunk in opposite directions.
        rivalry = features.float().mean()
        return [
            (head(features) - 1).float().square().mean() + sign * rivalry
            for head, sign in zip(self.heads, (3, -2))
        ]


def batch(seed, size=6):
    return torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))


def separate_gradients(losses, parameters):
    return [
        list(torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True))
        for loss in losses
    ]


def reconcile_by_hand(losses, parameters, *arguments, **options):
    """Sets `.grad` without the wrapper."""
    parameters = list(parameters)
    groups = separate_gradients(losses, parameters)
    results = reconcile(groups, *arguments, losses=[loss.detach() for loss in losses], **options)
    for parameter, result in zip(parameters, results):
        parameter.grad = result


def assert_same_parameters(first, second, **tolerances):
    tolerances = tolerances or {"rtol": 0, "atol": 0}
    torch.testing.assert_close(first.state_dict(), second.state_dict(), **tolerances)
