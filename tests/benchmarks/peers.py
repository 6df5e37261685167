"""TorchJD's counterpart of each rule that it has, with our defaults."""

import torch
from torchjd import aggregation


def torchjd_aggregator(rule, groups, device="cpu", dtype=torch.float32):
    ones = torch.ones(groups, device=device, dtype=dtype)
    makers = {
        "sum": aggregation.Sum,
        "mean": aggregation.Mean,
        "weighted": lambda: aggregation.Constant(ones),
        "random": aggregation.Random,
        "pcgrad": aggregation.PCGrad,
        "mgda": aggregation.MGDA,
        "cagrad": lambda: aggregation.CAGrad(c=0.5),
        "upgrad": aggregation.UPGrad,
        "dualproj": aggregation.DualProj,
        "config": aggregation.ConFIG,
        "imtl_g": aggregation.IMTLG,
        "aligned_mtl": aggregation.AlignedMTL,
        "nash_mtl": lambda: aggregation.NashMTL(groups, max_norm=0),
        "fairgrad": lambda: aggregation.FairGrad(alpha=2),
        "gradvac": lambda: aggregation.GradVac(beta=0.01),
        "graddrop": aggregation.GradDrop,
        "trimmed_mean": lambda: aggregation.TrimmedMean(min(1, (groups - 1) // 2)),
    }
    return makers[rule]() if rule in makers else None
