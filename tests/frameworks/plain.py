"""A small problem, and the framework-free loop that every framework must equal."""

import torch
from torch.optim.lr_scheduler import ExponentialLR

from examples.toy_tasks import MultiTaskNet, batches
from gradsurgery import ReconciledOptimizer

#: Without state, with a generator, with running means, and one that must know the loss scale.
RULES = ["symmetric", "pcgrad", "gradvac", "nash_mtl"]
BATCHES = 6


def make_net():
    torch.manual_seed(0)
    return MultiTaskNet(width=8)


def make_inner(net):
    """SGD, because Adam would hide a wrong scale."""
    return torch.optim.SGD(net.parameters(), lr=1e-4, momentum=0.9)


def make_optimizer(net, rule, **options):
    optimizer = ReconciledOptimizer(make_inner(net), rule, **options)
    return optimizer, ExponentialLR(optimizer, 0.9)


def make_loader():
    loader = batches(BATCHES, size=16)
    (points,) = loader.dataset.tensors
    points.copy_((64 * points).round() / 64)  # exact in half precision, to which Fabric casts input
    return loader


def make_scaler():
    return torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=4)


def plain_loop(rule, *, epochs=1, accumulate=1, dtype=None, scaler=None, clip=None):
    net = make_net()
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    optimizer, schedule = make_optimizer(net, rule, scaler=scaler)
    for _ in range(epochs):
        for number, (points,) in enumerate(make_loader(), start=1):
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                losses = net(points)
            defer = number % accumulate != 0 and number != BATCHES
            scaled = {task: scaler.scale(loss / accumulate) for task, loss in losses.items()}
            optimizer.backward(scaled, defer=defer)
            if defer:
                continue
            if clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(net.parameters(), clip)
            scale = scaler.get_scale()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if scaler.get_scale() >= scale:
                schedule.step()
    return net


def movement(net):
    pairs = zip(net.parameters(), make_net().parameters(), strict=True)
    return torch.cat([(now.detach() - first.detach()).flatten() for now, first in pairs])


def assert_same(net, expected, tolerance=0.0):
    wanted = movement(expected)
    assert wanted.norm() > 0
    assert (movement(net) - wanted).norm() <= tolerance * wanted.norm()
