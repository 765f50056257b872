"""Matrix products by the fastest routine that the device has, and frozen weights in the layout which it reads."""

import torch
from torch import Tensor

_PACKED_FOR_ROWS = 32  # a decoder's batch, where packing gains most


class FrozenWeights:
    """The weights of a linear layer that is not trained. O is its outputs, and I its inputs."""

    def __init__(self, weight_OI: Tensor, bias_O: Tensor | None) -> None:
        self.dtype = weight_OI.dtype
        self._bias_O = bias_O
        self._weight_OI = weight_OI
        self._packed_OI: Tensor | None = None

    def pack(self, *, keep_original: bool) -> bool:
        """Copy the weights into oneDNN's layout, which it would otherwise do in each product. Returns if it could."""
        if not suits_onednn(self._weight_OI):
            return False
        self._packed_OI = torch.ops.mkldnn._reorder_linear_weight(self._weight_OI, _PACKED_FOR_ROWS)
        if not keep_original:
            self._weight_OI = self._packed_OI
        return True

    def unpack(self) -> Tensor:
        """Go back to the usual layout, and return the weights."""
        self._weight_OI = self._weight_OI.to_dense()
        self._packed_OI = None
        return self._weight_OI

    def forward(self, inputs_RI: Tensor) -> Tensor:
        if self._packed_OI is not None:
            return _onednn_linear(inputs_RI, self._packed_OI, self._bias_O)
        if suits_onednn(self._weight_OI):
            return _onednn_linear(inputs_RI, self._weight_OI, self._bias_O)
        return torch.nn.functional.linear(inputs_RI, self._weight_OI, self._bias_O)

    def backward(self, grad_outputs_RO: Tensor) -> Tensor:
        """A second copy, packed for this pass, would save a fifth of its time and double the weights' memory."""
        return product(grad_outputs_RO, self._weight_OI.to_dense())


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight`, outside autograd. In fp32 oneDNN is up to three times as fast as the BLAS."""
    return _onednn_linear(inputs, weight.T, None) if suits_onednn(weight) else inputs @ weight


def suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype in _ONEDNN_TYPES and not weight.requires_grad


def _onednn_types() -> set[torch.dtype]:
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return set()
    return {torch.float32, torch.bfloat16} if torch.ops.mkldnn._is_mkldnn_bf16_supported() else {torch.float32}


_ONEDNN_TYPES = _onednn_types()


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return outputs
