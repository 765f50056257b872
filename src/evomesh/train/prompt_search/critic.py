"""What the critic is asked in a prompt search, and how its rewrite is read."""

import json
import re
from collections.abc import Sequence

from evomesh.core.completions import ChatRequest
from evomesh.core.messages import Message, text_message, text_of
from evomesh.core.text import shorten
from evomesh.rollout.rollout import Rollout
from evomesh.train.prompt_search.templates import placeholders

_LONGEST_MESSAGE, _MOST_MESSAGES = 600, 12


def for_critique(prompt: str, rollouts: Sequence[Rollout]) -> ChatRequest:
    episodes = "\n\n".join(f"Episode {number}\n{_told(rollout)}" for number, rollout in enumerate(rollouts, 1))
    return _asking(
        f"A language model was given this prompt:\n\n<prompt>\n{prompt}\n</prompt>\n\n"
        f"Here is how it did. A higher reward is better.\n\n{episodes}\n\n"
        "In a few sentences, say what went wrong, and what the prompt should say to earn a higher reward on new tasks."
    )


def for_rewrite(prompt: str, critique: str, *, filled_in: bool) -> ChatRequest:
    kept = ", ".join(placeholders(prompt)) if filled_in else ""
    return _asking(
        f"This is a prompt for a language model:\n\n<prompt>\n{prompt}\n</prompt>\n\n"
        f"This is a critique of it:\n\n<critique>\n{critique}\n</critique>\n\n"
        "Rewrite the prompt so that it meets the critique. "
        + f"Keep these placeholders exactly as they are, and add no others: {kept}. " * bool(kept)
        + "Reply with the new prompt alone, between <prompt> and </prompt>."
    )


def rewrite_in(reply: str) -> str:
    tagged = re.findall(r"<prompt>((?:(?!<prompt>).)*?)(?:</prompt>|\Z)", reply, re.DOTALL)
    fenced = re.fullmatch(r"\s*```\w*\n(.*)\n```\s*", reply, re.DOTALL)
    return (tagged[-1] if tagged else fenced[1] if fenced else reply.removesuffix("</prompt>")).strip()


def _asking(words: str) -> ChatRequest:
    return ChatRequest(messages=[text_message("user", words)])


def _told(rollout: Rollout) -> str:
    played = rollout.messages[max(rollout.prompt_length - 1, 0) :]
    lines = [_line(message) for message in played]
    if len(lines) > _MOST_MESSAGES:
        lines[_MOST_MESSAGES // 2 : -_MOST_MESSAGES // 2] = ["…"]
    task = shorten(json.dumps(rollout.task.data, ensure_ascii=False, default=str), _LONGEST_MESSAGE)
    end = f"Error: {rollout.error}" if rollout.error else f"Reward: {rollout.reward:g}"
    return "\n".join([f"Task: {task}", *lines, end])


def _line(message: Message) -> str:
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ())
    return (
        f"{message['role']}: {shorten(' '.join([text_of(message.get('content')), *calls]).strip(), _LONGEST_MESSAGE)}"
    )
