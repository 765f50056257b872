"""Qwen3.5's gated delta net over a prefix tree: each branch goes on from the state at its branch point.

A layer's state is a matrix for each head, and the last inputs of its convolution.
A tensor's name ends in its axes: R rows, P pieces, L the longest piece, W earlier inputs of the convolution,
C its channels, D the model's width, H heads, K their keys' width, V their values' width.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from evomesh.model.engines.attention import TreePass
from evomesh.model.engines.convolution import convolve
from evomesh.model.engines.state_cache import State
from evomesh.model.engines.waves import Wave

_CHUNK_TOKENS = 64  # that the chunked delta rule solves at once
_NORM_EPSILON = 1e-6


def delta_net_forward(layer: Any, hidden_1RD: Tensor, tree_pass: TreePass) -> Tensor:
    if tree_pass.kv_cache:  # what a state that was not kept is computed from again
        tree_pass.with_earlier_nodes(layer, "inputs", hidden_1RD[None])
    outputs_RHV = recur(layer, hidden_1RD, tree_pass)
    gates_RHV = layer.in_proj_z(hidden_1RD).reshape(outputs_RHV.shape)
    gated = layer.norm(outputs_RHV.flatten(0, 1), gates_RHV.flatten(0, 1))
    outputs_1RD: Tensor = layer.out_proj(gated.reshape(1, len(outputs_RHV), -1))
    return outputs_1RD


def recur(layer: Any, hidden_1RD: Tensor, tree_pass: TreePass) -> Tensor:
    """The heads' outputs. In sampling, this also writes the states at tips and branch points."""
    inputs_RC = layer.in_proj_qkv(hidden_1RD)[0]
    rates_RH = layer.in_proj_b(hidden_1RD)[0].sigmoid()
    log_decays_RH = -layer.A_log.float().exp() * softplus(layer.in_proj_a(hidden_1RD)[0].float() + layer.dt_bias)
    arguments = (layer, tree_pass, inputs_RC, rates_RH, log_decays_RH)
    if not torch.is_grad_enabled():
        return _walk(*arguments)
    # Or the states of all pieces, in all layers at once, would be kept for the backward pass.
    outputs_RHV: Tensor = checkpoint(_walk, *arguments, use_reentrant=False)
    return outputs_RHV


def state_bytes(layer: Any, dtype: torch.dtype) -> int:
    return sum(part.nbytes for part in _zero_state(layer, dtype, torch.device("meta")))


def _zero_state(layer: Any, dtype: torch.dtype, device: torch.device) -> State:
    window_1WC = torch.zeros(1, layer.conv_kernel_size - 1, layer.conv_dim, dtype=dtype, device=device)
    shape = (1, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
    matrix_1HKV = torch.zeros(shape, dtype=torch.float32, device=device)
    return window_1WC, matrix_1HKV


def _walk(layer: Any, tree_pass: TreePass, inputs_RC: Tensor, rates_RH: Tensor, log_decays_RH: Tensor) -> Tensor:
    walk = tree_pass.walk
    cache = tree_pass.state_cache
    state = _zero_state(layer, inputs_RC.dtype, inputs_RC.device)
    outputs = []
    for number, wave in enumerate(walk.waves):
        if number == 0 and cache:
            state = cache.read(layer, tree_pass.slots.origins_O[wave.sources_P], state)
        else:
            state = tuple(part.index_select(0, wave.sources_P) for part in state)
        with torch.autocast(inputs_RC.device.type, enabled=False):  # in bf16, a state would lose small updates
            outputs_PLHV, state = _advance(layer, wave, state, inputs_RC, rates_RH, log_decays_RH)
        outputs.append(outputs_PLHV.flatten(0, 1))
        writes = tree_pass.slots.writes[number] if cache else None
        if cache and writes:
            cache.write(layer, *writes, state)
    return torch.cat(outputs).index_select(0, walk.places_R)


def _advance(
    layer: Any, wave: Wave, state: State, inputs_RC: Tensor, rates_RH: Tensor, log_decays_RH: Tensor
) -> tuple[Tensor, State]:
    """The outputs of a wave's pieces, and the state after each."""
    window_PWC, matrix_PHKV = state
    length = wave.rows_PL.shape[1]
    convolved_PLC, window_PWC = _convolve_pieces(layer, window_PWC, _pieces(inputs_RC, wave), wave.lengths_P)
    query_PLHK, key_PLHK, value_PLHV = _split_heads(layer, convolved_PLC)

    # Padding neither writes to the state nor lets it decay.
    is_padding_PL1 = (torch.arange(length, device=inputs_RC.device) >= wave.lengths_P[:, None])[..., None]
    rates_PLH = _pieces(rates_RH, wave).masked_fill(is_padding_PL1, 0)
    log_decays_PLH = _pieces(log_decays_RH, wave).masked_fill(is_padding_PL1, 0)

    if length == 1:
        tokens = [each[:, 0].float() for each in (query_PLHK, key_PLHK, value_PLHV, log_decays_PLH, rates_PLH)]
        outputs_PHV, matrix_PHKV = _step(matrix_PHKV, *tokens)
        return outputs_PHV[:, None].to(inputs_RC.dtype), (window_PWC, matrix_PHKV)
    # The model's own function, which takes the kernel of flash-linear-attention if that is installed.
    outputs_PLHV, matrix_PHKV = import_module(type(layer).__module__).torch_chunk_gated_delta_rule(
        query_PLHK,
        key_PLHK,
        value_PLHV,
        g=log_decays_PLH,
        beta=rates_PLH,
        chunk_size=min(length, _CHUNK_TOKENS),
        initial_state=matrix_PHKV,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return outputs_PLHV, (window_PWC, matrix_PHKV)


def _pieces(values_R: Tensor, wave: Wave) -> Tensor:
    return values_R.index_select(0, wave.rows_PL.flatten()).view(*wave.rows_PL.shape, -1)


def _convolve_pieces(layer: Any, window_PWC: Tensor, inputs_PLC: Tensor, lengths_P: Tensor) -> tuple[Tensor, Tensor]:
    """The activated outputs, and each piece's last inputs before its padding."""
    _, width, channels = window_PWC.shape
    length = inputs_PLC.shape[1]
    joined = torch.cat([window_PWC, inputs_PLC], dim=1)
    outputs_PLC = convolve(layer.conv1d, [joined[:, start : start + length] for start in range(width + 1)])
    last_PW = lengths_P[:, None] + torch.arange(width, device=lengths_P.device)
    return ACT2FN[layer.activation](outputs_PLC), joined.gather(1, last_PW[..., None].expand(-1, -1, channels))


def _split_heads(layer: Any, convolved_PLC: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values. Several value heads may share a key head."""
    queries, keys, values = convolved_PLC.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    repeats = layer.num_v_heads // layer.num_k_heads
    query_PLHK = queries.unflatten(-1, (-1, layer.head_k_dim)).repeat_interleave(repeats, dim=2)
    key_PLHK = keys.unflatten(-1, (-1, layer.head_k_dim)).repeat_interleave(repeats, dim=2)
    return query_PLHK, key_PLHK, values.unflatten(-1, (-1, layer.head_v_dim))


def _step(
    matrix_PHKV: Tensor, query_PHK: Tensor, key_PHK: Tensor, value_PHV: Tensor, log_decay_PH: Tensor, rate_PH: Tensor
) -> tuple[Tensor, Tensor]:
    """The delta rule for one token of each piece. Decoding is bound by memory, so one product does both reads."""
    query_PHK = _normalize(query_PHK) * query_PHK.shape[-1] ** -0.5
    key_PHK = _normalize(key_PHK)
    decay_PH11 = log_decay_PH.exp()[..., None, None]
    reads_PH2V = (torch.stack([query_PHK, key_PHK], dim=2) @ matrix_PHKV) * decay_PH11
    recalled_PHV, predicted_PHV = reads_PH2V.unbind(2)
    update_PHV = rate_PH[..., None] * (value_PHV - predicted_PHV)
    outputs_PHV = recalled_PHV + (query_PHK * key_PHK).sum(-1, keepdim=True) * update_PHV
    return outputs_PHV, (matrix_PHKV * decay_PH11).addcmul_(key_PHK[..., None], update_PHV[:, :, None])


def _normalize(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
