"""The wrong answers of a stored test, each with its expected and its predicted label."""

from collections.abc import Iterable

from evomesh.contracts.breakdown import Breakdown
from evomesh.contracts.trajectories import WrongAnswer
from evomesh.core.messages import Message, text_of
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.gate.breakdown import scorer_input
from evomesh.scorers import answers, as_reply
from evomesh.scorers.labels import Labels


def wrong_answers(episodes: Iterable[Trajectory], breakdown: Breakdown | None) -> list[WrongAnswer]:
    """An episode that met an outage is not scored, so it is not wrong either."""
    labels = labels_of(breakdown)
    return [_describe(episode, labels) for episode in episodes if episode.success is False]


def labels_of(breakdown: Breakdown | None) -> Labels | None:
    if breakdown is None or breakdown.labels is None:
        return None
    return Labels((score.label for score in breakdown.labels.scores), breakdown.scorer)


def _describe(episode: Trajectory, labels: Labels | None) -> WrongAnswer:
    task = scorer_input(episode.task)
    reply = episode.final_output or ""
    unfinished = episode.ending == "unfinished"
    last_reply = max(episode.reply_indices(), default=0)

    expected = None
    predicted = None
    if task["answer"] is not None:
        expected = " or ".join(map(as_reply, answers(task["answer"])))
    if labels and expected is not None:
        expected = labels.named(expected) or expected
        predicted = None if unfinished or episode.error else labels.predicted(reply, task)
    return WrongAnswer(
        id=str(episode.id),
        task_id=episode.task_id,
        prompt=_last_user_text(episode.messages[: episode.prompt_length]) or "",
        last_prompt=_last_user_text(episode.messages[episode.prompt_length : last_reply]),
        expected=expected,
        reply=reply,
        predicted=predicted,
        unfinished=unfinished,
    )


def _last_user_text(messages: list[Message]) -> str | None:
    return next((text_of(message.get("content")) for message in reversed(messages) if message["role"] == "user"), None)
