"""The `Sampler` protocol, and the way of a chat request through it: messages to tokens, and tokens to a completion."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from random import Random
from typing import Protocol

import torch
from jinja2 import TemplateError
from torch import Tensor

from evomesh.chat.messages import for_template
from evomesh.core.completions import CONTEXT_FULL, ChatRequest, ChatRequestError, Completion
from evomesh.core.messages import Message
from evomesh.model.constraints import GrammarConstraint
from evomesh.model.logits import Softmax, apply_options, masked
from evomesh.model.renderer import ChatRenderer, Reply
from evomesh.model.sampling import TEMPLATE_REFUSES, Diverged, SamplingParams, Turn
from evomesh.model.streaming import TextStream

_SEGMENT = 64  # tokens. Most vocabularies are a multiple of it.


class TokenSampler(Protocol):
    """Token ids in; token ids, their log-probabilities and the version of the weights out.

    `check_cancelled` is called between forward passes, and raises to stop the work.
    """

    @abstractmethod
    def sample(
        self,
        turns: Sequence[Turn],
        sampling: SamplingParams,
        check_cancelled: Callable[[], None],
        *,
        keep: bool = False,
    ) -> None:
        """Fill in each turn's `sampled`, `logprobs` and `weights_version`.

        With `keep`, the update on these turns may reuse what is computed here.
        """


class Sampler(TokenSampler, Protocol):
    """A sampler that follows the policy's weights."""

    def logprobs(self, turns: Sequence[Turn], check_cancelled: Callable[[], None]) -> list[Tensor]:
        """Score given tokens: for each turn, the log-probabilities of `sampled` in its context, at temperature 1."""

    def load_weights(self, version: int) -> None:
        """Sample with the policy's current weights from now on. `version` is the step that made them."""

    def release_memory(self) -> None:
        """Free what only further sampling would need."""


class ChatCodec(Protocol):
    """What it takes to translate between a model's messages and its tokens."""

    name: str
    chat: ChatRenderer
    context_limit: int | None


def encode_request(model: ChatCodec, request: ChatRequest, seed: str, sampling: SamplingParams) -> Turn:
    """The turn that a sampler has to fill in to answer the request."""
    max_new_tokens = min(sampling.max_new_tokens, request.max_tokens or sampling.max_new_tokens)
    try:
        messages = [as_text(message) for message in request.messages]
        context = model.chat.encode(messages, request.tools, thinking=request.thinking)
        constraint = GrammarConstraint(model.chat, request) if request.is_constrained else None
    except (TemplateError, TypeError, ValueError) as error:
        reason = f"The model's chat template refuses these messages: {error}"
        raise ChatRequestError(reason, code=TEMPLATE_REFUSES, param="messages") from error
    if len(context) + max_new_tokens > (model.context_limit or math.inf):
        raise ChatRequestError(
            f"This model's maximum context length is {model.context_limit} tokens. The messages take {len(context)}, "
            f"and the reply may take {max_new_tokens}.",
            code=CONTEXT_FULL,
            param="messages",
        )
    turn = Turn(context, Random(seed), max_new_tokens=max_new_tokens, constraint=constraint)
    if request.stop:
        turn.ends_in_stop_string = model.chat.stop_string_check(request.stop, context)
    if request.on_delta:
        turn.on_token = TextStream(model.name, model.chat, request, context)
    return turn


def draw_tokens(turns: Sequence[Turn], logits_RV: Tensor, rows: list[int], temperature: float) -> None:
    """Give each turn its next token, from its row of logits. There is no default top-k: it would bias gradients."""
    if any(turn.constraint or turn.options for turn in turns):
        logits_RV = _own_logits(turns, logits_RV[rows])
        rows = list(range(len(turns)))
    if temperature not in (0, 1):
        logits_RV = logits_RV / temperature
    softmax = Softmax.of(logits_RV)
    if temperature == 0:
        tokens = logits_RV.argmax(-1)[rows].tolist()
    else:
        tokens = _inverse_cdf(softmax.weights_RV, rows, [turn.rng.random() for turn in turns])
    logprobs_T = softmax.logprobs(*torch.tensor([rows, tokens], device=logits_RV.device))
    for turn, token, logprob in zip(turns, tokens, logprobs_T.tolist(), strict=True):
        if math.isnan(logprob):
            raise Diverged("The model's output is not finite.")
        turn.sampled.append(token)
        turn.logprobs.append(logprob)
        if turn.on_token:
            turn.on_token(turn.sampled)


def _own_logits(turns: Sequence[Turn], logits_UV: Tensor) -> Tensor:
    """Under each turn's constraint and options."""
    for turn in turns:
        if turn.constraint:
            turn.masks[len(turn.sampled) :] = [turn.constraint.mask_after(turn.sampled)]
    logits_UV = masked(logits_UV, [turn.masks[-1] if turn.constraint else None for turn in turns])
    for turn, logits_V in zip(turns, logits_UV, strict=True):
        if turn.options:
            apply_options(logits_V, turn.options, turn.sampled)
    return logits_UV


def _inverse_cdf(weights_RV: Tensor, rows: list[int], uniforms: list[float]) -> list[int]:
    """First the segment of the vocabulary, then the token in it: a running sum over all tokens is slow."""
    vocabulary = weights_RV.shape[1]
    if vocabulary % _SEGMENT:
        weights_RV = torch.nn.functional.pad(weights_RV, (0, -vocabulary % _SEGMENT))
    segments_RSW = weights_RV.unflatten(1, (-1, _SEGMENT))

    def search(weights_UN: Tensor, uniforms_U1: Tensor) -> tuple[Tensor, Tensor]:
        """Each number's place, and how far into that place it falls, which is uniform again."""
        bounds_UN = torch.nn.functional.pad(weights_UN.cumsum(-1, dtype=torch.float64), (1, 0))
        targets_U1 = uniforms_U1.clamp(max=1 - 1e-12) * bounds_UN[:, -1:]
        ends_U1 = torch.searchsorted(bounds_UN, targets_U1, right=True).clamp(1, weights_UN.shape[1])
        starts_U1 = bounds_UN.gather(1, ends_U1 - 1)
        return ends_U1[:, 0] - 1, (targets_U1 - starts_U1) / (bounds_UN.gather(1, ends_U1) - starts_U1)

    uniforms_U1 = torch.tensor(uniforms, dtype=torch.float64, device=weights_RV.device)[:, None]
    segments_U, uniforms_U1 = search(segments_RSW.sum(-1)[rows], uniforms_U1)
    places_U, _ = search(segments_RSW[rows, segments_U], uniforms_U1)
    return (segments_U * _SEGMENT + places_U).clamp(max=vocabulary - 1).tolist()


def decode_completion(model: ChatCodec, request: ChatRequest, turn: Turn, sampling: SamplingParams) -> Completion:
    """The answer to the request. It carries the turn, so that training gets the very tokens that were sampled."""
    reply = _parse(model.chat, request, turn)
    cut_off = not sampling.stopped(turn)
    # Ranks send each other their turns, and these can't be pickled.
    turn.ends_in_stop_string = None
    turn.constraint = None
    turn.on_token = None
    if cut_off:
        finish_reason = "length"
    elif reply.message.get("tool_calls"):
        finish_reason = "tool_calls"
    else:
        finish_reason = "stop"
    return Completion(
        message=reply.message,
        finish_reason=finish_reason,
        prompt_tokens=len(turn.context),
        completion_tokens=len(turn.sampled),
        model=model.name,
        tokens=turn,
        cut_off=cut_off,
        unclosed=reply.unclosed,
    )


def _parse(chat: ChatRenderer, request: ChatRequest, turn: Turn) -> Reply:
    if isinstance(turn.constraint, GrammarConstraint) and turn.sampled[-1] in chat.stop_ids:
        return Reply(turn.constraint.read(turn.sampled), unclosed=False)
    # A constrained reply that has not come to its end is no call, even if it looks like one.
    reply = chat.parse(turn.sampled, () if turn.constraint else request.callable_tools, request.stop, turn.context)
    if request.parameters.get("parallel_tool_calls") is False and reply.message.get("tool_calls"):
        del reply.message["tool_calls"][1:]
    return reply


def as_text(message: Message) -> Message:
    """A message as a text model's template takes it."""
    plain = for_template(message)
    if not isinstance(plain["content"], str):
        raise ChatRequestError("This model reads only text.", code="unsupported_content", param="messages")
    if plain["role"] == "developer":
        return plain | {"role": "system"}
    return plain
