"""An episode as the dashboard shows it: a line in a list, or turn by turn."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from evomesh.chat.reasoning import split_reasoning
from evomesh.contracts.runs import BatchKind
from evomesh.core.messages import Message, text_of
from evomesh.core.text import shorten
from evomesh.data.trajectories.trajectory import Conversation, Trajectory, conversations_of, replies_in

_PREVIEW = 200
_FACTS = {"id", "run_id", "environment", "split", "task_id", "reward", "success", "error"}


def summary(episode: Trajectory) -> dict[str, Any]:
    asked = [one for one in episode.messages[: episode.prompt_length] if one["role"] == "user"]
    replies = [_message(episode.messages[index]) for index in episode.reply_indices()[-1:]]
    said = (one["text"] or ", ".join(f"{call['name']}(…)" for call in one["calls"]) for one in replies)
    return episode.model_dump(include=_FACTS) | {
        "prompt": shorten(text_of(asked[-1].get("content")), _PREVIEW) if asked else None,
        "answer": _answer(episode),
        "reply": shorten(next(said, episode.final_output or ""), _PREVIEW),
        "turns": _turns(episode),
    }


def replay(episode: Trajectory, kind: BatchKind | None) -> dict[str, Any]:
    """`kind` is that of its batch, if a run of this mesh played it."""
    aside = {turn for branch in episode.branches for turn in branch.turns}
    turns = [(turn for turn in count() if turn not in aside), *(branch.turns for branch in episode.branches)]
    threads = [
        {"tools": thread.tools, "messages": list(_numbered(thread, own, episode.turn_rewards))}
        for thread, own in zip(conversations_of(episode), turns, strict=True)
    ]
    metadata = dict(episode.metadata)
    events = metadata.pop("events") if not episode.messages and isinstance(metadata.get("events"), dict) else {}
    occasions = {
        "baseline": "Before training",
        "step": f"In step {episode.step}",
        "final": "After training" if episode.step else "In a test",
        None: "From elsewhere",
    }
    return episode.model_dump(include=_FACTS | {"task", "reward_parts", "ending", "final_output"}) | {
        "occasion": occasions[kind],
        "answer": _answer(episode),
        "own_run": kind is not None,
        "turns": _turns(episode),
        "threads": threads,
        "events": events,
        "metadata": metadata,
    }


def _answer(episode: Trajectory) -> str | None:
    """Tasks from a file have one, or several of which any is right."""
    given = episode.task.get("answer")
    return (
        None
        if given is None
        else shorten(" or ".join(map(str, given if isinstance(given, list) else [given])), _PREVIEW)
    )


def _turns(episode: Trajectory) -> int:
    return sum(len(replies_in(thread.messages, thread.prompt_length)) for thread in conversations_of(episode))


def _numbered(thread: Conversation, turns: Iterable[int], rewards: list[float]) -> Iterator[dict[str, Any]]:
    """Each message gets the turn in which it came, counted from 1. Those that were given have 0."""
    numbers, turn = dict(zip(replies_in(thread.messages, thread.prompt_length), turns, strict=False)), 0
    for index, message in enumerate(thread.messages):
        turn = numbers[index] + 1 if index in numbers else turn
        reward = rewards[turn - 1] if index in numbers and turn <= len(rewards) else None
        yield _message(message) | {"turn": turn, "is_reply": index in numbers, "reward": reward}


def _message(message: Message) -> dict[str, Any]:
    content = message.get("content")
    reasoning, text = None, text_of(content) or str(message.get("refusal") or "")
    if message["role"] == "assistant":
        reasoning, text = split_reasoning(text)
    if isinstance(content, list):  # pictures and the like are named, and never loaded
        kinds = (part.get("type") for part in content if isinstance(part, dict) and "text" not in part)
        text = "\n".join(filter(None, [text, *(f"[{kind}]" for kind in kinds)]))
    calls = (
        call["function"] if isinstance(call.get("function"), dict) else {"name": call.get("type"), "arguments": call}
        for call in message.get("tool_calls") or ()
    )
    return {
        "role": message["role"],
        "text": text,
        "reasoning": message.get("reasoning_content") or reasoning,
        "calls": [{name: call.get(name) for name in ("name", "arguments")} for call in calls],
    }
