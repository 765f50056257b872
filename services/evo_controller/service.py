"""The controller: what it hears, what it is asked, and the loops that keep it going."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, get_args

from sqlalchemy import Connection, func, insert, select, update

from evo_controller import store, views
from evo_controller.champions import contests, repositories
from evo_controller.monitoring.monitor import FitnessMonitor
from evo_controller.monitoring.triggers import Trigger
from evo_controller.pmoves import routes
from evo_controller.pmoves.poller import Poller
from evo_controller.populations import evolution
from evo_controller.run_tracker import RunTracker
from evo_controller.tables import TIMERS, Record, agents, launches, unverified_completions
from evomesh.contracts.controller import (
    AgentRef,
    AgentsQuery,
    LineagePage,
    PopulationRef,
    RollbackRequest,
    WatchRequest,
)
from evomesh.contracts.events.evolution import EvolutionRequested
from evomesh.contracts.events.payloads import FitnessReported, TrainCancelled, TrainCompleted, TrainFailed
from evomesh.contracts.events.topics import CONTROLLER
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.runs import FINAL_STATES, RunIds
from evomesh.core.clock import now
from evomesh.core.errors import NotFound
from evomesh.core.settings import Settings
from evomesh.infra.messaging.mailbox import Event, Transaction
from evomesh.infra.service import controller_routes
from evomesh.infra.service.process import degraded
from evomesh.infra.service.service import Service

_FOLLOW_SECONDS = 1
_CONSIDER_SECONDS = 10


class Controller(Service):
    def __init__(self, settings: Settings) -> None:
        super().__init__(CONTROLLER, settings, Path(__file__).parent / "migrations", TIMERS)
        self._transact = self.mailbox.transact
        self._watcher = FitnessMonitor(settings, lambda trigger: self._triggers.labels(trigger).inc())
        self._follower = RunTracker(self, self._watcher, self._count_end)
        self._following = self.periodic(self._follower.follow, every=_FOLLOW_SECONDS)
        self.periodic(partial(repositories.move_repositories, self), every=_FOLLOW_SECONDS)
        self._has_considered_all = False
        self.periodic(self._consider, every=min(settings.poll_seconds, _CONSIDER_SECONDS))
        self.periodic(partial(repositories.notice_destination, self), every=_CONSIDER_SECONDS)
        self._poller = Poller(self, self._watcher)
        self.periodic(lambda: self.database.run(partial(self._watcher.prune, now())), every=3600)

        self.on(FitnessReported, lambda tx, event: tx.gather(self._on_fitness, event))
        self.on(EvolutionRequested, self._on_requested)
        self.on(TrainCompleted, self._on_completed)
        self.on(TrainFailed, self._on_end)
        self.on(TrainCancelled, self._on_end)
        self._answer_requests()
        self.api.get("/health")(self._healthz)
        self.api.include_router(controller_routes.router(self.rpc.answer))
        self.api.include_router(routes.router(self))

        self._triggers = self.metrics.counter("triggers", "Runs asked for.", reason=get_args(Trigger))
        self._ended = self.metrics.counter("triggered_runs_ended", "Runs followed to their end.", outcome=FINAL_STATES)
        self._in_flight = self.metrics.gauge("triggered_runs_in_flight", "Runs being followed.")
        self.metrics.before_scrape.append(self._count_in_flight)

    async def health(self) -> dict[str, Any]:
        health = degraded(await super().health(), self._poller.problem)
        return health | dict.fromkeys(("ok", "loop_running"), health["status"] != "unhealthy")

    async def evolve(self, request: EvolutionRequested) -> views.View:
        return await self._transact(
            lambda tx: views.population(tx.sql, self._accept(tx, request, Origin()), members=True)
        )

    def _answer_requests(self) -> None:
        add, read, write = self.rpc.add, self.database.run, self._transact
        for kind in views.LISTS:
            add(kind, AgentsQuery, partial(self._list, kind))
        add("watch", WatchRequest, lambda watch: read(partial(self._watch, watch)))
        add("unwatch", AgentRef, lambda ref: read(partial(self._unwatch, ref)))
        add("remove", AgentRef, lambda ref: read(partial(self._remove, ref)))
        add("rollback", RollbackRequest, lambda rollback: read(partial(self._roll_back, rollback)))
        add("needed", RunIds, lambda asked: read(lambda sql: store.needed(sql, asked.run_ids)))
        add("evolve", EvolutionRequested, self.evolve)
        add("lineage", LineagePage, lambda page: read(lambda sql: views.lineage(sql, page)))
        add("population", PopulationRef, lambda ref: read(partial(_population, ref)))
        add("cancel", PopulationRef, lambda ref: write(partial(self._cancel, ref)))

    async def _list(self, kind: str, query: AgentsQuery) -> views.View:
        return await self.database.run(partial(views.listing, kind, query))

    def _enrol(self, sql: Connection, environment: str, base_model: str | None) -> Record:
        return store.enrol(sql, environment, base_model or self.settings.base_model)

    def _known(self, sql: Connection, ref: AgentRef) -> Record:
        """An environment alone will do where it has one agent."""
        if agent := store.find_agent(sql, ref.environment, ref.base_model or self.settings.base_model):
            return agent
        others = sql.execute(select(agents).filter_by(environment=ref.environment)).all()
        if len(others) == 1 and not ref.base_model:
            return others[0]
        models = ", ".join(agent.base_model or "none" for agent in others)
        raise NotFound(
            f"There is no such agent in {ref.environment}." + f" Name its base_model: {models}." * bool(others)
        )

    def _watch(self, watch: WatchRequest, sql: Connection) -> views.View:
        return views.agent(sql, self._watcher.watch(sql, self._enrol(sql, watch.environment, watch.base_model), watch))

    def _unwatch(self, ref: AgentRef, sql: Connection) -> views.View:
        return views.agent(sql, store.change(sql, agents, self._known(sql, ref).number, every=None, next_check_at=None))

    def _remove(self, ref: AgentRef, sql: Connection) -> views.View:
        agent = self._known(sql, ref)
        view = views.agent(sql, agent)
        store.remove(sql, agent)
        return view

    def _roll_back(self, rollback: RollbackRequest, sql: Connection) -> views.View:
        contests.roll_back(sql, agent := self._known(sql, rollback), to_base=rollback.to_base)
        return views.agent(sql, store.row(sql, agents, agent.number))

    def _accept(self, tx: Transaction, request: EvolutionRequested, origin: Origin) -> Record:
        tx.after_commit(self._following.wake)
        return evolution.accept(
            tx, self._enrol(tx.sql, request.environment, request.base_model), request, origin, self.settings
        )

    def _cancel(self, ref: PopulationRef, tx: Transaction) -> views.View:
        tx.after_commit(self._following.wake)
        return views.population(tx.sql, evolution.cancel(tx, ref.population_id))

    def _on_requested(self, tx: Transaction, event: Event[EvolutionRequested]) -> None:
        self._accept(tx, event.payload, event.origin)

    def _on_fitness(self, tx: Transaction, events: list[Event[FitnessReported]]) -> None:
        by_agent = defaultdict[tuple[str, str | None], list[Event[FitnessReported]]](list)
        for event in events:
            by_agent[event.payload.environment, event.payload.base_model or self.settings.base_model].append(event)
        for name, reports in by_agent.items():
            while reports:
                reports = self._watcher.hear(tx, self._enrol(tx.sql, *name), reports)

    def _on_completed(self, tx: Transaction, event: Event[TrainCompleted]) -> None:
        """Someone else's run may challenge a champion, if its environment has an agent."""
        run_id = event.payload.training_run_id
        ours = tx.sql.scalar(select(launches.c.number).filter_by(run_id=run_id))
        if not ours and tx.sql.scalar(
            select(agents.c.number).filter_by(environment=event.payload.environment).limit(1)
        ):
            tx.sql.execute(insert(unverified_completions), {"run_id": run_id})
        self._on_end(tx, event)

    def _on_end(self, tx: Transaction, _: Event[Any]) -> None:
        tx.after_commit(self._following.wake)

    async def _consider(self) -> None:
        if not self._has_considered_all:  # the settings may have changed since the last start
            await self.database.run(lambda sql: sql.execute(update(agents).values(reconsider_at=now())))
            self._has_considered_all = True
        while await self._transact(self._watcher.consider_due):
            pass

    def _count_end(self, kind: str, outcome: str) -> None:
        if kind == "retrain":
            self._ended.labels(outcome).inc()

    async def _count_in_flight(self) -> None:
        count = select(func.count()).where(launches.c.outcome.is_(None), launches.c.kind == "retrain")
        self._in_flight.set(await self.database.run(lambda sql: sql.execute(count).scalar_one()))


def _population(ref: PopulationRef, sql: Connection) -> views.View:
    return views.population(sql, evolution.get(sql, ref.population_id), members=True)
