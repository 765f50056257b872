"""An episode as the dashboard shows it: as a line in a list, or turn by turn."""

from collections.abc import Iterable
from itertools import count, pairwise, permutations
from os.path import commonprefix
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from evomesh.chat.reasoning import split_reasoning
from evomesh.contracts.runs import BatchKind
from evomesh.core.messages import Message, Tool, text_of
from evomesh.core.tasks import JUDGE, TEACHER, Ending, Split
from evomesh.core.text import shorten
from evomesh.data.trajectories.trajectory import Conversation, Trajectory, conversations_of, replies_in
from rl_coordinator.replies import reply_from
from rl_coordinator.trajectories.catalog import Entry

_PREVIEW_CHARACTERS = 200
_CONTEXT_CHARACTERS = 24


class _EpisodeFields(BaseModel):
    id: UUID
    run_id: str | None
    environment: str | None
    split: Split
    task_id: str
    reward: float | None
    success: bool | None
    error: str | None
    answer: str | None  # the expected one
    turns: int
    own_run: bool  # whether a run of this mesh played it


class EpisodeSummary(_EpisodeFields):
    number: int  # in the catalog
    prompt: str | None
    reply: str  # the last one


class ShownToolCall(BaseModel):
    """An imported episode may have anything in these fields."""

    name: Any
    arguments: Any


class ShownMessage(BaseModel):
    role: str
    text: str
    reasoning: Any
    calls: list[ShownToolCall]
    turn: int = 0  # counted from 1. The messages of the prompt have 0
    is_reply: bool = False
    reward: float | None = None


class ShownConversation(BaseModel):
    tools: list[Tool]
    messages: list[ShownMessage]


class ShownMark(BaseModel):
    title: str
    score: float
    reason: str


class ShownJudgement(BaseModel):
    model: str
    marks: list[ShownMark]


class EpisodeReplay(_EpisodeFields):
    task: dict[str, Any]
    reward_parts: dict[str, float]
    ending: Ending | None
    final_output: str | None
    occasion: str  # when the episode was played, in words
    conversations: list[ShownConversation]
    judgement: ShownJudgement | None
    events: dict[str, Any]  # a session's
    metadata: dict[str, Any]


def summaries(found: Iterable[tuple[Entry, Trajectory]]) -> list[EpisodeSummary]:
    listed = [_summary(entry, episode) for entry, episode in found]
    previews = _previews({summary.prompt for summary in listed if summary.prompt})
    return [summary.model_copy(update={"prompt": previews.get(summary.prompt or "")}) for summary in listed]


def _previews(prompts: set[str]) -> dict[str, str]:
    """Prompts with a long shared opening would all look alike, so each shows where it first differs."""
    shared = dict.fromkeys(prompts, 0)
    for first, second in pairwise(sorted(prompts)):
        length = len(commonprefix([first, second]))  # noqa: RUF071 (these are no paths)
        shared[first] = max(shared[first], length)
        shared[second] = length
    previews = {}
    for prompt, length in shared.items():
        shown = prompt
        if length > 3 * _CONTEXT_CHARACTERS:
            shown = f"{prompt[:_CONTEXT_CHARACTERS]} … {prompt[length - _CONTEXT_CHARACTERS :]}"
        previews[prompt] = shorten(shown, _PREVIEW_CHARACTERS)
    return previews


def _summary(entry: Entry, episode: Trajectory) -> EpisodeSummary:
    """With the whole prompt."""
    user_messages = [message for message in episode.messages[: episode.prompt_length] if message["role"] == "user"]
    prompt = text_of(user_messages[-1].get("content")) if user_messages else None

    reply = episode.final_output or ""
    reply_indices = episode.reply_indices()
    if reply_indices:
        last_reply = _show_message(episode.messages[reply_indices[-1]])
        reply = last_reply.text or ", ".join(f"{call.name}(…)" for call in last_reply.calls)
    return reply_from(
        episode,
        EpisodeSummary,
        answer=_expected_answer(episode),
        turns=_count_turns(episode),
        number=entry.number,
        own_run=bool(entry.shard and not entry.shard.startswith("imports/")),
        prompt=prompt,
        reply=shorten(reply, _PREVIEW_CHARACTERS),
    )


def replay(episode: Trajectory, batch_kind: BatchKind | None) -> EpisodeReplay:
    """`batch_kind` is None unless a run of this mesh played the episode."""
    turns_of_branches = {turn for branch in episode.branches for turn in branch.turns}
    main_turns = (turn for turn in count() if turn not in turns_of_branches)
    conversations = [_show_conversation(episode, main_turns, episode.turn_rewards)]
    for branch in episode.branches:
        conversations.append(_show_conversation(branch, branch.turns, episode.turn_rewards))

    metadata = dict(episode.metadata)
    is_session = not episode.messages and isinstance(metadata.get("events"), dict)
    events = metadata.pop("events") if is_session else {}
    judgement = _show_judgement(metadata.pop(JUDGE)) if batch_kind and JUDGE in metadata else None
    occasions = {
        "baseline": "Before training",
        "teacher": "The teacher, in the test",
        "warm_start": "After imitating the teacher",
        "step": f"The teacher, in step {episode.step}" if TEACHER in metadata else f"In step {episode.step}",
        "final": "After training" if episode.step else "In a test",
        None: "From elsewhere",
    }
    return reply_from(
        episode,
        EpisodeReplay,
        answer=_expected_answer(episode),
        turns=_count_turns(episode),
        occasion=occasions[batch_kind],
        own_run=batch_kind is not None,
        conversations=conversations,
        judgement=judgement,
        events=events,
        metadata=metadata,
    )


def _show_judgement(stored: dict[str, Any]) -> ShownJudgement:
    """A mark of its own, or two verdicts against the starting model."""
    if "verdicts" not in stored:
        return ShownJudgement(model=stored["model"], marks=[ShownMark(title="This episode", **stored)])
    marks = []
    for verdict, (own_place, rival_place) in zip(stored["verdicts"], permutations(("first", "second")), strict=True):
        marks.append(ShownMark(title=f"This episode, shown {own_place}", **verdict["own"]))
        marks.append(ShownMark(title=f"The starting model's, shown {rival_place}", **verdict["rival"]))
    return ShownJudgement(model=stored["model"], marks=marks)


def _count_turns(episode: Trajectory) -> int:
    return sum(
        len(replies_in(conversation.messages, conversation.prompt_length)) for conversation in conversations_of(episode)
    )


def _expected_answer(episode: Trajectory) -> str | None:
    """A task from a file has one answer, or several of which any is right."""
    answer = episode.task.get("answer")
    if answer is None:
        return None
    alternatives = answer if isinstance(answer, list) else [answer]
    return shorten(" or ".join(map(str, alternatives)), _PREVIEW_CHARACTERS)


def _show_conversation(conversation: Conversation, turns: Iterable[int], rewards: list[float]) -> ShownConversation:
    """`turns` says which of the episode's turns the conversation's replies are, counted from 0."""
    reply_indices = replies_in(conversation.messages, conversation.prompt_length)
    turn_of_reply = dict(zip(reply_indices, turns, strict=False))
    messages = []
    turn = 0
    for index, message in enumerate(conversation.messages):
        shown = _show_message(message)
        if index in turn_of_reply:
            turn = turn_of_reply[index] + 1
            shown.is_reply = True
            shown.reward = rewards[turn - 1] if turn <= len(rewards) else None
        shown.turn = turn
        messages.append(shown)
    return ShownConversation(tools=conversation.tools, messages=messages)


def _show_message(message: Message) -> ShownMessage:
    content = message.get("content")
    text = text_of(content) or str(message.get("refusal") or "")
    reasoning = None
    if message["role"] == "assistant":
        reasoning, text = split_reasoning(text)
    if isinstance(content, list):  # pictures and the like are named, and never loaded
        names = [f"[{part.get('type')}]" for part in content if isinstance(part, dict) and "text" not in part]
        text = "\n".join(filter(None, [text, *names]))
    return ShownMessage(
        role=message["role"],
        text=text,
        reasoning=message.get("reasoning_content") or reasoning,
        calls=[_show_tool_call(call) for call in message.get("tool_calls") or ()],
    )


def _show_tool_call(call: dict[str, Any]) -> ShownToolCall:
    function = call.get("function")
    if isinstance(function, dict):
        return ShownToolCall(name=function.get("name"), arguments=function.get("arguments"))
    return ShownToolCall(name=call.get("type"), arguments=call)
