"""Every implementation against float64 torch. Without a GPU, Triton's interpreter stands in."""

import importlib

import pytest
import torch

from gradsurgery.primitives import primitives_for
from gradsurgery.primitives.torch_ops import TorchPrimitives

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
    module = importlib.import_module(f"gradsurgery.primitives.{library}_ops")
    return getattr(module, f"{library.title()}Primitives"), device


def make(backend, shapes, count, dtype, in_place, offset=0):
    implementation, device = backend
    if implementation.__name__ == "NumbaPrimitives" and dtype in HALVES:
        pytest.skip("numba has no half precision")
    if (implementation.__name__, device, dtype) == ("TritonPrimitives", "cpu", torch.bfloat16):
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
    primitives, outputs, stacks = make(backend, shapes, count, dtype, in_place, offset)
    expected = torch.stack([stack.flatten(1) @ stack.flatten(1).T for stack in stacks])
    torch.testing.assert_close(primitives.gram(), expected, rtol=1e-13, atol=1e-10)

    units = len(shapes) if in_place else 1
    weights = torch.linspace(-2, 3, units * count).double().view(count, units).T.to(backend[1])
    primitives.weighted_sum(weights)
    for output, stack, own in zip(outputs, stacks, weights.expand(len(shapes), -1), strict=True):
        torch.testing.assert_close(output, torch.tensordot(own, stack, 1).to(dtype))


@pytest.mark.parametrize(("count", "dtype", "in_place", "offset"), CASES, ids=str)
def test_rows(backend, count, dtype, in_place, offset):
    rows = 300 if "Triton" in str(backend) and backend[1] == "cpu" else 5000
    start, stop = 7, rows - 2
    shapes = [(rows, *width) for width in ROW_WIDTHS]
    primitives, outputs, stacks = make(backend, shapes, count, dtype, in_place, offset)
    joined = torch.cat([stack.reshape(count, rows, -1) for stack in stacks], 2).transpose(0, 1)
    expected = (joined @ joined.mT)[start:stop]
    torch.testing.assert_close(primitives.row_gram(start, stop), expected, rtol=1e-13, atol=1e-12)

    weights = torch.linspace(-2, 3, (stop - start) * count).double().view(-1, count).to(backend[1])
    before = [output.clone() for output in outputs]
    primitives.row_weighted_sum(weights, start)
    for output, stack, wanted in zip(outputs, stacks, before, strict=True):
        wanted[start:stop] = torch.einsum("rk,kr...->r...", weights, stack[:, start:stop])
        torch.testing.assert_close(output, wanted, equal_nan=True)


@pytest.mark.parametrize(
    ("count", "dtype"), [(9, torch.float32), (9, torch.float16), (35, torch.float32)], ids=str
)
def test_many_groups(backend, count, dtype):
    shapes = [(100,)] if backend[1] == "cpu" and "Triton" in str(backend) else [(100,), (40_000,)]
    primitives, _, stacks = make(backend, shapes, count, dtype, in_place=True)
    expected = torch.stack([stack @ stack.T for stack in stacks])
    torch.testing.assert_close(primitives.gram(), expected, rtol=1e-13, atol=1e-10)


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
        grams.append(primitives_for([column], column[:1]).gram())
    torch.set_num_threads(threads)
    torch.testing.assert_close(*grams, rtol=1e-14, atol=0)


def test_fused_kernels_are_the_default_and_can_be_switched_off(device, monkeypatch):
    pytest.importorskip(*(["numba"] if device.type == "cpu" else ["triton", "3.6"]))
    column = [torch.ones(3, device=device), torch.ones(3, device=device)]
    assert not isinstance(primitives_for([column], column[:1]), TorchPrimitives)
    monkeypatch.setenv("GRADSURGERY_KERNELS", "torch")
    assert isinstance(primitives_for([column], column[:1]), TorchPrimitives)
    monkeypatch.setenv("GRADSURGERY_KERNELS", "fast")
    with pytest.raises(ValueError, match="GRADSURGERY_KERNELS"):
        primitives_for([column], column[:1])


def test_new_sizes_compile_nothing():
    pytest.importorskip("numba")
    from gradsurgery.primitives import numba_kernels, numba_row_kernels

    def compiled_after(rows, count):
        column = [torch.ones(rows, 3) for _ in range(count)]
        primitives = primitives_for([column], column[:1])
        primitives.weighted_sum(primitives.gram()[:, 0])
        primitives.row_weighted_sum(primitives.row_gram(0, rows)[:, 0], 0)
        kernels = [numba_kernels.gram, numba_kernels.weighted_sum]
        kernels += [numba_row_kernels.row_gram, numba_row_kernels.row_weighted_sum]
        return [len(kernel.signatures) for kernel in kernels]

    assert compiled_after(10, 2) == compiled_after(1, 2) == compiled_after(70_000, 5)
