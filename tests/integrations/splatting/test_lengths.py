import pytest
import torch

from gradsurgery_integrations.splatting import to_unit_length


def holding(*gradients):
    parameters = [torch.zeros(each.shape, requires_grad=True) for each in gradients]
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = gradient
    return parameters


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_tensors_are_scaled_together(scale):
    dense, sparse = torch.tensor([3.0, 0.0]) * scale, torch.tensor([0.0, 4 * scale]).to_sparse()
    parameters = holding(dense, sparse, torch.zeros(5, 0, 3))
    to_unit_length([*parameters, torch.zeros(1, requires_grad=True)])
    assert parameters[0].grad.tolist() == pytest.approx([0.6, 0])
    assert parameters[1].grad.to_dense().tolist() == pytest.approx([0, 0.8])


@pytest.mark.parametrize("values", [[0.0, 0.0], [float("inf"), 2.0]])
def test_zeros_and_overflows_are_left_alone(values):
    (parameter,) = holding(torch.tensor(values))
    to_unit_length([parameter])
    assert parameter.grad.tolist() == values
