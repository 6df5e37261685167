"""Every implementation against float64 torch. Without a GPU, Triton's interpreter stands in."""

import importlib

import pytest
import torch

from gradsurgery import reconcile
from gradsurgery._kernels import kernels_for
from gradsurgery._kernels.torch_ops import TorchKernels, products_by_dots

WHOLE_SHAPES = [(1,), (3, 5), (513,), (16384,), (2, 9001), (40_000,), (7,), (70_001,)]
ROW_WIDTHS = [(3,), (4,), (), (1, 3), (15, 3), (5,), (8,), (16,)]
HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture(
    params=[
        "torch-cpu",
        "numba-cpu",
        "triton-cpu",
        pytest.param("torch-cuda", marks=pytest.mark.gpu),
        pytest.param("triton-cuda", marks=pytest.mark.gpu),
    ]
)
def backend(request):
    library, device = request.param.split("-")
    if request.param == "triton-cpu" and torch.cuda.is_available():
        pytest.skip("Triton compiles for the GPU here")
    pytest.importorskip(library, minversion="3.6" if library == "triton" else None)
    module = importlib.import_module(f"gradsurgery._kernels.{library}_ops")
    return getattr(module, f"{library.title()}Kernels"), device


def make(backend, shapes, count, dtype, in_place, offset=0):
    implementation, device = backend
    if implementation.__name__ == "NumbaKernels" and dtype in HALVES:
        pytest.skip("numba has no half precision")
    if (implementation.__name__, device, dtype) == ("TritonKernels", "cpu", torch.bfloat16):
        pytest.skip("the interpreter has no bfloat16")
    generator = torch.Generator().manual_seed(count)

    def draw(shape):
        values = torch.randn(torch.Size(shape).numel() + offset, generator=generator)
        return values.to(device, dtype)[offset:].view(shape)

    columns = [[draw(shape) for _ in range(count)] for shape in shapes]
    outputs = [each[0] if in_place else torch.full_like(each[0], torch.nan) for each in columns]
    stacks = [torch.stack(column).double() for column in columns]
    return implementation(columns, outputs), outputs, stacks


CASES = [
    (2, torch.float32, True, 0),
    (2, torch.float32, False, 1),
    (2, torch.float64, True, 0),
    (2, torch.float16, True, 0),
    (3, torch.bfloat16, True, 0),
    (3, torch.float32, True, 0),
    (5, torch.float32, False, 0),
]


@pytest.mark.parametrize(("count", "dtype", "in_place", "offset"), CASES, ids=str)
def test_whole_tensors(backend, count, dtype, in_place, offset):
    shapes = WHOLE_SHAPES[:5] if "Triton" in str(backend) and backend[1] == "cpu" else WHOLE_SHAPES
    kernels, outputs, stacks = make(backend, shapes, count, dtype, in_place, offset)
    expected = torch.stack([stack.flatten(1) @ stack.flatten(1).T for stack in stacks])
    norms = expected.diagonal(0, 1, 2).sqrt()
    error = (kernels.gram().to(expected) - expected).abs() / (norms[:, None] * norms[:, :, None])
    by_runs = isinstance(kernels, TorchKernels) and (count, dtype) == (2, torch.float32)
    assert error.max() < (1e-7 if by_runs else 1e-13)

    units = len(shapes) if in_place else 1
    weights = torch.linspace(-2, 3, units * count).double().view(count, units).T.to(backend[1])
    kernels.weighted_sum(weights)
    for output, stack, own in zip(outputs, stacks, weights.expand(len(shapes), -1)):
        torch.testing.assert_close(output, torch.tensordot(own, stack, 1).to(dtype))


@pytest.mark.parametrize(("count", "dtype", "in_place", "offset"), CASES, ids=str)
def test_rows(backend, count, dtype, in_place, offset):
    rows = 300 if "Triton" in str(backend) and backend[1] == "cpu" else 5000
    start, stop = 7, rows - 2
    shapes = [(rows, *width) for width in ROW_WIDTHS]
    kernels, outputs, stacks = make(backend, shapes, count, dtype, in_place, offset)
    joined = torch.cat([stack.reshape(count, rows, -1) for stack in stacks], 2).transpose(0, 1)
    expected = (joined @ joined.mT)[start:stop]
    torch.testing.assert_close(kernels.row_gram(start, stop), expected, rtol=1e-13, atol=1e-12)

    weights = torch.linspace(-2, 3, (stop - start) * count).double().view(-1, count).to(backend[1])
    before = [output.clone() for output in outputs]
    kernels.row_weighted_sum(weights, start)
    for output, stack, wanted in zip(outputs, stacks, before):
        wanted[start:stop] = torch.einsum("rk,kr...->r...", weights, stack[:, start:stop])
        torch.testing.assert_close(output, wanted, equal_nan=True)


@pytest.mark.parametrize(
    ("count", "dtype"),
    [(1, torch.float32), (9, torch.float32), (9, torch.float16), (35, torch.float32)],
    ids=str,
)
def test_one_group_or_many(backend, count, dtype):
    shapes = [(100,)] if backend[1] == "cpu" and "Triton" in str(backend) else [(100,), (40_000,)]
    kernels, _, stacks = make(backend, shapes, count, dtype, in_place=True)
    expected = torch.stack([stack @ stack.T for stack in stacks])
    torch.testing.assert_close(kernels.gram(), expected, rtol=1e-13, atol=1e-10)


def test_rows_of_a_column_that_is_not_shared_are_summed(backend):
    if "Numba" in str(backend):
        pytest.skip("on a CPU the engine leaves such columns out itself")
    kernels, outputs, (first, head) = make(backend, [(40, 3), (40, 5)], 2, torch.float32, True)
    kernels.shared = torch.tensor([True, False], device=backend[1])
    expected = first.transpose(0, 1) @ first.permute(1, 2, 0)
    torch.testing.assert_close(kernels.row_gram(0, 40), expected, rtol=1e-13, atol=1e-12)
    kernels.row_weighted_sum(first.new_full((40, 2), 3), 0)
    torch.testing.assert_close(outputs, [3 * first.sum(0).float(), head.sum(0).float()])


LARGE_PAIRS = {
    "ordinary": lambda a, b: (a, b - 0.5 * a),
    "heavy tails": lambda a, b: (a**7, b**7 - 0.3 * a**7),
    "constant": lambda a, b: (0 * a + 0.1, (b > 1).float() - 0.3),
    "squares underflow": lambda a, b: (a * 1e-25, (b - a) * 1e-21),
    "squares overflow": lambda a, b: (a * 1e20, (b - a) * 1e20),
    "nearly opposite": lambda a, b: (a, 1e-4 * b - a),
    "lengths far apart": lambda a, b: (a * 1e15, (b - a) * 1e-12),
    "one is zero": lambda a, b: (a, 0 * b),
}


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("kind", LARGE_PAIRS)
@pytest.mark.parametrize("rule", ["symmetric", "nash_mtl", "aligned_mtl"])
@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_large_float32_pairs_are_right_to_their_rounding(kind, rule, precision, device):
    pair = torch.stack(LARGE_PAIRS[kind](*torch.randn(2, 600_001, generator=torch.manual_seed(0))))
    expected = reconcile(pair.double(), rule)
    torch.set_float32_matmul_precision(precision)
    try:
        with torch.autocast(device.type, torch.bfloat16):
            found = reconcile(pair.to(device), rule).cpu()
    finally:
        torch.set_float32_matmul_precision("highest")
    # Nearly opposite terms cancel after they are rounded, and equal values all round one way.
    allowed = {"nearly opposite": 5e-3, "constant": 1e-6}.get(kind, 2e-7)
    assert (found - expected).norm() <= allowed * expected.norm()


def test_the_products_that_a_gpu_takes(device):
    pairs = [torch.randn(2, size, generator=torch.manual_seed(0)).to(device) for size in (2500, 90)]
    expected = [(pair.double() @ pair.double().T).flatten()[[0, 1, 3]].tolist() for pair in pairs]
    found = products_by_dots([list(pair) for pair in pairs], run=1000)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-4)


def test_weights_beyond_the_range_of_float32(backend):
    implementation, device = backend
    column = [torch.full((20_000,), value, device=device) for value in (1e-3, 1e-42)]
    expected = 1e-3 + 1e39 * column[1][0].item()
    implementation([column], column[:1]).weighted_sum(
        torch.tensor([[1, 1e39]], dtype=torch.float64, device=device)
    )
    torch.testing.assert_close(column[0], torch.full_like(column[0], expected), rtol=1e-6, atol=0)


def test_results_do_not_depend_on_the_number_of_threads():
    column = list(torch.randn(2, 500_000, generator=torch.Generator().manual_seed(0)))
    threads, grams = torch.get_num_threads(), []
    for count in (1, 2):
        torch.set_num_threads(count)
        grams.append(kernels_for([column], column[:1]).gram())
    torch.set_num_threads(threads)
    torch.testing.assert_close(*grams, rtol=1e-14, atol=0)


def test_fused_kernels_are_the_default_and_can_be_switched_off(device, monkeypatch):
    pytest.importorskip(*(["numba", "0.59"] if device.type == "cpu" else ["triton", "3.6"]))
    column = [torch.ones(3, device=device), torch.ones(3, device=device)]
    assert not isinstance(kernels_for([column], column[:1]), TorchKernels)
    monkeypatch.setenv("GRADSURGERY_KERNELS", "torch")
    assert isinstance(kernels_for([column], column[:1]), TorchKernels)
    monkeypatch.setenv("GRADSURGERY_KERNELS", "fast")
    with pytest.raises(ValueError, match="GRADSURGERY_KERNELS"):
        kernels_for([column], column[:1])


def test_new_sizes_compile_nothing():
    pytest.importorskip("numba", "0.59")
    from gradsurgery._kernels import numba_ops, numba_rows

    def compiled_after(rows, count):
        column = [torch.ones(rows, 3) for _ in range(count)]
        kernels = kernels_for([column], column[:1])
        kernels.weighted_sum(kernels.gram()[:, 0])
        kernels.row_weighted_sum(kernels.row_gram(0, rows)[:, 0], 0)
        kernels = [numba_ops._gram, numba_ops._weighted_sum]
        kernels += [numba_rows.row_gram, numba_rows.row_weighted_sum]
        return [len(kernel.signatures) for kernel in kernels]

    assert compiled_after(10, 2) == compiled_after(1, 2) == compiled_after(70_000, 5)
