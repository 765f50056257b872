"""How many tokens a reply may have. One that is cut off is no answer, so the limit must not be what decides a score."""

import math

from evomesh.model.profile import ModelProfile
from evomesh.train.planning.profiles import FileProfile, TaskProfile

_TO_SPARE = 8
_TO_ANSWER_IN_A_SENTENCE = 64
_TO_ANSWER_FREELY = 256
_TO_SHOW_WORK = 512
_TO_REASON = 2048
_LONGEST_ANSWER = 4096
_TEMPLATE_TOKENS = 32


def room_for_a_reply(tasks: TaskProfile, model: ModelProfile | None) -> tuple[int, str]:
    """The limit, and the reason for it. A mix takes the largest."""
    if tasks.file:
        return _room_in_file(tasks.file, model)
    of_files = [_room_in_file(file, model) for file in tasks.mixed_files]
    return max([_room_in_environment(tasks.max_new_tokens, model), *of_files])


def _room_in_file(file: FileProfile, model: ModelProfile | None) -> tuple[int, str]:
    for_answer = min(math.ceil(1.25 * file.longest_answer) + _TO_SPARE, _LONGEST_ANSWER)
    unit = "tokens" if model else "bytes"
    computed = file.scorer in ("number", "math") and not file.numbered_classes
    if file.scorer == "exact" and not file.searched:
        wanted, reason = 0, ""
    elif computed or file.asks_for_work:
        wanted, reason = _TO_SHOW_WORK, "A model may work for a while before it gives its result."
    elif file.scorer in ("exact", "choice", "contains", "number"):
        wanted, reason = _TO_ANSWER_IN_A_SENTENCE, "That is enough to answer in a sentence."
    else:
        wanted, reason = _TO_ANSWER_FREELY, "The answers do not show how long a reply should be."
    if for_answer >= wanted:
        wanted, reason = for_answer, f"The longest answer has {file.longest_answer:,} {unit}."
    if model and model.reasons:
        wanted += _TO_REASON
        reason += f" The model reasons first, which gets {_TO_REASON:,} more."
    if model and model.context_limit:
        # One very long prompt must not take the room of all others.
        for_most = min(model.context_limit // 4, (model.context_limit - file.usual_prompt) // 2)
        left = max(model.context_limit - file.longest_prompt - _TEMPLATE_TOKENS, for_most, 1)
        if wanted > left:
            return left, f"That is what the prompts leave of the model's context of {model.context_limit:,}."
    return wanted, reason


def _room_in_environment(own: int, model: ModelProfile | None) -> tuple[int, str]:
    if not (model and model.reasons):
        return own, "The environment sets it."
    more = min(_TO_REASON, (model.context_limit or 4 * _TO_REASON) // 4)
    return own + more, f"The environment sets {own:,}, and the model's reasoning gets {more:,} more."
