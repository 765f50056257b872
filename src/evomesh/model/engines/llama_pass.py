"""The sampler's pass through a model of Llama's design, in three calls to the kernels for each block.

It computes exactly what the model's own forward pass would, in which Python takes a third of a small model's time.
A tensor's name ends in its axes: N nodes, R rows, H heads, K key heads, D a head's width, W the model's width.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from transformers import LlamaModel, MistralModel, Qwen2Model, Qwen3Model

from evomesh.model.engines.attention import TreePass
from evomesh.model.engines.kv_cache import KeyValueCache
from evomesh.model.engines.linear import Adapter, FastLinears
from evomesh.model.engines.trie import PrefixTree
from evomesh.model.kernels import attention
from evomesh.model.kernels.library import Kernels, describe, kernels_for

_MODELS = (LlamaModel, MistralModel, Qwen2Model, Qwen3Model)
_LINEARS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


class LlamaPass:
    def __init__(self, body: Any, kernels: Kernels, weights: list[list[Tensor | None]]) -> None:
        self._body = body
        self._kernels = kernels
        self._weights = weights  # they must outlive their descriptions
        descriptions = [b"".join(map(describe, block_weights)) for block_weights in weights]
        self._blocks = list(zip((block.self_attn for block in body.layers), descriptions, strict=True))

    @classmethod
    def of(cls, model: Any, linears: FastLinears, adapters: Sequence[Adapter]) -> Self | None:
        """None unless the kernels can compute all of this model, with these adapters of its layers."""
        body = model.base_model
        config = model.config
        if type(body) not in _MODELS or config.hidden_act != "silu" or getattr(config, "sliding_window", None):
            return None
        by_modules = {layer.modules: (layer, adapter) for layer, adapter in zip(linears.layers, adapters, strict=True)}
        weights = []
        for block in body.layers:
            head_norms = [getattr(block.self_attn, name, None) for name in ("q_norm", "k_norm")]
            norms = (block.input_layernorm, *head_norms, block.post_attention_layernorm)
            block_weights = [norm.weight.data if norm else None for norm in norms]
            for names in _LINEARS:
                found = by_modules.get(tuple(map(block.get_submodule, names)))
                if found is None or not found[0].frozen.is_for_kernels:
                    return None
                layer, (down_KI, up_KO) = found
                block_weights += [layer.frozen.unpacked().T, layer.bias_O, down_KI.T, up_KO]
            weights.append(block_weights)
        tensors = [weight for block_weights in weights for weight in block_weights if weight is not None]
        kernels = kernels_for(body.norm.weight, *tensors)
        return cls(body, kernels, weights) if kernels else None

    def states(self, tree: PrefixTree, wanted: Sequence[int], cache: KeyValueCache) -> Tensor:
        """As `tree_states` does."""
        body = self._body
        config = body.config
        start = cache.nodes
        tree_pass = TreePass(tree, range(start, len(tree)), body.device)
        visibility = tree_pass.visibility(None)
        states_RW = body.embed_tokens(torch.tensor(tree.tokens[start:])).to(torch.bfloat16)
        cos_1RD, sin_1RD = body.rotary_emb(states_RW, torch.tensor([tree_pass.positions]))
        angles = (cos_1RD[0].contiguous(), sin_1RD[0].contiguous())

        query_RHD = states_RW.new_empty(len(states_RW), config.num_attention_heads, cos_1RD.shape[-1])
        query_HRD = query_RHD.transpose(0, 1)
        like_keys_1KRD = query_HRD[None, : config.num_key_value_heads]
        epsilon = float(config.rms_norm_eps)
        for layer, weights in self._blocks:
            key_KND = cache.with_room_for(layer, "keys", like_keys_1KRD)[0]
            value_KND = cache.with_room_for(layer, "values", like_keys_1KRD)[0]
            outputs = (query_RHD, key_KND, value_KND, start)
            self._kernels.call_allocating("before_attention", *outputs, states_RW, *angles, weights, epsilon)
            attended_RHD = attention.forward(self._kernels, visibility, layer.scaling, query_HRD, key_KND, value_KND)
            self._kernels.call_allocating("after_attention", states_RW, attended_RHD, weights, epsilon)
        cache.nodes = len(tree)
        wanted_RW: Tensor = body.norm(states_RW.index_select(0, torch.tensor(wanted) - start))
        return wanted_RW
