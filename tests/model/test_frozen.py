"""Every layout of frozen weights against a product in fp64."""

import pytest
import torch

from evomesh.model.engines.frozen import FrozenWeights, packed


@pytest.mark.parametrize("keep_original", [False, True])
@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1e-6, 0.02, 1e4])
def test_packing_keeps_the_precision_of_fp32(saved_as, size, keep_original):
    torch.manual_seed(0)
    weight = (size * torch.randn(70, 600)).to(saved_as).float()
    bias = size * torch.randn(70)
    inputs = torch.randn(5, 600)
    gradients = torch.randn(5, 70)
    low = size * torch.randn(5, 4)
    up = torch.randn(4, 70)
    down = torch.randn(4, 600)
    weights = packed(weight.clone(), bias, keep_original=keep_original) or FrozenWeights(weight, bias)

    outputs = inputs.double() @ weight.double().T + bias
    input_gradients = gradients.double() @ weight.double()
    for found, expected in [
        (weights.forward(inputs), outputs),
        (weights.forward(inputs, plus=(low, up)), outputs + low @ up),
        (weights.backward(gradients), input_gradients),
        (weights.backward(gradients, plus=(low, down)), input_gradients + low @ down),
    ]:
        assert found.dtype == torch.float32
        assert (found - expected).norm() < 1e-6 * expected.norm()  # weights rounded to fp16 would give 2e-4
    assert torch.equal(weights.unpacked(), weight)


@pytest.mark.parametrize("value", [0.0, 1e-40, 1e38, torch.inf])
def test_weights_at_the_ends_of_the_range_are_kept(value):
    weight = torch.full((16, 16), value).bfloat16().float()
    weights = packed(weight.clone(), None) or FrozenWeights(weight, None)
    assert torch.equal(weights.unpacked(), weight)
