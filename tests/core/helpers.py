import torch
from torch import nn

from gradsurgery import ReconciledOptimizer, reconcile

A, B = torch.tensor([1.0, 0.0]), torch.tensor([-1.0, 1.0])
RECONCILED = [0.5, 1.5]


def wrapped(*parameters, **options):
    return ReconciledOptimizer(torch.optim.SGD(parameters, lr=1.0), **options)


def zeros(*shape, **options):
    return torch.zeros(shape, requires_grad=True, **options)


def pull(optimizer, parameter, groups, **options):
    """A round in which each group's gradient is the given tensor, through autograd."""
    for _, gradient in optimizer.grouped(groups, **options):
        (parameter * gradient).sum().backward()


def assign(optimizer, parameters, groups, **options):
    for _, gradients in optimizer.grouped(groups, **options):
        for parameter, gradient in zip(parameters, gradients, strict=True):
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
            for head, sign in zip(self.heads, (3, -2), strict=True)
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
    for parameter, result in zip(parameters, reconcile(groups, *arguments, **options), strict=True):
        parameter.grad = result


def assert_same_parameters(first, second, **tolerances):
    tolerances = tolerances or {"rtol": 0, "atol": 0}
    torch.testing.assert_close(first.state_dict(), second.state_dict(), **tolerances)
