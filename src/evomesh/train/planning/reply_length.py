"""How many tokens a reply may have. A reply that is cut off is no answer, so the limit must not decide a score."""

import math

from evomesh.model.profile import ModelProfile
from evomesh.train.planning.profiles import FileProfile, TaskProfile

_SPARE_TOKENS = 8
_SENTENCE_TOKENS = 64
_JSON_SPARE_TOKENS = 32
_FREE_REPLY_TOKENS = 256
_WORKED_REPLY_TOKENS = 512
_REASONING_TOKENS = 2048
_MAX_ANSWER_TOKENS = 4096
_TEMPLATE_TOKENS = 32  # that a chat template adds to a prompt


def reply_limit(tasks: TaskProfile, model: ModelProfile | None) -> tuple[int, str]:
    """The limit, and the reason for it. A mix takes the largest."""
    if tasks.file:
        return _limit_for_file(tasks.file, model)
    limits = [_limit_for_file(file, model) for file in tasks.mixed_files]
    limits.append(_limit_for_environment(tasks.max_new_tokens, model))
    return max(limits)


def _limit_for_file(file: FileProfile, model: ModelProfile | None) -> tuple[int, str]:
    limit, reason = _limit_for_kind_of_answer(file)
    for_longest_answer = min(math.ceil(1.25 * file.longest_answer) + _SPARE_TOKENS, _MAX_ANSWER_TOKENS)
    if for_longest_answer >= limit:
        limit = for_longest_answer
        unit = "tokens" if model else "bytes"
        reason = f"The longest answer has {file.longest_answer:,} {unit}."
    if model and model.reasons:
        limit += _REASONING_TOKENS
        reason += f" The model reasons first, which gets {_REASONING_TOKENS:,} more."
    if model and model.context_limit:
        left = _left_of_context(file, model.context_limit)
        if limit > left:
            return left, f"That is what the prompts leave of the model's context of {model.context_limit:,}."
    return limit, reason


def _limit_for_kind_of_answer(file: FileProfile) -> tuple[int, str]:
    if file.scorer == "exact" and not file.has_corpus:
        return 0, ""  # the reply is the answer itself, so the longest answer decides
    if file.scorer == "json":
        # A reply that is cut off loses the credit for all of its fields.
        limit = max(2 * file.longest_answer + _JSON_SPARE_TOKENS, _SENTENCE_TOKENS)
        return limit, "That fits JSON twice as long as the longest answer, since a reply may be indented or wordier."
    is_computed = file.scorer in ("number", "math") and not file.numbered_classes
    if is_computed or file.asks_for_work:
        return _WORKED_REPLY_TOKENS, "A model may work for a while before it gives its result."
    if file.scorer in ("exact", "choice", "contains", "number"):
        return _SENTENCE_TOKENS, "That is enough to answer in a sentence."
    return _FREE_REPLY_TOKENS, "The answers do not show how long a reply should be."


def _left_of_context(file: FileProfile, context_limit: int) -> int:
    after_longest_prompt = context_limit - file.longest_prompt - _TEMPLATE_TOKENS
    # One very long prompt must not cut the replies to all others short.
    after_mean_prompt = min(context_limit // 4, (context_limit - file.mean_prompt) // 2)
    return max(after_longest_prompt, after_mean_prompt, 1)


def _limit_for_environment(own_limit: int, model: ModelProfile | None) -> tuple[int, str]:
    if not (model and model.reasons):
        return own_limit, "The environment sets it."
    extra = _REASONING_TOKENS
    if model.context_limit:
        extra = min(extra, model.context_limit // 4)
    return own_limit + extra, f"The environment sets {own_limit:,}, and the model's reasoning gets {extra:,} more."
