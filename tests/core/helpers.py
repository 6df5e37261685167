import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradsurgery import ReconciledOptimizer, reconcile

TORCH = torch.__version__
A, B = torch.tensor([1.0, 0.0]), torch.tensor([-1.0, 1.0])
RECONCILED = [0.5, 1.5]


#: Every way in which programs clear gradients, given the wrapper and its parameters.
CLEARING = {
    "wrapper": lambda wrapper, _: wrapper.zero_grad(set_to_none=True),
    "inner": lambda wrapper, _: wrapper.optimizers.zero_grad(set_to_none=True),
    "inner, to zeros": lambda wrapper, _: wrapper.optimizers.zero_grad(set_to_none=False),
    "none": lambda _, parameters: [setattr(each, "grad", None) for each in parameters],
    "zero_": lambda _, parameters: [p.grad.zero_() for p in parameters if p.grad is not None],
    "data": lambda _, parameters: [p.grad.data.zero_() for p in parameters if p.grad is not None],
    "new zeros": lambda _, parameters: [setattr(p, "grad", 0 * p.detach()) for p in parameters],
}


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


class ThreeTasks(nn.Module):
    """In float64, with rival tasks, and a count of the backward passes through the trunk."""

    checkpointed = False

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.trunk = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5)).double()
            self.heads = nn.ModuleDict({name: nn.Linear(5, 1) for name in "abc"}).double()
        self.passes, self.scale = 0, lambda loss: loss

    def losses(self, features, inputs):
        aims = inputs[:, :1], 1 - 2 * inputs[:, :1], 9 * inputs[:, 1:2] + 3 * inputs[:, :1]
        return {
            name: self.scale((head(features) + features[:, :1] - aim).square().mean())
            for (name, head), aim in zip(self.heads.items(), aims)
        }

    def forward(self, inputs):
        if self.checkpointed:
            below = checkpoint(self.trunk, inputs, use_reentrant=True)
        else:
            below = self.trunk(inputs)
        below.register_hook(lambda _: setattr(self, "passes", self.passes + 1))
        features = below.clone()
        return self.losses(features, inputs), features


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
