"""Keeping each agent's fitness, and retraining it when a trigger says so."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime, timedelta
from uuid import uuid4

from sqlalchemy import Connection, delete, func, insert, select, update

from evo_controller import run_configs, store
from evo_controller.champions import contests
from evo_controller.monitoring.triggers import Decision, Situation, decide, seconds_until_change
from evo_controller.tables import Record, agents, constellations, decisions, fitness, launches
from evomesh.contracts.controller import WatchRequest
from evomesh.contracts.events.payloads import FitnessReported
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.runs import RunRecord
from evomesh.core.clock import now
from evomesh.core.errors import Invalid
from evomesh.core.run_config import RunConfig
from evomesh.core.run_metrics import fitness_of
from evomesh.core.settings import Settings
from evomesh.core.validation import validate
from evomesh.infra.messaging.mailbox import Event, Transaction

Report = Event[FitnessReported]

_RETENTION = timedelta(days=30)
_AT_A_TIME = 50
_MOST_CONSTELLATIONS = 100_000  # for each agent
_NEWEST_FIRST = fitness.c.reported_at.desc(), fitness.c.number.desc()


class FitnessMonitor:
    def __init__(self, settings: Settings, on_trigger: Callable[[str], None]) -> None:
        self._settings, self._on_trigger = settings, on_trigger

    def record(
        self, sql: Connection, agent: Record, value: float | None, source: str, at: datetime, key: str | None = None
    ) -> None:
        sql.execute(
            insert(fitness), {"agent": agent.number, "fitness": value, "source": source, "reported_at": at, "key": key}
        )

    def sight(self, sql: Connection, agent: Record, ids: Iterable[str]) -> None:
        for name in ids:
            if sql.scalar(select(constellations.c.id).filter_by(agent=agent.number, id=name)) is None:
                sql.execute(insert(constellations), {"agent": agent.number, "id": name, "seen_at": now()})

    def hear(self, tx: Transaction, agent: Record, reports: list[Report]) -> list[Report]:
        """Take reports in, each with a decision. Returns those after the first that changes more than the fitness."""
        situation, waits = self._situation(tx.sql, agent), list[Decision]()
        newest = tx.sql.scalar(
            select(fitness.c.reported_at).filter_by(agent=agent.number).order_by(*_NEWEST_FIRST).limit(1)
        )
        known = set(
            tx.sql.scalars(
                select(constellations.c.id)
                .filter_by(agent=agent.number)
                .where(constellations.c.id.in_({one.payload.constellation_id for one in reports} - {None}))
            )
        )
        for report in reports:
            late = any(report.stored_at < moment for moment in (newest, agent.judged_from) if moment)
            values = [*situation.fitness, report.payload.fitness][-2 * self._settings.plateau_window :]
            decision, newest = decide(situation := replace(situation, fitness=values), self._settings), report.stored_at
            if late or decision.action != "wait" or report.payload.constellation_id not in (None, "", *known):
                break
            waits.append(decision)
        taken, rest = reports[: len(waits) + 1], reports[len(waits) + 1 :]
        rows = [{"fitness": one.payload.fitness, "reported_at": one.stored_at} for one in taken]
        tx.sql.execute(insert(fitness).values(agent=agent.number, source="report"), rows)
        store.note_waits(tx.sql, agent, waits)
        store.change(tx.sql, agents, agent.number, reconsider_at=now())
        for report in taken[len(waits) :]:
            self.sight(tx.sql, agent, filter(None, [report.payload.constellation_id]))
            self.consider(tx, agent, report.origin)
        return rest

    def consider(self, tx: Transaction, agent: Record, origin: Origin, *, news: bool = True) -> None:
        """Without `news` only time has passed, and a decision that repeats the last one is not stored again."""
        situation = self._situation(tx.sql, agent)
        decision = decide(situation, self._settings)
        wait = seconds_until_change(situation, self._settings)
        store.change(
            tx.sql, agents, agent.number, reconsider_at=None if wait is None else now() + timedelta(seconds=wait)
        )
        if decision.action == "train":
            try:
                return self._retrain(tx, agent, decision, origin)
            except Invalid as error:
                words = f"{decision.explanation} The settings for its run don't go together: {error}"
                decision = replace(decision, action="wait", reason="bad_settings", explanation=words)
        last = select(decisions.c.reason).filter_by(agent=agent.number).order_by(decisions.c.number.desc()).limit(1)
        if news or decision.reason not in ("no_trigger", tx.sql.scalar(last)):
            store.note(tx.sql, agent, decision)
        return None

    def consider_due(self, tx: Transaction) -> bool:
        """Some of the agents for which time alone may have brought a change. Returns whether more are due."""
        due = select(agents).where(agents.c.reconsider_at <= now()).order_by(agents.c.reconsider_at).limit(_AT_A_TIME)
        found = tx.sql.execute(due).all()
        for agent in found:
            self.consider(tx, agent, Origin(), news=False)
        return len(found) == _AT_A_TIME

    def watch(self, sql: Connection, agent: Record, watch: WatchRequest) -> Record:
        """New settings deserve a new chance."""
        training = validate(RunConfig, watch.training).model_dump(exclude_unset=True, exclude_none=True)
        values = {"every": watch.every, "target": watch.target, "training": training}
        return store.change(sql, agents, agent.number, next_check_at=now(), reconsider_at=now(), fruitless=0, **values)

    def start_checks(self, tx: Transaction) -> None:
        for agent in tx.sql.execute(select(agents).where(agents.c.next_check_at <= now())).all():
            checking = tx.sql.scalar(select(launches.c.number).filter_by(agent=agent.number, outcome=None).limit(1))
            if checking or store.in_flight(tx.sql, agent):
                continue
            champion = store.champion_of(tx.sql, agent)
            fields = run_configs.checking(agent.training, self._settings) | {"trigger_reason": "watch"}
            fields["from_run"] = champion and champion.run_id
            fields.setdefault("metric", champion and champion.recipe.get("metric"))
            store.launch(tx, agent, "check", f"check-{uuid4().hex[:12]}", fields, Origin())
            store.change(tx.sql, agents, agent.number, next_check_at=now() + timedelta(seconds=agent.every))

    def checked(self, tx: Transaction, launch: Record, run: RunRecord | None) -> None:
        agent = store.row(tx.sql, agents, launch.agent)
        if not (run and run.result):  # which is no fitness of 0
            words = f"The champion could not be tested. {launch.error or 'It was cancelled.'}"
            return store.note(tx.sql, agent, Decision("wait", "check_failed", words, {}), launch.run_id)
        if run.metric == "loss":  # its retraining must know that
            agent = store.change(tx.sql, agents, agent.number, training=agent.training | {"metric": "loss"})
        # As of its launch: the champion may have changed since.
        self.record(tx.sql, agent, fitness_of(run.metric, run.result["fitness_metrics"]), "check", launch.sent_at)
        return self.consider(tx, agent, Origin(launch.correlation_id))

    def retrained(self, tx: Transaction, launch: Record, run: RunRecord | None) -> None:
        agent = store.row(tx.sql, agents, launch.agent)
        if run and run.status == "completed":
            return contests.enter(tx.sql, agent, run)
        tx.sql.execute(update(constellations).filter_by(run_id=launch.run_id).values(run_id=None))  # new again
        store.rest(tx.sql, agent.number, gained=False)
        words = f"The run is {launch.outcome}. {launch.error or ''}".strip()
        return store.note(tx.sql, agent, Decision("keep", f"run_{launch.outcome}", words, {}), launch.run_id)

    def prune(self, moment: datetime, sql: Connection) -> None:
        """An agent that reports seldom keeps enough for every rule. Packets stay while a poll could see them again."""
        settings, old = self._settings, moment - _RETENTION
        place = func.row_number().over(partition_by=(fitness.c.agent, fitness.c.key.is_(None)), order_by=_NEWEST_FIRST)
        ranked = select(fitness.c.number, fitness.c.key, place.label("place")).subquery()
        beyond = ranked.c.place > 2 * settings.plateau_window, ranked.c.key.is_(None) | (ranked.c.place > 1000)
        spare = fitness.c.number.in_(select(ranked.c.number).where(*beyond))
        sql.execute(delete(fitness).where(fitness.c.reported_at < old, spare))
        sql.execute(delete(decisions).where(decisions.c.decided_at < old, decisions.c.action == "wait"))
        sql.execute(
            delete(launches).where(
                launches.c.sent_at < old, launches.c.kind == "check", launches.c.outcome.is_not(None)
            )
        )
        crowded = select(constellations.c.agent).group_by("agent").having(func.count() > _MOST_CONSTELLATIONS)
        for agent in sql.scalars(crowded).all():
            times = select(constellations.c.seen_at).filter_by(agent=agent).order_by(constellations.c.seen_at.desc())
            oldest_kept = sql.scalar(times.offset(_MOST_CONSTELLATIONS - 1).limit(1))
            sql.execute(delete(constellations).filter_by(agent=agent).where(constellations.c.seen_at < oldest_kept))

    def _situation(self, sql: Connection, agent: Record) -> Situation:
        # By the broker's time, not ours: after a crash, reports can be delivered out of order.
        newest = select(fitness.c.fitness).filter_by(agent=agent.number).where(fitness.c.fitness.is_not(None))
        newest = newest.where(fitness.c.reported_at > agent.judged_from) if agent.judged_from else newest
        values = sql.scalars(newest.order_by(*_NEWEST_FIRST).limit(2 * self._settings.plateau_window)).all()
        usual_target = self._settings.target_fitness
        if usual_target <= 1 < max(values, default=0):  # it is meant for a share
            usual_target = math.inf
        today = select(func.count()).where(launches.c.agent == agent.number, launches.c.kind == "retrain")
        return Situation(
            fitness=list(values)[::-1],
            target=usual_target if agent.target is None else agent.target,
            new_constellations=list(
                sql.scalars(
                    select(constellations.c.id).filter_by(agent=agent.number, run_id=None).order_by("id").limit(1000)
                )
            ),
            since_launch=(now() - agent.launched_at).total_seconds(),
            since_end=(now() - agent.rested_from).total_seconds() if agent.rested_from else None,
            in_flight=store.in_flight(sql, agent),
            runs_today=sql.execute(today.where(launches.c.sent_at > now() - timedelta(days=1))).scalar_one(),
            fruitless=agent.fruitless,
        )

    def _retrain(self, tx: Transaction, agent: Record, decision: Decision, origin: Origin) -> None:
        champion, trigger = store.champion_of(tx.sql, agent), decision.reason
        run_id = f"{trigger.rpartition('_')[2]}-{uuid4().hex[:12]}"
        earlier = select(func.count()).where(launches.c.agent == agent.number, launches.c.kind == "retrain")
        fields = run_configs.retraining(
            trigger, run_configs.after(champion.recipe if champion else None, agent.training), self._settings
        ) | {
            "from_run": champion and champion.run_id,
            "gate_level": contests.next_level(tx.sql, agent),
            "seed": tx.sql.scalar(earlier),  # with the last one's seed, a try would repeat it exactly
            "trigger_reason": trigger,
        }
        store.launch(tx, agent, "retrain", run_id, fields, origin)
        tx.sql.execute(update(constellations).filter_by(agent=agent.number, run_id=None).values(run_id=run_id))
        store.change(tx.sql, agents, agent.number, launched_at=now())
        store.note(tx.sql, agent, decision, run_id)
        tx.after_commit(lambda: self._on_trigger(trigger))
