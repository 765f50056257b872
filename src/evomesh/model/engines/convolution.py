"""Short causal convolutions over a prefix tree, in which a node reads its nearest ancestors.

A tensor's name ends in its axes: N nodes, R rows, W the kernel's width, D channels.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from evomesh.model.engines.attention import TreePass
from evomesh.model.engines.trie import ROOT


def short_conv_forward(layer: Any, hidden_1RD: Tensor, tree_pass: TreePass) -> Tensor:
    """LFM2's convolution between two gates. The sampler caches its inputs as it does keys and values."""
    input_gate_RD, output_gate_RD, signal_RD = layer.in_proj(hidden_1RD)[0].chunk(3, dim=-1)
    inputs_ND = tree_pass.with_earlier_nodes(layer, "inputs", (input_gate_RD * signal_RD)[None, None])[0, 0]
    taps = [
        inputs_ND.index_select(0, nodes_R.clamp(min=0)).masked_fill(nodes_R[:, None] == ROOT, 0)
        for nodes_R in tree_pass.nearest_ancestors(layer.conv.kernel_size[0])
    ]
    outputs_1RD: Tensor = layer.out_proj((output_gate_RD * convolve(layer.conv, taps))[None])
    return outputs_1RD


def convolve(conv: nn.Conv1d, taps: Sequence[Tensor]) -> Tensor:
    """A depthwise convolution, given the input for each place of its kernel, oldest first. It sums in fp32."""
    weights_WD = conv.weight[:, 0].T.float().contiguous()
    outputs = taps[0] * weights_WD[0]
    for tap, weight_D in zip(taps[1:], weights_WD[1:], strict=True):
        outputs = torch.addcmul(outputs, tap, weight_D)
    if conv.bias is not None:
        outputs = outputs + conv.bias
    return outputs.to(taps[0].dtype)
