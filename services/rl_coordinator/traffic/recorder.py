"""Recording calls. A reply never waits for its record: calls are queued in memory, and stored in batches."""

import asyncio
import logging
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from itertools import islice
from typing import Any
from uuid import UUID

from sqlalchemy import Connection, insert, select, update

from evomesh.contracts.controller import AgentInfo
from evomesh.contracts.events.feedback import episode_id_of
from evomesh.contracts.serving import ServedModel
from evomesh.contracts.traffic import CanaryInfo
from evomesh.core.clock import now
from evomesh.core.completions import ChatRequest, Completion, SamplingOptions
from evomesh.core.errors import Unavailable
from evomesh.core.hashing import digest, hash_fraction
from evomesh.data.feedback import is_held_out
from evomesh.data.trajectories.conversations import reply_digest
from evomesh.data.trajectories.redaction import redact
from evomesh.data.trajectories.shards import as_line
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.infra.service.service import Service
from rl_coordinator.tables import call_counts, calls, feedback

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 0.25
_BATCH_SIZE = 100
_MAX_QUEUED_TOKENS = 10_000_000  # of prompts and replies, which bounds the memory during an outage
_MIN_TOKENS = 500  # what a call takes beside its text


def person_key(name: str) -> str:
    """For a call's user and for a source of feedback, who may be the same."""
    return f"user_{digest(name)}"


@dataclass(frozen=True)
class Recording:
    id: str
    environment: str
    episode: str
    user: str | None
    request: ChatRequest
    canary: str | None
    canary_share: float | None
    to_challenger: bool
    keeps_text: bool
    keep_days: float
    started_at: datetime = field(default_factory=now)
    started: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class _Answered:
    recording: Recording
    model: ServedModel
    completion: Completion
    seconds: float

    @property
    def size(self) -> int:
        return _MIN_TOKENS + self.completion.prompt_tokens + self.completion.completion_tokens


class Recorder:
    def __init__(self, service: Service) -> None:
        self._database = service.database
        self._redactor = service.redactor
        self._queue: deque[_Answered] = deque()
        self._queued_size = 0
        self._flushing = asyncio.Lock()
        self._recorded = service.metrics.counter("recorded_calls", "Calls to record.", outcome=("stored", "dropped"))
        service.periodic(self.flush, every=_FLUSH_SECONDS)

    async def begin(self, agent: AgentInfo, reply_id: str, request: ChatRequest, header: str | None) -> Recording:
        """Decides which episode a call belongs to, and which model gets it."""
        settings = agent.improvement
        assert settings
        metadata = request.parameters.get("metadata")
        labels = metadata if isinstance(metadata, dict) else {}
        named_episode = _first_text(header, labels.get("episode_id"))
        user = _first_text(*map(request.parameters.get, ("user", "safety_identifier")), labels.get("user_id"))
        episode = episode_id_of(agent.environment, named_episode or reply_id)

        canary = agent.canary
        share = None
        if canary:
            share = await self._share_at_start(canary, episode) if named_episode else canary.share
        return Recording(
            id=reply_id,
            environment=agent.environment,
            episode=episode,
            user=person_key(user) if user else None,
            request=request,
            canary=canary.run_id if canary and share else None,
            canary_share=share,
            to_challenger=bool(canary and share and hash_fraction(canary.run_id, episode) < share),
            # Feedback could not say which of several choices it means.
            keeps_text=request.choices == 1 and hash_fraction("recorded", episode) < settings.record_share,
            keep_days=settings.keep_days,
        )

    def finish(self, recording: Recording, model: ServedModel, completion: Completion) -> None:
        answered = _Answered(recording, model, completion, time.monotonic() - recording.started)
        if self._queued_size + answered.size > _MAX_QUEUED_TOKENS:
            self._recorded.labels("dropped").inc()
            return
        self._queue.append(answered)
        self._queued_size += answered.size

    async def flush(self) -> None:
        """Stores the calls that wait now. During an outage they stay in the queue."""
        async with self._flushing:
            waiting = len(self._queue)
            while waiting:
                batch = list(islice(self._queue, min(waiting, _BATCH_SIZE)))
                stored = await self._store(batch)
                self._recorded.labels("stored").inc(stored)
                self._recorded.labels("dropped").inc(len(batch) - stored)
                for _ in batch:
                    self._queued_size -= self._queue.popleft().size
                waiting -= len(batch)

    async def _store(self, batch: list[_Answered]) -> int:
        try:
            rows = await asyncio.to_thread(lambda: [self._row(answered) for answered in batch])
            await self._database.run(partial(_insert, rows))
        except Unavailable:
            raise
        except Exception as error:  # noqa: BLE001 (one bad call must not hold up the others)
            if len(batch) > 1:
                return sum([await self._store([answered]) for answered in batch])
            log.warning("A call can't be recorded: %s", type(error).__name__)  # its message may quote the call
            return 0
        return len(batch)

    async def _share_at_start(self, canary: CanaryInfo, episode: str) -> float | None:
        """An episode that is under way stays where it is, when a canary begins or its share grows."""
        columns = select(calls.c.canary, calls.c.canary_share)
        first_call = columns.filter_by(episode=episode).order_by(calls.c.number).limit(1)
        first = await self._database.run_grouped(lambda sql: sql.execute(first_call).first())
        if first is None:
            return canary.share
        return (first.canary_share or canary.first_share) if first.canary == canary.run_id else None

    def _row(self, answered: _Answered) -> dict[str, Any]:
        recording = answered.recording
        text = as_line(redact(_as_trajectory(answered), self._redactor)).decode() if recording.keeps_text else None
        return {
            "id": recording.id,
            "environment": recording.environment,
            "episode": recording.episode,
            "user": recording.user,
            "run_id": answered.model.run_id,
            "canary": recording.canary,
            "canary_share": recording.canary_share,
            "to_challenger": recording.to_challenger,
            "reply": reply_digest(answered.completion.message),
            "created_at": recording.started_at,
            "expires_at": recording.started_at + timedelta(days=recording.keep_days),
            "trajectory": text,
        }


def _first_text(*values: object) -> str | None:
    return next((str(value) for value in values if value not in (None, "")), None)


def _as_trajectory(answered: _Answered) -> Trajectory:
    """Without the run's own system prompt, since a later model may have another."""
    recording = answered.recording
    completion = answered.completion
    request = recording.request.with_system_prompt(None)
    sampling = {name: value for name, value in request.parameters.items() if name in SamplingOptions.model_fields}
    return Trajectory(
        id=UUID(recording.id[-32:]),
        run_id=answered.model.run_id,
        environment=recording.environment,
        split="test" if is_held_out(recording.episode) else "train",
        task_id=recording.episode,
        tools=request.tools,
        messages=[*request.messages, completion.message],
        prompt_length=len(request.messages),
        sampled_ids=[completion.sampled_ids],
        logprobs=[completion.logprobs],
        started_at=recording.started_at,
        elapsed=answered.seconds,
        metadata={
            "base_model": answered.model.base_model,
            "finish_reason": completion.finish_reason,
            "sampling": sampling,
            "thinking": request.thinking,
        },
    )


def _insert(rows: list[dict[str, Any]], sql: Connection) -> None:
    """It is idempotent, since a commit may have succeeded although it seemed to fail."""
    known = set(sql.scalars(select(calls.c.id).where(calls.c.id.in_([row["id"] for row in rows]))))
    new_rows = [row for row in rows if row["id"] not in known]
    if new_rows:
        sql.execute(insert(calls), new_rows)
    for environment in {row["environment"] for row in new_rows}:
        targets = [row[name] for row in new_rows if row["environment"] == environment for name in ("id", "episode")]
        waiting = update(feedback).where(feedback.c.target.in_(targets), feedback.c.environment.is_(None))
        sql.execute(waiting.values(environment=environment))
    _count(sql, new_rows)


def _count(sql: Connection, rows: list[dict[str, Any]]) -> None:
    answered = Counter((row["environment"], row["run_id"]) for row in rows)
    failed = Counter(
        (row["environment"], row["canary"]) for row in rows if row["to_challenger"] and row["run_id"] != row["canary"]
    )
    for version in answered.keys() | failed.keys():
        key = dict(zip(("environment", "run_id"), version, strict=True))
        more = {"calls": answered[version], "failed_calls": failed[version]}
        added = {name: call_counts.c[name] + count for name, count in more.items()}
        if not sql.execute(update(call_counts).filter_by(**key).values(**added, last_call_at=now())).rowcount:
            sql.execute(insert(call_counts).values(**key, **more, last_call_at=now()))
