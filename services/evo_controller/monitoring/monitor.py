"""Stores each agent's fitness, and retrains the agent when a trigger fires."""

import math
from collections import defaultdict
from dataclasses import replace
from datetime import timedelta
from typing import get_args
from uuid import uuid4

from sqlalchemy import Connection, delete, func, insert, select, update

from evo_controller import run_configs, store
from evo_controller.champions.contests import add_challenger, next_level
from evo_controller.monitoring.triggers import AgentState, Trigger, decide, seconds_until_change
from evo_controller.run_configs import RunFields
from evo_controller.store import Decision
from evo_controller.tables import (
    Agent,
    Constellation,
    Fitness,
    Launch,
    agents,
    constellations,
    decisions,
    fitness,
    launches,
)
from evomesh.contracts.events.payloads import FitnessReported
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.runs import RunRecord
from evomesh.core.clock import now
from evomesh.core.errors import Invalid
from evomesh.core.run_metrics import METRICS, fitness_of
from evomesh.core.settings import Settings
from evomesh.infra.messaging.mailbox import Event, Transaction
from evomesh.infra.metrics import Metrics
from evomesh.infra.storage.rows import all_rows

Report = Event[FitnessReported]

_RETENTION = timedelta(days=30)
_AGENTS_PER_TRANSACTION = 50
_MIN_PACKETS_KEPT = 1000  # for each agent
_MAX_CONSTELLATIONS = 100_000  # for each agent
# By the broker's time, not by arrival: after a crash, reports can be delivered out of order.
_NEWEST_FIRST = (fitness.c.reported_at.desc(), fitness.c.number.desc())


class FitnessMonitor:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings = settings
        self._history_length = 2 * settings.plateau_window  # the values that the triggers look at
        self._triggers = metrics.counter("triggers", "Runs asked for.", reason=get_args(Trigger))

    def add_reports(self, tx: Transaction, reports: list[Report]) -> None:
        """Stores the reports of one fetch from the broker, with a decision for each."""
        by_agent: dict[tuple[str, str | None], list[Report]] = defaultdict(list)
        for report in reports:
            base_model = report.payload.base_model or self._settings.base_model
            by_agent[report.payload.environment, base_model].append(report)
        for (environment, base_model), remaining in by_agent.items():
            while remaining:
                agent = store.get_or_add_agent(tx.sql, environment, base_model)
                remaining = self._add_leading_reports(tx, agent, remaining)

    def _add_leading_reports(self, tx: Transaction, agent: Agent, reports: list[Report]) -> list[Report]:
        """Stores the routine reports at the start in bulk, and the report after them. Returns the rest."""
        waits = self._decide_routine_reports(tx.sql, agent, reports)
        taken = reports[: len(waits) + 1]
        rows = [{"fitness": report.payload.fitness, "reported_at": report.stored_at} for report in taken]
        tx.sql.execute(insert(fitness).values(agent=agent.number, source="report"), rows)
        store.add_waits(tx.sql, agent, waits)
        store.change(tx.sql, Agent, agent.number, reconsider_at=now())

        if len(taken) > len(waits):
            report = taken[-1]
            if report.payload.constellation_id:
                add_constellation(tx.sql, agent, report.payload.constellation_id)
            self.consider(tx, agent, report.origin)
        return reports[len(taken) :]

    def _decide_routine_reports(self, sql: Connection, agent: Agent, reports: list[Report]) -> list[Decision]:
        """Decides in memory, up to the first report that is late, names a new constellation or triggers a run."""
        state = self.state_of(sql, agent)
        times = select(fitness.c.reported_at).filter_by(agent=agent.number)
        newest_time = sql.scalar(times.order_by(*_NEWEST_FIRST).limit(1))
        named = {report.payload.constellation_id for report in reports} - {None}
        of_agent = select(constellations.c.id).filter_by(agent=agent.number)
        known = set(sql.scalars(of_agent.where(constellations.c.id.in_(named))))

        waits = []
        for report in reports:
            is_late = any(report.stored_at < moment for moment in (newest_time, agent.judged_from) if moment)
            constellation = report.payload.constellation_id
            if is_late or (constellation and constellation not in known):
                break
            values = [*state.fitness, report.payload.fitness]
            state = replace(state, fitness=values[-self._history_length :])
            decision = decide(state, self._settings)
            if decision.action != "wait":
                break
            waits.append(decision)
            newest_time = report.stored_at
        return waits

    def consider(self, tx: Transaction, agent: Agent, origin: Origin, *, has_new_data: bool = True) -> None:
        """Decides whether to retrain. If only time has passed, a decision that repeats the last one is not stored."""
        state = self.state_of(tx.sql, agent)
        decision = decide(state, self._settings)
        seconds = seconds_until_change(state, self._settings)
        reconsider_at = None if seconds is None else now() + timedelta(seconds=seconds)
        store.change(tx.sql, Agent, agent.number, reconsider_at=reconsider_at)

        if decision.action == "train":
            champion = store.champion_of(tx.sql, agent)
            training = run_configs.from_champion(champion.config if champion else None, agent.training)
            fields = run_configs.for_retraining(decision.reason, training, self._settings)
            try:
                run_id = self.retrain(tx, agent, decision, fields, origin)
            except Invalid as error:
                decision = decision.with_bad_settings(error)
            else:
                tx.sql.execute(update(constellations).filter_by(agent=agent.number, run_id=None).values(run_id=run_id))
                return
        if has_new_data or decision.reason not in ("no_trigger", _last_reason(tx.sql, agent)):
            store.add_decision(tx.sql, agent, decision)

    def consider_due_agents(self, tx: Transaction) -> bool:
        """Considers a batch of the agents whose decision time alone may have changed. Returns whether more are due."""
        query = select(agents).where(agents.c.reconsider_at <= now()).order_by(agents.c.reconsider_at)
        due = all_rows(tx.sql, Agent, query.limit(_AGENTS_PER_TRANSACTION))
        for agent in due:
            self.consider(tx, agent, Origin(), has_new_data=False)
        return len(due) == _AGENTS_PER_TRANSACTION

    def state_of(self, sql: Connection, agent: Agent) -> AgentState:
        reported = select(fitness.c.fitness).filter_by(agent=agent.number).where(fitness.c.fitness.is_not(None))
        reported = reported.where(fitness.c.source != "feedback")  # it has triggers of its own
        if agent.judged_from:
            reported = reported.where(fitness.c.reported_at > agent.judged_from)
        newest_first = sql.scalars(reported.order_by(*_NEWEST_FIRST).limit(self._history_length)).all()

        default_target = self._settings.target_fitness
        if default_target <= 1 < max(newest_first, default=0):  # that target is meant for a rate from 0 to 1
            default_target = math.inf
        untrained = select(constellations.c.id).filter_by(agent=agent.number, run_id=None).order_by("id").limit(1000)
        runs_today = select(func.count()).where(
            launches.c.agent == agent.number,
            launches.c.kind == "retrain",
            launches.c.sent_at > now() - timedelta(days=1),
        )
        return AgentState(
            fitness=newest_first[::-1],
            target=default_target if agent.target is None else agent.target,
            new_constellations=sql.scalars(untrained).all(),
            since_launch=(now() - agent.launched_at).total_seconds(),
            since_end=(now() - agent.cooldown_from).total_seconds() if agent.cooldown_from else None,
            in_flight=store.in_flight(sql, agent),
            runs_today=sql.execute(runs_today).scalar_one(),
            fruitless=agent.fruitless,
        )

    def retrain(self, tx: Transaction, agent: Agent, decision: Decision, fields: RunFields, origin: Origin) -> str:
        """Starts a run from the champion, and returns its id."""
        trigger = decision.reason
        champion = store.champion_of(tx.sql, agent)
        earlier_runs = select(func.count()).where(launches.c.agent == agent.number, launches.c.kind == "retrain")
        fields = fields | {
            "from_run": champion.run_id if champion else None,
            "gate_level": next_level(tx.sql, agent),
            "seed": tx.sql.scalar(earlier_runs),  # with the last run's seed, this run would repeat it exactly
            "trigger_reason": trigger,
        }
        run_id = f"{trigger.rpartition('_')[2]}-{uuid4().hex[:12]}"
        store.launch(tx, agent, "retrain", run_id, fields, origin)
        store.change(tx.sql, Agent, agent.number, launched_at=now())
        store.add_decision(tx.sql, agent, decision, run_id)
        tx.after_commit(self._triggers.labels(trigger).inc)
        return run_id

    def retraining_ended(self, tx: Transaction, launch: Launch, run: RunRecord | None) -> None:
        agent = store.get(tx.sql, Agent, launch.agent)
        if run and run.status == "completed":
            if launch.feedback_mark:
                store.change(tx.sql, Agent, agent.number, feedback_mark=launch.feedback_mark)
            add_challenger(tx.sql, agent, run)
            return
        tx.sql.execute(update(constellations).filter_by(run_id=launch.run_id).values(run_id=None))  # new again
        store.start_cooldown(tx.sql, agent.number, gained=False)
        explanation = f"The run is {launch.outcome}. {launch.error or ''}".strip()
        store.add_decision(tx.sql, agent, Decision("keep", f"run_{launch.outcome}", explanation), launch.run_id)

    def start_due_checks(self, tx: Transaction) -> None:
        """A check is a run that measures the fitness of a watched agent's champion."""
        for agent in all_rows(tx.sql, Agent, select(agents).where(agents.c.next_check_at <= now())):
            if store.find(tx.sql, Launch, agent=agent.number, outcome=None) or store.in_flight(tx.sql, agent):
                continue
            fields = run_configs.for_check(agent.training, self._settings) | {"trigger_reason": "watch"}
            champion = store.champion_of(tx.sql, agent)
            if champion:
                fields["from_run"] = champion.run_id
                fields.pop("load_in_4bit", None)  # the champion keeps its own
                if not METRICS[champion.config.metric or "success_rate"].is_relative:
                    fields.setdefault("metric", champion.config.metric)
            store.launch(tx, agent, "check", f"check-{uuid4().hex[:12]}", fields, Origin())
            assert agent.every
            store.change(tx.sql, Agent, agent.number, next_check_at=now() + timedelta(seconds=agent.every))

    def check_ended(self, tx: Transaction, launch: Launch, run: RunRecord | None) -> None:
        agent = store.get(tx.sql, Agent, launch.agent)
        if run is None or run.result is None:  # a failed check is not a fitness of 0
            explanation = f"The champion could not be tested. {launch.error or 'It was cancelled.'}"
            store.add_decision(tx.sql, agent, Decision("wait", "check_failed", explanation), launch.run_id)
            return
        if run.metric == "loss":  # so that retraining imitates, and does not try RL
            agent = store.change(tx.sql, Agent, agent.number, training=agent.training | {"metric": "loss"})
        value = fitness_of(run.metric, run.result.fitness_metrics or {})
        # It is dated at its launch, because the champion may have changed since.
        store.add(tx.sql, Fitness, agent=agent.number, fitness=value, source="check", reported_at=launch.sent_at)
        self.consider(tx, agent, Origin(launch.correlation_id))

    def prune(self, sql: Connection) -> None:
        cutoff = now() - _RETENTION
        # An agent that reports seldom keeps enough values for every rule. Packets stay while a poll could return them.
        kind = (fitness.c.agent, fitness.c.key.is_(None), fitness.c.source == "feedback")
        rank = func.row_number().over(partition_by=kind, order_by=_NEWEST_FIRST)
        ranked = select(fitness.c.number, fitness.c.key, rank.label("place")).subquery()
        unneeded = select(ranked.c.number).where(
            ranked.c.place > self._history_length, ranked.c.key.is_(None) | (ranked.c.place > _MIN_PACKETS_KEPT)
        )
        sql.execute(delete(fitness).where(fitness.c.reported_at < cutoff, fitness.c.number.in_(unneeded)))
        sql.execute(delete(decisions).where(decisions.c.decided_at < cutoff, decisions.c.action == "wait"))
        is_ended_check = (launches.c.kind == "check") & launches.c.outcome.is_not(None)
        sql.execute(delete(launches).where(launches.c.sent_at < cutoff, is_ended_check))

        crowded = select(constellations.c.agent).group_by("agent").having(func.count() > _MAX_CONSTELLATIONS)
        for agent in sql.scalars(crowded).all():
            times = select(constellations.c.seen_at).filter_by(agent=agent).order_by(constellations.c.seen_at.desc())
            oldest_kept = sql.scalar(times.offset(_MAX_CONSTELLATIONS - 1).limit(1))
            sql.execute(delete(constellations).filter_by(agent=agent).where(constellations.c.seen_at < oldest_kept))


def add_constellation(sql: Connection, agent: Agent, constellation_id: str) -> None:
    if not store.find(sql, Constellation, agent=agent.number, id=constellation_id):
        store.add(sql, Constellation, agent=agent.number, id=constellation_id, seen_at=now())


def _last_reason(sql: Connection, agent: Agent) -> str | None:
    reasons = select(decisions.c.reason).filter_by(agent=agent.number)
    reason: str | None = sql.scalar(reasons.order_by(decisions.c.number.desc()).limit(1))
    return reason
