"""Follows the feedback of each agent that improves from its traffic: it reads the canary's test, and retrains."""

import logging
import time
from functools import partial

from sqlalchemy import Connection, select, update

from evo_controller import run_configs, store
from evo_controller.champions import canaries
from evo_controller.monitoring.gauges import LiveGauges
from evo_controller.monitoring.monitor import FitnessMonitor
from evo_controller.monitoring.triggers import decide_on_feedback, has_fallen, needed_episodes, score_window
from evo_controller.tables import Agent, Fitness, UnverifiedCompletion, agents, launches
from evomesh.contracts.controller import ImproveRequest
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.traffic import GET_LIVE_STATE, Improvement, ImprovementStatus, LiveQuery, LiveState
from evomesh.core.clock import now
from evomesh.core.errors import Conflict, Invalid, Unavailable
from evomesh.core.settings import Settings
from evomesh.core.validation import validate
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.messaging.rpc import call_method
from evomesh.infra.service.service import Service
from evomesh.infra.storage.rows import all_rows

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 120
_REST_FACTOR = 20  # so that reading an agent's feedback takes little of the coordinator's time
_MAX_REST_SECONDS = 60
_ROUTINE = ("collecting_feedback", "in_flight", "recording_only")  # shown in the status, and no decision


def turn_on(tx: Transaction, agent: Agent, request: ImproveRequest, settings: Settings) -> None:
    others = select(agents.c.number).filter_by(environment=agent.environment).where(agents.c.number != agent.number)
    if tx.sql.scalar(others.where(agents.c.champion.is_not(None) | agents.c.improvement.is_not(None)).limit(1)):
        raise Conflict(f"{agent.environment} has an agent with another base model, so its name serves no one champion.")
    stored = agent.improvement.model_dump() if agent.improvement else {}
    given = request.model_dump(include=set(Improvement.model_fields), exclude_unset=True)
    improvement = validate(Improvement, stored | given)
    settings.require_allowed_model("judge", improvement.judge)
    store.change(tx.sql, Agent, agent.number, improvement=improvement, fruitless=0)
    if request.from_run:
        store.add(tx.sql, UnverifiedCompletion, run_id=request.from_run)


def turn_off(tx: Transaction, agent: Agent) -> None:
    """Recorded calls stay until their time is up."""
    if store.canary_of(tx.sql, agent):
        canaries.withdraw_on_request(tx, agent, "Its agent no longer improves from feedback.")
    for launch in store.open_retrainings(tx.sql, agent):
        if launch.request.get("algorithm") == "feedback":  # without a canary it could never be promoted
            tx.sql.execute(update(launches).filter_by(number=launch.number).values(to_cancel=True))
    store.change(tx.sql, Agent, agent.number, improvement=None, improvement_status=None)


class LiveMonitor:
    def __init__(self, service: Service, monitor: FitnessMonitor) -> None:
        self._service = service
        self._monitor = monitor
        self._rests_until: dict[int, float] = {}  # by agent
        self._gauges = LiveGauges(service.metrics)

    async def poll(self) -> None:
        queries = await self._service.database.run(_queries)
        self._gauges.keep_only({query.environment for query in queries.values()})
        for number, query in queries.items():
            started = time.monotonic()
            if started < self._rests_until.get(number, 0):
                continue
            try:
                live = await call_method(self._service.bus, GET_LIVE_STATE, query, timeout=_TIMEOUT_SECONDS)
                rest = min(_REST_FACTOR * (time.monotonic() - started), _MAX_REST_SECONDS)
                self._rests_until[number] = started + rest
                await self._service.mailbox.transact(partial(self._update, number, query, live))
            except Unavailable:
                raise
            except Exception:
                log.exception("Following the feedback of %s failed, and will be tried again", query.environment)

    def _update(self, number: int, query: LiveQuery, live: LiveState, tx: Transaction) -> None:
        agent = store.find(tx.sql, Agent, number=number)
        if agent is None or _query(tx.sql, agent) != query:  # it has changed while the coordinator was asked
            return
        _note_fitness(tx.sql, agent, live, query.window)
        canary = store.canary_of(tx.sql, agent)
        if canary:
            canaries.follow(tx, agent, canary, live)
        if _query(tx.sql, store.get(tx.sql, Agent, number)) == query:
            self._consider(tx, agent, live)
        canary = store.canary_of(tx.sql, agent)
        tx.after_commit(partial(self._gauges.show, query, live, canary.canary if canary else None))

    def _consider(self, tx: Transaction, agent: Agent, live: LiveState) -> None:
        improvement = agent.improvement
        champion = store.champion_of(tx.sql, agent)
        assert improvement
        assert champion
        decision = decide_on_feedback(self._monitor.state_of(tx.sql, agent), live, improvement, self._service.settings)
        if decision.action == "train":
            fields = run_configs.for_feedback(champion.config, improvement)
            try:
                run_id = self._monitor.retrain(tx, agent, decision, fields, Origin())
                tx.sql.execute(update(launches).filter_by(run_id=run_id).values(feedback_mark=live.mark))
            except Invalid as error:
                decision = decision.with_bad_settings(error)

        earlier = agent.improvement_status
        if decision.action == "wait" and decision.reason not in (*_ROUTINE, earlier and earlier.reason):
            store.add_decision(tx.sql, agent, decision)
        status = ImprovementStatus(
            reason=decision.reason,
            explanation=" ".join(filter(None, [decision.explanation, live.capped])),
            new_episodes=live.new,
            needed_episodes=needed_episodes(live, improvement),
            score_has_fallen=has_fallen(live),
        )
        if status != earlier:
            store.change(tx.sql, Agent, agent.number, improvement_status=status)


def _queries(sql: Connection) -> dict[int, LiveQuery]:
    improving = all_rows(sql, Agent, select(agents).where(agents.c.improvement.is_not(None)))
    queries = {agent.number: _query(sql, agent) for agent in improving}
    return {number: query for number, query in queries.items() if query}


def _query(sql: Connection, agent: Agent) -> LiveQuery | None:
    champion = store.champion_of(sql, agent)
    if champion is None or agent.improvement is None:
        return None
    canary = store.canary_of(sql, agent)
    return LiveQuery(
        environment=agent.environment,
        champion=champion.run_id,
        canary=canary.run_id if canary else None,
        trusted_sources=agent.improvement.trusted_sources,
        mark=agent.feedback_mark or 0,
        window=score_window(agent.improvement),
    )


def _note_fitness(sql: Connection, agent: Agent, live: LiveState, window: int) -> None:
    """The champion's recent live score, once for about each window of feedback."""
    if live.recent.episodes >= window and live.mark >= (agent.fitness_mark or 0) + window:
        store.add(sql, Fitness, agent=agent.number, fitness=live.recent.score, source="feedback", reported_at=now())
        store.change(sql, Agent, agent.number, fitness_mark=live.mark)
