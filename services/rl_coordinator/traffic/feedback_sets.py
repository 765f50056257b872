"""Collecting the rated calls that a run learns from, into a file that lasts as long as the run."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from statistics import fmean

from pydantic_core import to_json
from sqlalchemy import Connection, delete, insert, select

from evomesh.contracts.traffic import FeedbackSet
from evomesh.contracts.workers import run_cache_folder
from evomesh.core.batching import batched
from evomesh.core.errors import Invalid
from evomesh.core.messages import number_calls
from evomesh.core.validation import without_none
from evomesh.data.feedback import (
    HELD_OUT_SHARE,
    MIN_HELD_OUT,
    RatedCalls,
    SourceCap,
    Use,
    Vote,
    can_test_on,
    chosen_correction,
    grouped,
    is_held_out,
)
from evomesh.data.trajectories.redaction import without_tokens
from evomesh.data.trajectories.shards import pack
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.database import Database
from rl_coordinator.runs import lineage
from rl_coordinator.tables import Run, feedback, learnt, runs
from rl_coordinator.traffic.store import read_calls, read_votes

_MAX_TARGETS: dict[Use, int] = {"fresh": 20_000, "earlier": 20_000, "held_out": 1500}
_MAX_BYTES_OF_A_USE = 100 * 2**20
_ROWS_PER_TRANSACTION = 2000


@dataclass(frozen=True)
class _Example:
    line: bytes
    subjects: set[str]  # whose records it comes from
    message_bytes: int


def collect(database: Database, artifacts: Artifacts, run: Run, trusted_sources: Collection[str]) -> FeedbackSet:
    """Writes the file, and notes what the run learns from. It blocks, and may be repeated."""
    environment = run.config["environment"]
    given = read_votes(database, environment, trusted_sources)
    capped = SourceCap(given)
    votes = [vote for vote in given if vote.has_text]
    known, mark = _learnt_by_ancestors(database, run)
    changed = {vote.target for vote in votes if vote.number > mark or _as_target(vote.target) not in known}

    def use_of(vote: Vote) -> Use:
        if is_held_out(vote.episode):
            return "held_out"
        return "fresh" if vote.target in changed else "earlier"

    by_use = {use: capped(own) for use, own in grouped(votes, use_of).items()}
    if not can_test_on(by_use.get("held_out", ())):
        raise Invalid(
            f"{environment} has too little feedback for a test. {HELD_OUT_SHARE:.0%} of the episodes are held out, "
            f"and {MIN_HELD_OUT} of those must be rated better and {MIN_HELD_OUT} worse."
        )
    examples = {use: _examples(database, use, by_use.get(use, []), Random(run.id)) for use in _MAX_TARGETS}
    if not examples["fresh"]:
        raise Invalid(f"{environment} has no feedback that the starting model has not learnt already.")

    key = f"{run_cache_folder(run.id)}/feedback/calls.jsonl.gz"
    artifacts.write(key, pack(example.line for own in examples.values() for example in own))
    trained = [*examples["fresh"], *examples["earlier"]]
    database.wait(lambda sql: sql.execute(delete(learnt).filter_by(run=run.number)))
    for subjects in batched({subject for example in trained for subject in example.subjects}, _ROWS_PER_TRANSACTION):
        database.wait(partial(_note_learnt, run=run.number, subjects=subjects))
    return FeedbackSet(
        key=key,
        mark=max(vote.number for vote in votes),
        fresh=len(examples["fresh"]),
        earlier=len(examples["earlier"]),
        held_out=len(examples["held_out"]),
        mean_bytes=round(fmean(example.message_bytes for example in trained)),
    )


def _as_target(target: str) -> str:
    """An episode that was rated as a whole is another example than one of its calls."""
    return f"rated_{target}"


def _learnt_by_ancestors(database: Database, run: Run) -> tuple[set[str], int]:
    """What they have trained on, and the number of the newest feedback that they had."""
    run_ids = list(database.wait(lambda sql: lineage.ancestors_of(sql, run)))
    with_feedback = select(runs.c.number, runs.c.feedback).where(
        runs.c.run_id.in_(run_ids), runs.c.feedback.is_not(None)
    )
    ancestors = database.wait(lambda sql: sql.execute(with_feedback).all())
    known: set[str] = set()
    for ancestor in ancestors:
        known.update(database.wait(partial(_subjects_of, run=ancestor.number)))
    return known, max((ancestor.feedback.mark for ancestor in ancestors), default=0)


def _subjects_of(sql: Connection, run: int) -> Sequence[str]:
    return sql.scalars(select(learnt.c.subject).filter_by(run=run)).all()


def _note_learnt(sql: Connection, run: int, subjects: Sequence[str]) -> None:
    sql.execute(insert(learnt).values(run=run), [{"subject": subject} for subject in subjects])


def _examples(database: Database, use: Use, votes: Sequence[Vote], rng: Random) -> list[_Example]:
    """The newest, up to a limit. Of the earlier ones, a sample that is enough for a few epochs."""
    by_target = grouped(reversed(votes), lambda vote: vote.target)
    targets = list(by_target)
    if use == "earlier":
        rng.shuffle(targets)
    examples = []
    size = 0
    for target, rows in read_calls(database, targets[: _MAX_TARGETS[use]]):
        own = by_target[target]
        subjects = {_as_target(target), own[0].episode, *(vote.source for vote in own)}
        subjects |= {call.user for call in rows if call.user}
        recorded = [Trajectory.model_validate_json(call.trajectory or "") for call in rows]
        for rated in _rated_calls(database, use, own, recorded):
            line = rated.model_dump_json(exclude={"calls": {"__all__": {"system_prompt", "logprobs"}}}).encode()
            message_bytes = sum(len(to_json([call.tools, call.messages])) for call in rated.calls)
            examples.append(_Example(line + b"\n", subjects, message_bytes))
            size += len(line)
        if size > _MAX_BYTES_OF_A_USE:
            break
    return examples


def _rated_calls(
    database: Database, use: Use, votes: Sequence[Vote], recorded: list[Trajectory]
) -> Iterator[RatedCalls]:
    """In training a correction takes the place of its reply. The test ranks the two."""
    episode = votes[0].episode
    chosen = chosen_correction(votes)
    stored = select(feedback.c.correction).filter_by(number=chosen.number if chosen else None)
    correction = database.wait(lambda sql: sql.scalar(stored)) if chosen else None
    if correction:
        (call,) = recorded
        *prompt, reply = call.messages
        better = number_calls(correction, prompt) | without_none({"reasoning_content": reply.get("reasoning_content")})
        corrected = without_tokens(call.model_copy(update={"messages": [*prompt, better]}))
        yield RatedCalls(use=use, episode=episode, rating=1, calls=[corrected])
    if not correction or use == "held_out":
        yield RatedCalls(use=use, episode=episode, rating=fmean(vote.value for vote in votes), calls=recorded)
