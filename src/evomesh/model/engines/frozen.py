"""Matrix products by the fastest routine that the device has, and frozen weights in the layout which it reads.

A tensor's name ends in its axes: R rows, I inputs, O outputs.
"""

import math

import torch
from torch import Tensor

from evomesh.model.kernels import product as product_kernel
from evomesh.model.kernels.product import LowRank

_PACKED_FOR_ROWS = 32  # a decoder's batch, where packing gains most
_HALF_EXPONENT = 15  # fp16 holds all numbers below 2**15


class FrozenWeights:
    """The weights of a linear layer that is not trained, in the usual layout."""

    is_for_kernels = False

    def __init__(self, weight_OI: Tensor, bias_O: Tensor | None) -> None:
        self.dtype = weight_OI.dtype
        self._bias_O = bias_O
        self._weight_OI = weight_OI

    def unpacked(self) -> Tensor:
        """The weights in the usual layout."""
        return self._weight_OI.to_dense()

    def forward(self, inputs_RI: Tensor, plus: LowRank | None = None) -> Tensor:
        if suits_onednn(self._weight_OI):
            outputs_RO = _onednn_linear(inputs_RI, self._weight_OI, self._bias_O)
        else:
            outputs_RO = torch.nn.functional.linear(inputs_RI, self._weight_OI, self._bias_O)
        return outputs_RO.addmm_(*plus) if plus else outputs_RO

    def forward_in_fp32(self, inputs_RI: Tensor) -> Tensor:
        return self.forward(inputs_RI).float()

    def backward(self, grad_outputs_RO: Tensor, plus: LowRank | None = None) -> Tensor:
        grad_inputs_RI = product(grad_outputs_RO, self.unpacked())
        return grad_inputs_RI.addmm_(*plus) if plus else grad_inputs_RI


class _KernelWeights(FrozenWeights):
    """In the usual layout, which our kernel packs as it reads. It adds an adapter's part in the same pass."""

    is_for_kernels = True

    def __init__(self, weight_OI: Tensor, bias_O: Tensor | None) -> None:
        super().__init__(weight_OI, bias_O)
        self._weight_IO = weight_OI.T

    def forward(self, inputs_RI: Tensor, plus: LowRank | None = None) -> Tensor:
        return product_kernel.multiply(inputs_RI, self._weight_IO, self._bias_O, plus)

    def forward_in_fp32(self, inputs_RI: Tensor) -> Tensor:
        return product_kernel.multiply(inputs_RI, self._weight_IO, self._bias_O, in_fp32=True)

    def backward(self, grad_outputs_RO: Tensor, plus: LowRank | None = None) -> Tensor:
        return product_kernel.multiply(grad_outputs_RO, self._weight_OI, None, plus)


class _OneDnnWeights(FrozenWeights):
    """In oneDNN's layout, into which it would otherwise copy them in each product.

    A second copy, packed for the backward pass, would save a fifth of its time and double the weights' memory.
    """

    def __init__(self, weight_OI: Tensor, bias_O: Tensor | None, *, keep_original: bool) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight_OI, _PACKED_FOR_ROWS), bias_O)
        self._original_OI = weight_OI if keep_original else None

    def unpacked(self) -> Tensor:
        return super().unpacked() if self._original_OI is None else self._original_OI


class _HalfWeights(FrozenWeights):
    """Stored in fp16 and widened by FBGEMM as it reads them, so inputs, sums and results are all in fp32.

    Decoding then reads half as many bytes. The backward pass has many rows, and widens a plain copy first.
    """

    def __init__(self, weight_OI: Tensor, bias_O: Tensor | None, scale: float, *, keep_original: bool) -> None:
        scaled_OI = weight_OI * scale
        super().__init__(weight_OI, bias_O)
        self._scale = scale
        self._packed = torch.ops.quantized.linear_prepack_fp16(scaled_OI, None if bias_O is None else bias_O * scale)
        if not keep_original:
            self._weight_OI = scaled_OI.half()

    def unpacked(self) -> Tensor:
        return self._weight_OI if self._is_original else self._weight_OI.float().div_(self._scale)

    def forward(self, inputs_RI: Tensor, plus: LowRank | None = None) -> Tensor:
        return self._unscaled(torch.ops.quantized.linear_dynamic_fp16.default(inputs_RI, self._packed), plus)

    def backward(self, grad_outputs_RO: Tensor, plus: LowRank | None = None) -> Tensor:
        if self._is_original:
            return super().backward(grad_outputs_RO, plus)
        return self._unscaled(product(grad_outputs_RO, self._weight_OI.float()), plus)

    @property
    def _is_original(self) -> bool:
        return self._weight_OI.dtype == self.dtype

    def _unscaled(self, results: Tensor, plus: LowRank | None) -> Tensor:
        return results.addmm_(*plus, beta=1 / self._scale) if plus else results.div_(self._scale)


def packed(weight_OI: Tensor, bias_O: Tensor | None, *, keep_original: bool = False) -> FrozenWeights | None:
    """The weights in a form that is faster to multiply by, or None. `keep_original` says that they stay in memory."""
    if product_kernel.suits(weight_OI):
        return _KernelWeights(weight_OI, bias_O)
    if not suits_onednn(weight_OI):
        return None
    if weight_OI.dtype == torch.float32:
        scale = _scale_for_half(weight_OI)
        if scale and torch.backends.quantized.engine in ("x86", "fbgemm"):
            return _HalfWeights(weight_OI, bias_O, scale, keep_original=keep_original)
        if keep_original:  # a second copy in fp32 is too large
            return None
    return _OneDnnWeights(weight_OI, bias_O, keep_original=keep_original)


def _scale_for_half(weight_OI: Tensor) -> float | None:
    """A power of two that brings the weights into fp16's range, or None if fp16 would round them.

    Checkpoints in bf16 or fp16 pass. Only a weight below 2**-31 of the largest can lose bits, far beyond fp32's own.
    """
    largest = torch.linalg.vector_norm(weight_OI, math.inf).item()
    if not 0 < largest < math.inf:
        return None
    scale = 2.0 ** (_HALF_EXPONENT - math.frexp(largest)[1])
    scaled_OI = weight_OI * scale
    error = torch.linalg.vector_norm(scaled_OI.sub_(scaled_OI.half()), math.inf).item()
    return scale if error <= 2.0**-25 else None  # half of fp16's smallest step


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight`, outside autograd. With AVX-512, oneDNN is up to three times as fast as the BLAS in fp32."""
    if product_kernel.suits(weight):
        return product_kernel.multiply(inputs, weight)
    return _onednn_linear(inputs, weight.T, None) if _HAS_AVX512 and suits_onednn(weight) else inputs @ weight


def suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype in _ONEDNN_TYPES and not weight.requires_grad


def _onednn_types() -> set[torch.dtype]:
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return set()
    return {torch.float32, torch.bfloat16} if torch.ops.mkldnn._is_mkldnn_bf16_supported() else {torch.float32}


_ONEDNN_TYPES = _onednn_types()
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return outputs
