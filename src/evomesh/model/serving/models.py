"""A served model: an adapter with its own cache and chat renderer, over a base that others may share."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from peft.utils.constants import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file
from torch import Tensor

from evomesh.contracts.serving import ServedModel
from evomesh.core.completions import ChatRequest, ChatRequestError, Completion, SamplingOptions
from evomesh.core.settings import Settings
from evomesh.model import hardware
from evomesh.model.loading import load_base
from evomesh.model.policy import BEST_WEIGHTS, Policy
from evomesh.model.renderer import ChatRenderer
from evomesh.model.sampler import decode_completion, encode_request
from evomesh.model.sampling import SamplingParams, Turn

_DEFAULT_MAX_TOKENS = 512

_Weights = dict[str, Tensor]  # by the name of the policy's parameter


class _Base:
    """A loaded model. Its adapters take turns in its trained parameters."""

    def __init__(self, policy: Policy, served: ServedModel) -> None:
        self.policy = policy
        self.first_weights: _Weights = {name: parameter.data for name, parameter in policy.parameters.items()}
        self._served = served
        self._active = self.first_weights
        self._renderers = {policy.chat.thinking: policy.chat}

    def activate(self, weights: _Weights) -> None:
        if weights is not self._active:
            for name, parameter in self.policy.parameters.items():
                parameter.data = weights[name]
            self._active = weights

    def renderer(self, thinking: bool) -> ChatRenderer:
        if thinking not in self._renderers:
            chat = self.policy.chat
            self._renderers[thinking] = ChatRenderer(copy(chat.tokenizer), chat.stop_ids, thinking)
        return self._renderers[thinking]

    def adapter_for(self, served: ServedModel, folder: Path | None) -> _Weights | None:
        """The model's weights as an adapter of this base, or None if they are not one."""
        if _base_key(served) != _base_key(self._served) or served.config.tune != "lora":
            return None
        if folder is None:
            return {name: torch.zeros_like(weight) for name, weight in self.first_weights.items()}
        if (folder / BEST_WEIGHTS).exists():
            stored = load_file(folder / BEST_WEIGHTS)
        else:
            stored = {
                _parameter_name(key): weight for key, weight in load_file(folder / SAFETENSORS_WEIGHTS_NAME).items()
            }
        if stored.keys() != self.first_weights.keys():
            return None
        return {name: stored[name].to(weight, copy=True) for name, weight in self.first_weights.items()}


def _base_key(served: ServedModel) -> tuple[object, ...]:
    """Any rank fits the same layers, since alpha is always twice the rank. Only adapted experts depend on it."""
    config = served.config
    rank = config.lora_rank if config.lora_experts else None
    return served.base_model, served.revision, config.tune, config.load_in_4bit, config.memory_budget_gb, rank


def _parameter_name(stored_key: str) -> str:
    return stored_key.removeprefix("base_model.model.").removesuffix(".weight") + ".default.weight"


class LoadedModel:
    """Only the scheduler's thread may use `engine` and `activate`."""

    def __init__(self, served: ServedModel, base: _Base, weights: _Weights) -> None:
        self.name = served.run_id
        self.base = base
        self.chat = base.renderer(served.config.thinking)
        self.context_limit = base.policy.context_limit
        self.engine = base.policy.engine.fork()
        self._weights = weights

        default_tokens = (
            min(_DEFAULT_MAX_TOKENS, self.context_limit // 4) if self.context_limit else _DEFAULT_MAX_TOKENS
        )
        # A model that reasons needs as many as in its run.
        self._default_max_tokens = max(default_tokens, served.config.max_new_tokens or 0)

    @classmethod
    def load(cls, settings: Settings, served: ServedModel, folder: Path | None, others: Iterable[Self]) -> Self:
        """`folder` has the run's checkpoint. The base of one of the others is shared if it can be."""
        for base in {other.base for other in others}:
            weights = base.adapter_for(served, folder)
            if weights is not None:
                return cls(served, base, weights)
        hardware.tune_process()
        files = load_base(settings, served.base_model, served.revision, served.config, lambda: None)
        base = _Base(Policy(files, served.config, folder, trains=False), served)
        return cls(served, base, base.first_weights)

    def activate(self) -> None:
        self.base.activate(self._weights)

    def sampling(self, max_new_tokens: int) -> SamplingParams:
        """Each turn has its own temperature, in its options."""
        return SamplingParams(1.0, max_new_tokens, self.chat.stop_ids)

    def encode(self, request: ChatRequest, options: SamplingOptions, seed: str) -> Turn:
        vocabulary = self.base.policy.model.get_output_embeddings().weight.shape[0]
        if max(options.logit_bias, default=0) >= vocabulary:
            raise ChatRequestError(f"logit_bias: this model's token ids are below {vocabulary}.", param="logit_bias")
        turn = encode_request(self, request, seed, self.sampling(request.max_tokens or self._default_max_tokens))
        turn.options = options
        return turn

    def decode(self, request: ChatRequest, turn: Turn) -> Completion:
        # A copy, because decoding drops the stop strings, by which a batch still under way knows that the turn is over.
        return decode_completion(self, request, replace(turn), self.sampling(len(turn.sampled)))
