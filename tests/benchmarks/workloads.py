"""Gradients shaped like those of real models, conflicting in about half of their tensors."""

import torch


def splats(count):
    return [(count, 3), (count, 3), (count, 4), (count,), (count, 1, 3), (count, 15, 3)]


WORKLOADS = {
    "mlp": [(64, 32), (64,), *[(64, 64), (64,)] * 3, (96, 64), (96,)],
    "30K": splats(30_000),
    "network": [(608, 608), (608,)] * 100,
    "1M": splats(1_000_000),
    "10M": splats(10_000_000),
}
SPLATS = ("30K", "1M", "10M")


def size_in_bytes(workload):
    return 4 * sum(torch.Size(shape).numel() for shape in WORKLOADS[workload])


def jacobians(workload, groups, device):
    """For each tensor, its gradients stacked as (groups, *shape)."""
    generator = torch.Generator(device).manual_seed(0)
    stacks = []
    for shape in WORKLOADS[workload]:
        stack = torch.randn((groups, *shape), generator=generator, device=device)
        pulls = torch.randn(groups, generator=generator, device=device)
        common = stack[0].flip(0)
        for gradient, pull in zip(stack, pulls, strict=True):
            gradient.add_(common * pull)
        if workload in SPLATS:  # Each view misses a random quarter of the Gaussians.
            draws = torch.rand(groups, shape[0], generator=torch.Generator().manual_seed(1))
            stack[draws.to(device) < 0.25] = 0
        stacks.append(stack)
    return stacks
