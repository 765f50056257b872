"""The engine for any model: its own `generate` and forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from evomesh.model import hardware
from evomesh.model.engines.base import Engine, Scores, entropies, recomputing
from evomesh.model.logits import masked
from evomesh.model.memory import Limits
from evomesh.model.sampler import draw_tokens
from evomesh.model.sampling import SamplingParams, Turn

_PADDING = -1
_TOKENS_PER_ROUND = 512  # the cache has room for these. A longer reply goes on in another batch.


class PlainEngine(Engine):
    name = "plain"
    resumes_from_cache = False

    def __init__(self, model: Any, limits: Limits, *, max_padded_length: float = 0) -> None:
        """Contexts of different lengths are sampled together if they stay within `max_padded_length` with a reply."""
        super().__init__(model, limits)
        self._max_padded_length = max_padded_length

    @torch.no_grad()
    def sample(
        self,
        turns: Sequence[Turn],
        sampling: SamplingParams,
        check_cancelled: Callable[[], None],
        *,
        keep: bool = False,
    ) -> None:
        for turn in turns:
            turn.weights_version = self.weights_version
        while unfinished := [turn for turn in turns if not sampling.finished(turn)]:
            for batch in self._batches(unfinished, min(sampling.max_new_tokens, _TOKENS_PER_ROUND)):
                self._generate(batch, sampling, check_cancelled)

    def batch_size(self, turns: Sequence[Turn]) -> int:
        longest = max(len(turn.tokens) + min(turn.max_new_tokens or 0, _TOKENS_PER_ROUND) for turn in turns)
        return max(1, min(len(turns), self.limits.cached_nodes // longest))

    def _batches(self, turns: Sequence[Turn], max_new_tokens: int) -> Iterator[list[Turn]]:
        """Turns of similar length, as many as fit in the cache."""
        batch: list[Turn] = []
        for turn in sorted(turns, key=lambda turn: len(turn.tokens)):
            length = len(turn.tokens) + max_new_tokens
            if batch:
                fits = (len(batch) + 1) * length <= self.limits.cached_nodes
                is_exact = length <= self._max_padded_length or len(turn.tokens) == len(batch[0].tokens)
                if not (fits and is_exact):
                    yield batch
                    batch = []
            batch.append(turn)
        if batch:
            yield batch

    def _generate(self, turns: list[Turn], sampling: SamplingParams, check_cancelled: Callable[[], None]) -> None:
        longest = max(len(turn.tokens) for turn in turns)
        padded = [[_PADDING] * (longest - len(turn.tokens)) + turn.tokens for turn in turns]
        padded_RN = torch.tensor(padded, device=self._model.device)
        mask_RN = padded_RN != _PADDING
        pad_id = min(sampling.stop_ids, default=0)
        remaining = max(sampling.limit(turn) - len(turn.sampled) for turn in turns)
        with hardware.mixed_precision():
            self._model.generate(
                input_ids=padded_RN.where(mask_RN, pad_id),
                attention_mask=mask_RN.long(),
                do_sample=False,
                max_new_tokens=min(remaining, _TOKENS_PER_ROUND),
                eos_token_id=sorted(sampling.stop_ids) or None,
                pad_token_id=pad_id,
                logits_processor=LogitsProcessorList([_DrawTokens(turns, sampling, check_cancelled)]),
            )

    def chunks(self, turns: Sequence[Turn]) -> Iterator[slice]:
        return (slice(index, index + 1) for index in range(len(turns)))

    def shrink(self) -> bool:
        if self.limits.recompute:
            return False
        self.limits = replace(self.limits, recompute=True)
        return True

    def score(self, turns: Sequence[Turn], temperature: float, *, entropy: bool = False) -> Scores:
        parts = [self._score_turn(turn, temperature, entropy) for turn in turns]
        return Scores(
            logprobs_T=torch.cat([part.logprobs_T for part in parts]),
            entropies_T=torch.cat([part.entropies_T for part in parts]),
            states_UD=torch.cat([part.states_UD for part in parts]),
        )

    def _score_turn(self, turn: Turn, temperature: float, entropy: bool) -> Scores:
        ids_1N = torch.tensor([turn.inputs], device=self._model.device)
        states: list[Tensor] = []

        def keep_only_the_reply(_: object, inputs: tuple[Tensor]) -> Tensor:
            states.append(inputs[0][:, -len(turn.sampled) :])
            return states[0]

        is_large = self.limits.recompute or len(turn.inputs) > self.limits.chunk_nodes
        with (
            self._model.get_output_embeddings().register_forward_pre_hook(keep_only_the_reply),
            recomputing(self._model) if is_large and torch.is_grad_enabled() else nullcontext(),
            hardware.mixed_precision(),
        ):
            logits_TV = self._model(input_ids=ids_1N, attention_mask=torch.ones_like(ids_1N), use_cache=False).logits[0]
        logprobs_TV = (masked(logits_TV.float(), turn.mask_of_each_token) / temperature).log_softmax(-1)
        logprobs_T = logprobs_TV.gather(1, ids_1N.new_tensor(turn.sampled)[:, None]).flatten()
        entropies_T = entropies(logprobs_TV) if entropy else torch.zeros_like(logprobs_T)
        return Scores(logprobs_T, entropies_T, states_UD=states[0][0, :1])


@dataclass
class _DrawTokens(LogitsProcessor):
    """Draws each token with the turn's own generator, and leaves greedy `generate` no other choice."""

    turns: list[Turn]
    sampling: SamplingParams
    check_cancelled: Callable[[], None]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self.check_cancelled()
        rows = [row for row, turn in enumerate(self.turns) if not self.sampling.finished(turn)]
        if rows:
            draw_tokens([self.turns[row] for row in rows], scores.float(), rows, self.sampling.temperature)
        forced_RV = torch.full_like(scores, -torch.inf)
        forced_RV[range(len(self.turns)), [turn.sampled[-1] for turn in self.turns]] = 0
        return forced_RV
