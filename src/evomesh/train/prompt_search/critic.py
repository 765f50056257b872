"""What the critic is asked in a prompt search, and how its rewrite is read."""

import json
import re
from collections.abc import Sequence

from evomesh.core.completions import ChatRequest
from evomesh.core.messages import Message, text_message, text_of
from evomesh.core.text import shorten
from evomesh.rollout.record import EpisodeRecord
from evomesh.train.prompt_search.templates import placeholders

_MAX_MESSAGE_CHARACTERS = 600
_MAX_MESSAGES = 12


def critique_request(prompt: str, episodes: Sequence[EpisodeRecord]) -> ChatRequest:
    described = "\n\n".join(f"Episode {number}\n{_describe(episode)}" for number, episode in enumerate(episodes, 1))
    return _request(
        f"A language model was given this prompt:\n\n<prompt>\n{prompt}\n</prompt>\n\n"
        f"Here is how it did. A higher reward is better.\n\n{described}\n\n"
        "In a few sentences, say what went wrong, and what the prompt should say to earn a higher reward on new tasks."
    )


def rewrite_request(prompt: str, critique: str, *, is_template: bool) -> ChatRequest:
    kept = ", ".join(placeholders(prompt)) if is_template else ""
    rule = f"Keep these placeholders exactly as they are, and add no others: {kept}. " if kept else ""
    return _request(
        f"This is a prompt for a language model:\n\n<prompt>\n{prompt}\n</prompt>\n\n"
        f"This is a critique of it:\n\n<critique>\n{critique}\n</critique>\n\n"
        f"Rewrite the prompt so that it meets the critique. {rule}"
        "Reply with the new prompt alone, between <prompt> and </prompt>."
    )


def rewrite_in(reply: str) -> str:
    tagged = re.findall(r"<prompt>((?:(?!<prompt>).)*?)(?:</prompt>|\Z)", reply, re.DOTALL)
    if tagged:
        return str(tagged[-1]).strip()
    fenced = re.fullmatch(r"\s*```\w*\n(.*)\n```\s*", reply, re.DOTALL)
    if fenced:
        return fenced[1].strip()
    return reply.removesuffix("</prompt>").strip()


def _request(text: str) -> ChatRequest:
    return ChatRequest(messages=[text_message("user", text)])


def _describe(episode: EpisodeRecord) -> str:
    played = episode.messages[max(episode.prompt_length - 1, 0) :]
    lines = [_line(message) for message in played]
    if len(lines) > _MAX_MESSAGES:
        lines[_MAX_MESSAGES // 2 : -_MAX_MESSAGES // 2] = ["…"]
    task = shorten(json.dumps(episode.task.data, ensure_ascii=False, default=str), _MAX_MESSAGE_CHARACTERS)
    end = f"Error: {episode.error}" if episode.error else f"Reward: {episode.reward:g}"
    return "\n".join([f"Task: {task}", *lines, end])


def _line(message: Message) -> str:
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ())
    text = " ".join([text_of(message.get("content")), *calls]).strip()
    return f"{message['role']}: {shorten(text, _MAX_MESSAGE_CHARACTERS)}"
