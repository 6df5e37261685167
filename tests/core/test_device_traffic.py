"""A round must neither wait for a GPU nor launch work per tensor."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradsurgery import available_rules, make_rule
from tests.core.helpers import needs_torch, wrapped, zeros

SYNC_FREE = [name for name in available_rules() if make_rule(name).keeps("sync_free_pair")]


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


def prepared_round(rule, scope, shapes, device):
    parameters = [zeros(*shape, device=device) for shape in shapes]
    optimizer = wrapped(*parameters, rule=rule, scope=scope)
    groups = [[torch.randn_like(each) for each in parameters] for _ in range(2)]

    def run():
        for _, gradients in optimizer.grouped(groups):
            for parameter in parameters:
                parameter.grad = gradients.pop(0)
        assert all(parameter.grad.shape == parameter.shape for parameter in parameters)

    return run


@pytest.mark.parametrize("rule", SYNC_FREE)
@pytest.mark.parametrize("scope", ["global", "tensor", "row"])
def test_two_groups_never_read_the_device(rule, scope):
    """Tensors on the meta device have no values, so any read of one raises."""
    if torch.__version__ < "2.4":
        pytest.skip("this torch lacks meta kernels for some of the ops")
    prepared_round(rule, scope, [(50, 3), (50,), (7,), (7, 2)], "meta")()


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("rule", SYNC_FREE)
@pytest.mark.parametrize("scope", ["global", "tensor", "row"])
def test_two_groups_never_wait_for_a_gpu(rule, scope):
    run = prepared_round(rule, scope, [(50, 3), (50,), (7,), (7, 2)], "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_torch("2.5")  # Older ones cannot tell whose a gradient is, so each is copied.
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("rule", ["symmetric", "mgda", "cagrad", "sum", "mean", "graddrop"])
def test_launches_do_not_grow_with_the_number_of_tensors(rule, device):
    counts = []
    for tensors in (10, 200):
        run = prepared_round(rule, None, [(8, 8), (8,)] * (tensors // 2), device)
        with Launches() as launches:
            run()
        counts.append(launches.count)
    assert counts[0] == counts[1]
