"""Inputs with outputs that were confirmed at 120 digits."""

import json

import pytest
import torch

from gradsurgery import reconcile


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_every_case(shared_data, dtype, device):
    cases = json.loads((shared_data / "rule_cases.json").read_text())["cases"]
    assert len(cases) == 151
    failures = {}
    for case in cases:
        gradients = torch.tensor(case["gradients"], dtype=torch.float64)
        expected = torch.tensor(case["expected"], dtype=torch.float64)
        result = reconcile(gradients.to(device, dtype), case["rule"], **case["options"])
        scale = expected.norm() if expected.any() else gradients.norm(dim=1).max()
        error = (result.double().cpu() - expected).norm()
        # The inputs are exact in float32, so there only the result's own rounding is allowed for.
        if not error <= (case["rtol"] + (dtype == torch.float32) * 1e-7) * scale:
            failures[case["name"]] = float(error / scale)
    assert not failures
