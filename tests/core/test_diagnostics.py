import math

import pytest
import torch
from torch import nn

from gradsurgery import ReconciledOptimizer, available_rules, make_rule
from tests.core.helpers import A, B, assign, pull, wrapped, zeros


def two_tensors(**options):
    parameters = [zeros(2), zeros(2)]
    inner = {name: torch.optim.SGD([p], lr=1) for name, p in zip(["means", "scales"], parameters)}
    return ReconciledOptimizer(inner, **options), parameters


def test_every_figure():
    optimizer, parameters = two_tensors()
    assign(optimizer, parameters, {"near": [A, 3 * A], "far": [B, A]}, diagnose=True)
    assert optimizer.diagnostics() == pytest.approx(
        {
            "conflict_rate": 0.5,
            "conflict_rate/means": 1,
            "conflict_rate/scales": 0,
            "cosine/means/near,far": -math.sqrt(0.5),
            "cosine/scales/near,far": 1,
            "norm/means/near": 1,
            "norm/means/far": math.sqrt(2),
            "norm/scales/near": 3,
            "norm/scales/far": 1,
            "weight/means/near": 2,
            "weight/means/far": 1.5,
            "weight/scales/near": 1,
            "weight/scales/far": 1,
        }
    )


@pytest.mark.parametrize("rule", available_rules())
def test_measuring_changes_nothing_and_sees_the_original_gradients(rule, device):
    groups = torch.randn(3, 2, 2, generator=torch.manual_seed(0)).to(device)
    for scope in make_rule(rule).scopes:
        results = []
        for diagnose in (False, True):
            parameters = [zeros(2, device=device), zeros(2, device=device)]
            optimizer = wrapped(*parameters, rule=rule, scope=scope)
            assign(optimizer, parameters, groups, diagnose=diagnose)
            results.append([parameter.grad for parameter in parameters])
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert optimizer.diagnostics()["norm/param1/0"] == pytest.approx(groups[0, 1].norm().item())


def test_row_scope_counts_only_rows_where_groups_meet():
    x = zeros(3, 2)
    optimizer = wrapped(x, scope="row")
    pull(optimizer, x, [torch.stack([A, A, A]), torch.stack([B, A, 0 * A])], diagnose=True)
    figures = optimizer.diagnostics()
    assert (figures["row_conflict_rate"], figures["weight/param0/1"]) == (0.5, 1.25)


def test_tensors_take_the_names_that_their_optimizer_has():
    if torch.__version__ < "2.6":
        pytest.skip("this torch's optimizers keep no parameter names")
    model = nn.Linear(2, 1)
    optimizer = ReconciledOptimizer(torch.optim.SGD(model.named_parameters(), lr=1), exclude="bias")
    optimizer.backward([model(A).sum(), model(B).sum()], diagnose=True)
    assert [key for key in optimizer.diagnostics() if "rate/" in key] == ["conflict_rate/weight"]


def test_an_unmeasured_round_has_no_stale_figures():
    optimizer, parameters = two_tensors()
    assign(optimizer, parameters, [[A, A]], diagnose=True)
    assert optimizer.diagnostics() == {"conflict_rate": 0}
    assign(optimizer, parameters, [[A, A], [B, B]])
    with pytest.raises(RuntimeError, match="diagnose=True"):
        optimizer.diagnostics()
