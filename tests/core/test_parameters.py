"""Every kind of parameter and gradient."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import dlpack

from gradsurgery import ReconciledOptimizer, reconcile
from tests.core.helpers import RECONCILED, A, B, assign, sparse, wrapped, zeros

pytestmark = pytest.mark.usefixtures("kernels")


def reading_storage(gradient):
    storage = getattr(gradient, "untyped_storage", gradient.storage)()
    return lambda: torch.empty(0).set_(storage).tolist()


#: Ways to hold on to a gradient's memory. Each gives a function that reads it.
KEEPING = {
    "itself": lambda gradient: gradient.tolist,
    "detached": lambda gradient: gradient.detach().tolist,
    "view": lambda gradient: gradient[:].tolist,
    "numpy": lambda gradient: gradient.numpy().tolist,
    "dlpack": lambda gradient: dlpack.from_dlpack(dlpack.to_dlpack(gradient)).tolist,
    "storage": reading_storage,
}


def randn(*shape, seed=0, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), **options)


def flat(tensors):
    dense = [each.to_dense().cpu() for each in tensors]
    real = [
        torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in dense
    ]
    return torch.cat([each.double().flatten() for each in real])


@pytest.mark.parametrize("rule", ["mgda", "sum", "trimmed_mean"])
def test_mixed_dtypes_shapes_and_devices_are_one_vector(rule, device):
    kinds = [
        ((3, 2), torch.float64),
        ((), torch.float32),
        ((0, 3), torch.float32),
        ((5,), torch.complex64),
        ((4,), torch.float16),
        ((2, 2), torch.bfloat16),
    ]
    places = [device, "cpu"] * 3
    groups = [
        [
            randn(*shape, seed=seed, dtype=dtype).to(place)
            for (shape, dtype), place in zip(kinds, places)
        ]
        for seed in range(3)
    ]
    parameters = [torch.zeros_like(each, requires_grad=True) for each in groups[0]]
    assign(wrapped(*parameters, rule=rule), parameters, groups)
    expected = reconcile([flat(group) for group in groups], rule)
    found = flat([parameter.grad for parameter in parameters])
    torch.testing.assert_close(found[:-8], expected[:-8], rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)


def test_tensor_scope_with_mixed_dtypes_and_devices(device):
    parameters = [zeros(2, device=device), zeros(2, dtype=torch.float16), zeros(2, device=device)]
    groups = [
        [each.to(p) for each, p in zip(group, parameters)] for group in ([A, B, A], [A, A, 2 * B])
    ]
    assign(wrapped(*parameters), parameters, groups)
    assert [each.grad.tolist() for each in parameters] == [[2, 0], RECONCILED, [0.5, 2.5]]


@pytest.mark.parametrize("scope", ["tensor", "row"])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda values: values,
        lambda values: values.contiguous(memory_format=torch.channels_last),
        lambda values: values.transpose(0, 2).contiguous().transpose(0, 2),
        lambda values: values.repeat(1, 1, 1, 2)[..., ::2],
    ],
    ids=["contiguous", "channels_last", "transposed", "with gaps"],
)
def test_grad_has_the_layout_that_autograd_would_give_it(arrange, scope):
    x = arrange(torch.zeros(5, 3, 4, 2)).detach().requires_grad_()
    x.sum().backward()
    strides, x.grad = x.grad.stride(), None
    groups = [
        randn(2, 4, 3, 5).permute(3, 2, 1, 0),
        randn(5, 1, 1, 1, seed=1).expand(x.shape),
        randn(*x.shape, seed=2),
    ]
    expected = reconcile([each.contiguous() for each in groups], scope=scope)
    torch.testing.assert_close(reconcile(groups, scope=scope), expected)
    for _, gradient in wrapped(x, scope=scope).grouped(groups):
        x.grad = gradient
    assert x.grad.stride() == strides
    torch.testing.assert_close(x.grad, expected)


def test_lazy_conjugates_and_gradients_with_a_graph():
    x, z = torch.ones(2, requires_grad=True), zeros(2, dtype=torch.complex64)
    for _, gradient in wrapped(x, z).grouped([A, B]):
        (x.grad,) = torch.autograd.grad(x.square() @ gradient / 2, x, create_graph=True)
        z.grad = (-1j * gradient).conj()
    assert (x.grad.tolist(), z.grad.imag.tolist()) == (RECONCILED, RECONCILED)


def test_frozen_tied_and_late_parameters():
    x, frozen, lazy = zeros(2), torch.zeros(2), nn.LazyLinear(1, bias=False)
    inner = [torch.optim.SGD([x, frozen], lr=1), torch.optim.SGD([x, *lazy.parameters()], lr=1)]
    for _, gradient in ReconciledOptimizer(inner, "mgda").grouped([A, B]):
        (x @ gradient + lazy(gradient).sum()).backward()
    assert frozen.grad is None
    torch.testing.assert_close([x.grad, lazy.weight.grad[0]], [torch.tensor([0.2, 0.4])] * 2)


@pytest.mark.parametrize("rule", ["symmetric", "sum", "mean"])
class TestSharedMemory:
    def rounds(self, rule, turn, count=1):
        parameters = [zeros(2) for _ in range(count)]
        optimizer = wrapped(*parameters, rule=rule)
        for _ in range(3):
            optimizer.zero_grad()
            for name, gradient in optimizer.grouped([A, B]):
                turn(parameters, name, gradient)
            yield [parameter.grad.clone() for parameter in parameters]

    @pytest.mark.parametrize(
        "alias", [lambda t: t, lambda t: t[:], torch.Tensor.detach, lambda t: t.data]
    )
    def test_a_buffer_that_each_turn_overwrites(self, rule, alias):
        buffer = torch.zeros(2)

        def turn(parameters, _, gradient):
            parameters[0].grad = alias(buffer.copy_(gradient))

        for (found,) in self.rounds(rule, turn):
            assert torch.equal(found, reconcile([A, B], rule))

    def test_a_backward_that_returns_its_own_static_buffer(self, rule):
        buffer = torch.zeros(2)

        class Graphed(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())
            backward = staticmethod(lambda context, gradient: buffer.copy_(gradient).detach())

        def turn(parameters, _, gradient):
            (Graphed.apply(parameters[0]) @ gradient).backward()

        for (found,) in self.rounds(rule, turn):
            assert torch.equal(found, reconcile([A, B], rule))

    def test_one_tensor_for_two_parameters(self, rule):
        def turn(parameters, _, gradient):
            parameters[0].grad = parameters[1].grad = gradient.clone()

        for found in self.rounds(rule, turn, 2):
            torch.testing.assert_close(found, [reconcile([A, B], rule)] * 2)

    def test_overlapping_views(self, rule):
        memory = torch.tensor([1.0, -2.0, 0.5])

        def turn(parameters, name, _):
            parameters[0].grad = memory[name : name + 2]

        expected = reconcile([memory[:2], memory[1:]], rule)
        for (found,) in self.rounds(rule, turn):
            assert torch.equal(found, expected)

    def test_a_loop_that_starts_to_reuse_a_buffer(self, rule):
        x, buffers = zeros(2), [torch.zeros(2), torch.zeros(2)]
        optimizer = wrapped(x, rule=rule)
        for places in ([0, 1], [0, 1], [0, 1], [0, 0]):
            optimizer.zero_grad()
            for index, gradient in optimizer.grouped([A, B]):
                x.grad = buffers[places[index]].copy_(gradient)
            assert torch.equal(x.grad, reconcile([A, B], rule))

    def test_a_numpy_buffer_that_each_turn_overwrites(self, rule):
        buffer = np.zeros(2, np.float32)

        def turn(parameters, _, gradient):
            buffer[:] = gradient.numpy()
            parameters[0].grad = torch.from_numpy(buffer)

        for (found,) in self.rounds(rule, turn):
            assert torch.equal(found, reconcile([A, B], rule))
            assert buffer.tolist() == B.tolist()

    @pytest.mark.parametrize("way", KEEPING)
    @pytest.mark.parametrize("count", [1, 2])
    def test_what_the_user_keeps_is_never_written_to(self, rule, way, count):
        """Not by a round, nor by clipping after it, and whether or not it is a head's."""
        x, head, kept = zeros(2), zeros(2), []
        optimizer = wrapped(x, head, rule=rule)
        for _ in range(3):
            for name, gradient in optimizer.grouped([A, B][:count]):
                ((x + head if name else x) @ gradient).backward()
                kept += [(KEEPING[way](each.grad), gradient) for each in (x, head)[: 1 + name]]
            for each in (x, head)[:count]:
                each.grad.mul_(7)
        assert all(read() == gradient.tolist() for read, gradient in kept)

    def test_a_hooks_view_and_an_earlier_gradient_stay_as_they_were(self, rule):
        x, seen, earlier = zeros(2), [], torch.ones(2)
        x.register_hook(lambda gradient: seen.append((gradient[:], gradient.tolist())))
        optimizer = wrapped(x, rule=rule)
        for _ in range(3):
            x.grad = earlier
            optimizer.backward([x @ A, x @ B])
            assert torch.equal(x.grad, 1 + reconcile([A, B], rule))
        assert earlier.tolist() == [1, 1]
        assert all(view.tolist() == values for view, values in seen)


@pytest.mark.parametrize("rule", ["symmetric", "mgda", "mean", "trimmed_mean"])
@pytest.mark.parametrize("scope", ["global", "tensor", "row"])
@pytest.mark.parametrize("dense_turns", [(), (1,)])
def test_sparse_stays_sparse_on_the_union_of_rows(rule, scope, dense_turns, device):
    table, other = zeros(9, 3, device=device), zeros(9, device=device)
    groups = []
    for turn, rows in enumerate([[1, 4, 4, 7], [4, 2, 1], [7]]):
        gradient = sparse(rows, randn(len(rows), 3, seed=turn), (9, 3))
        groups.append(
            [gradient.to_dense() if turn in dense_turns else gradient, randn(9, seed=turn)]
        )
    expected = reconcile([[each.to_dense() for each in group] for group in groups], rule, scope)
    groups = [[each.to(device) for each in group] for group in groups]
    assign(wrapped(table, other, rule=rule, scope=scope), [table, other], groups)
    for found in ([table.grad, other.grad], reconcile(groups, rule, scope)):
        torch.testing.assert_close([each.to_dense().cpu() for each in found], expected)
        assert found[0].is_sparse != bool(dense_turns)
        assert dense_turns or found[0].coalesce().indices().tolist() == [[1, 2, 4, 7]]


@pytest.mark.parametrize("scope", ["tensor", "row"])
def test_sparse_in_every_dimension_or_without_entries(scope):
    dense = randn(3, 6, 4).relu() * randn(3, 6, 4, seed=1)
    dense[2] = 0
    found = reconcile([each.to_sparse() for each in dense], scope=scope)
    torch.testing.assert_close(found.to_dense(), reconcile(dense, scope=scope))
    assert reconcile([dense[2].to_sparse()] * 2, scope=scope)._nnz() == 0


def test_a_huge_sparse_table_is_never_made_dense():
    size = (10**11, 2)
    groups = [sparse([5], each[None], size) for each in (A, B)]
    assert reconcile(groups).values().tolist() == [RECONCILED]


@pytest.mark.parametrize("rule", ["symmetric", "mgda", "trimmed_mean"])
@pytest.mark.parametrize(("rows", "per_row"), [(40_000, ()), (5, ["means", "opacities"])])
def test_row_scope_joins_a_gaussians_tensors_and_takes_the_others_whole(rule, rows, per_row):
    shapes = {
        "means": (rows, 3),
        "opacities": (rows,),
        "weight": (32, 8),
        "bias": (32,),
        "grid": (50_000,),
    }
    parameters = [zeros(*shape) for shape in shapes.values()]
    inner = {name: torch.optim.SGD([each], lr=1) for name, each in zip(shapes, parameters)}
    groups = [
        [randn(*shape, seed=seed + i) for i, shape in enumerate(shapes.values())]
        for seed in (0, 10, 20)
    ]
    for group in groups[1:]:
        group[0][0], group[1][0] = 0, 0
    assign(ReconciledOptimizer(inner, rule, "row", per_row=per_row), parameters, groups)
    assert torch.equal(parameters[0].grad[0], groups[0][0][0])
    for row in (1, rows // 2, rows - 1):
        expected = reconcile([[group[0][row], group[1][row]] for group in groups], rule, "global")
        torch.testing.assert_close([each.grad[row] for each in parameters[:2]], expected)
    expected = reconcile([group[2:] for group in groups], rule, "tensor")
    torch.testing.assert_close([each.grad for each in parameters[2:]], expected)


@pytest.mark.parametrize(
    ("gradients", "error", "message"),
    [
        (torch.ones(3), ValueError, "K x D"),
        (torch.ones(0, 3), ValueError, "at least one group"),
        (torch.ones(2, 3, dtype=torch.long), TypeError, "floating-point"),
        ([[A], [A, B]], ValueError, "same number"),
        ([[A], [torch.ones(3)]], ValueError, "differ in tensor 0"),
        ([[A], [A.double()]], ValueError, "differ in tensor 0"),
        ([[1.0], [2.0]], TypeError, "tensors or None"),
        ([A, [B]], TypeError, "each group"),
    ],
)
def test_reconcile_names_bad_input(gradients, error, message):
    with pytest.raises(error, match=message):
        reconcile(gradients)
