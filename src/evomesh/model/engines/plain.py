"""The engine for any model: its own `generate` and forward pass. No padding, which recurrent layers would not skip."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from evomesh.model import hardware
from evomesh.model.engines.base import Scores, entropies, recomputing
from evomesh.model.memory import Limits
from evomesh.model.sampling import Sampling, Turn


class PlainEngine:
    def __init__(self, model: Any, limits: Limits) -> None:
        self._model, self.limits = model, limits

    def forget(self) -> None:
        """Nothing outlives a call."""

    rest = forget

    @torch.no_grad()
    def sample(
        self, turns: Sequence[Turn], sampling: Sampling, pulse: Callable[[], None], *, keep: bool = False
    ) -> None:
        for length, alike in groupby(sorted(turns, key=_length), key=_length):
            waiting, size = list(alike), max(1, self.limits.cached_nodes // (length + sampling.max_new_tokens))
            for start in range(0, len(waiting), size):
                batch = waiting[start : start + size]
                ids_RN = torch.tensor([turn.context for turn in batch], device=self._model.device)
                with hardware.mixed_precision():
                    self._model.generate(
                        input_ids=ids_RN,
                        attention_mask=torch.ones_like(ids_RN),
                        do_sample=False,
                        max_new_tokens=sampling.max_new_tokens,
                        eos_token_id=sorted(sampling.stop_ids),
                        pad_token_id=min(sampling.stop_ids),
                        logits_processor=LogitsProcessorList([_Draw(batch, sampling, pulse)]),
                    )

    def chunks(self, turns: Sequence[Turn]) -> Iterator[slice]:
        return (slice(index, index + 1) for index in range(len(turns)))

    def shrink(self) -> bool:
        before, self.limits = self.limits, replace(self.limits, recompute=True)
        return not before.recompute

    def score(self, turns: Sequence[Turn], temperature: float, *, entropy: bool = False) -> Scores:
        return Scores(*map(torch.cat, zip(*(self._score(turn, temperature, entropy) for turn in turns), strict=True)))

    def _score(self, turn: Turn, temperature: float, entropy: bool) -> tuple[Tensor, Tensor, Tensor]:
        ids_1N, count, states = torch.tensor([turn.inputs], device=self._model.device), len(turn.sampled), []

        def keep_acting(_: object, inputs: tuple[Tensor]) -> Tensor:
            states.append(inputs[0][:, -count:])
            return states[0]

        large = torch.is_grad_enabled() and (self.limits.recompute or len(turn.inputs) > self.limits.chunk_nodes)
        with (
            self._model.get_output_embeddings().register_forward_pre_hook(keep_acting),
            recomputing(self._model) if large else nullcontext(),
            hardware.mixed_precision(),
        ):
            logits_TV = self._model(input_ids=ids_1N, attention_mask=torch.ones_like(ids_1N), use_cache=False).logits[0]
        logprobs_TV = (logits_TV.float() / temperature).log_softmax(-1)
        logprobs_T = logprobs_TV.gather(1, ids_1N.new_tensor(turn.sampled)[:, None]).flatten()
        return logprobs_T, entropies(logprobs_TV) if entropy else torch.zeros_like(logprobs_T), states[0][0, :1]


class _Draw(LogitsProcessor):
    """Draws each token our way, and leaves greedy `generate` no other choice."""

    def __init__(self, turns: list[Turn], sampling: Sampling, pulse: Callable[[], None]) -> None:
        self._turns, self._sampling, self._pulse = turns, sampling, pulse

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self._pulse()
        live = [row for row, turn in enumerate(self._turns) if not self._sampling.finished(turn)]
        if live:
            self._sampling.draw([self._turns[row] for row in live], scores.float(), live)
        forced_RV = torch.full_like(scores, -torch.inf)
        forced_RV[range(len(self._turns)), [turn.sampled[-1] for turn in self._turns]] = 0
        return forced_RV


def _length(turn: Turn) -> int:
    return len(turn.context)
