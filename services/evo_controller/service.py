"""The controller: the events that it consumes, the requests that it serves, and its periodic tasks."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

from sqlalchemy import Connection, select, update

from evo_controller import store, views
from evo_controller.champions import canaries, contests, repositories
from evo_controller.monitoring import live
from evo_controller.monitoring.monitor import FitnessMonitor
from evo_controller.pmoves import routes as pmoves_routes
from evo_controller.pmoves.poller import PacketPoller
from evo_controller.populations import evolution, intake
from evo_controller.run_tracker import RunTracker
from evo_controller.tables import TIMERS, Agent, Launch, Population, UnverifiedCompletion, agents
from evomesh.contracts import controller
from evomesh.contracts.controller import (
    AgentInfo,
    AgentRef,
    ImproveRequest,
    PopulationDetail,
    PopulationInfo,
    PopulationRef,
    RollbackRequest,
    WatchRequest,
)
from evomesh.contracts.events.evolution import EvolutionRequested
from evomesh.contracts.events.payloads import FitnessReported, TrainCancelled, TrainCompleted, TrainFailed
from evomesh.contracts.events.topics import CONTROLLER
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.method import Method, Reply, Request
from evomesh.core.clock import now
from evomesh.core.errors import NotFound
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings
from evomesh.core.validation import validate
from evomesh.infra.messaging.mailbox import Event, Transaction
from evomesh.infra.service.controller_routes import controller_router
from evomesh.infra.service.process import degraded
from evomesh.infra.service.service import Service
from evomesh.infra.storage.rows import all_rows

_POLL_SECONDS = 1
_CONSIDER_SECONDS = 10


class Controller(Service):
    def __init__(self, settings: Settings) -> None:
        super().__init__(CONTROLLER, settings, Path(__file__).parent / "migrations", TIMERS)
        self._monitor = FitnessMonitor(settings, self.metrics)
        self._has_considered_all = False

        self._tracking = self.periodic(RunTracker(self, self._monitor).poll, every=_POLL_SECONDS)
        self.periodic(live.LiveMonitor(self, self._monitor).poll, every=_POLL_SECONDS)
        self.periodic(partial(repositories.publish_moves, self), every=_POLL_SECONDS)
        self.periodic(self._consider_due_agents, every=min(settings.poll_seconds, _CONSIDER_SECONDS))
        self.periodic(partial(repositories.follow_destination, self), every=_CONSIDER_SECONDS)
        self._packet_poller = PacketPoller(self, self._monitor)
        self.periodic(partial(self.database.run, self._monitor.prune), every=3600)

        self.on(FitnessReported, self._on_fitness_reported)
        self.on(EvolutionRequested, self._on_evolution_requested)
        self.on(TrainCompleted, self._on_run_completed)
        self.on(TrainFailed, self._on_run_stopped)
        self.on(TrainCancelled, self._on_run_stopped)

        self._handlers: dict[str, Callable[[Transaction, Any], object]] = {}
        self._serve(controller.LIST_AGENTS, _reading(views.list_agents))
        self._serve(controller.LIST_CHAMPIONS, _reading(views.list_champions))
        self._serve(controller.LIST_DECISIONS, _reading(views.list_decisions))
        self._serve(controller.LIST_FITNESS, _reading(views.list_fitness))
        self._serve(controller.LIST_POPULATIONS, _reading(views.list_populations))
        self._serve(controller.GET_LINEAGE, _reading(views.lineage))
        self._serve(controller.GET_NEEDED_RUNS, lambda tx, request: store.needed_runs(tx.sql, request.run_ids))
        self._serve(controller.WATCH_AGENT, self._watch)
        self._serve(controller.UNWATCH_AGENT, self._unwatch)
        self._serve(controller.REMOVE_AGENT, self._remove)
        self._serve(controller.ROLL_BACK, self._roll_back)
        self._serve(controller.IMPROVE_AGENT, self._improve)
        self._serve(controller.STOP_IMPROVING, self._on_agent(live.turn_off))
        self._serve(controller.APPROVE_CANARY, self._on_agent(canaries.approve))
        self._serve(controller.WITHDRAW_CANARY, self._on_agent(canaries.withdraw_on_request))
        self._serve(controller.START_POPULATION, self._start_population)
        self._serve(controller.GET_POPULATION, self._get_population)
        self._serve(controller.CANCEL_POPULATION, self._cancel_population)

        self.api.get("/health")(self._healthz)
        self.api.include_router(controller_router(self._call))
        self.api.include_router(pmoves_routes.router(settings, self.database, self._call))

    async def health(self) -> dict[str, Any]:
        health = degraded(await super().health(), self._packet_poller.problem)
        is_up = health["status"] != "unhealthy"
        return health | {"ok": is_up, "loop_running": is_up}

    async def _consider_due_agents(self) -> None:
        if not self._has_considered_all:  # the settings may have changed since the last start
            await self.database.run(lambda sql: sql.execute(update(agents).values(reconsider_at=now())))
            self._has_considered_all = True
        more_are_due = True
        while more_are_due:
            more_are_due = await self.mailbox.transact(self._monitor.consider_due_agents)

    def _on_fitness_reported(self, tx: Transaction, event: Event[FitnessReported]) -> None:
        tx.gather(self._monitor.add_reports, event)

    def _on_evolution_requested(self, tx: Transaction, event: Event[EvolutionRequested]) -> None:
        self._accept_population(tx, event.payload, event.origin)

    def _on_run_completed(self, tx: Transaction, event: Event[TrainCompleted]) -> None:
        """Someone else's run may challenge a champion, if its environment has an agent."""
        run_id = event.payload.training_run_id
        has_agent = store.find(tx.sql, Agent, environment=event.payload.environment)
        if has_agent and not store.find(tx.sql, Launch, run_id=run_id):
            store.add(tx.sql, UnverifiedCompletion, run_id=run_id)
        tx.after_commit(self._tracking.wake)

    def _on_run_stopped(self, tx: Transaction, _: Event[TrainFailed] | Event[TrainCancelled]) -> None:
        tx.after_commit(self._tracking.wake)

    def _serve(self, method: Method[Request, Reply], handler: Callable[[Transaction, Request], Reply]) -> None:
        self._handlers[method.name] = handler
        self.rpc.handle(method, partial(self._call, method))

    async def _call(self, method: Method[Request, Reply], request: Request) -> Reply:
        """Handles a request in one transaction, whether it came over NATS or HTTP."""
        handler = self._handlers[method.name]
        return cast(Reply, await self.mailbox.transact(lambda tx: handler(tx, request)))

    def _watch(self, tx: Transaction, request: WatchRequest) -> AgentInfo:
        agent = store.get_or_add_agent(tx.sql, request.environment, request.base_model or self.settings.base_model)
        agent = store.change(
            tx.sql,
            Agent,
            agent.number,
            every=request.every,
            target=request.target,
            training=validate(RunConfig, request.training).model_dump(exclude_unset=True, exclude_none=True),
            next_check_at=now(),
            reconsider_at=now(),
            fruitless=0,  # new settings end the backoff
        )
        return views.agent_info(tx.sql, agent)

    def _unwatch(self, tx: Transaction, ref: AgentRef) -> AgentInfo:
        agent = self._get_agent(tx.sql, ref)
        agent = store.change(tx.sql, Agent, agent.number, every=None, next_check_at=None)
        return views.agent_info(tx.sql, agent)

    def _remove(self, tx: Transaction, ref: AgentRef) -> AgentInfo:
        agent = self._get_agent(tx.sql, ref)
        info = views.agent_info(tx.sql, agent)
        store.remove_agent(tx.sql, agent)
        return info

    def _roll_back(self, tx: Transaction, request: RollbackRequest) -> AgentInfo:
        serving = _serving_agent(tx.sql, request)
        agent = serving if serving and serving.improvement else self._get_agent(tx.sql, request)
        contests.roll_back(tx, agent, to_base=request.to_base)
        return views.agent_info(tx.sql, store.get(tx.sql, Agent, agent.number))

    def _improve(self, tx: Transaction, request: ImproveRequest) -> AgentInfo:
        base_model = request.base_model or self.settings.base_model
        agent = _serving_agent(tx.sql, request) or store.get_or_add_agent(tx.sql, request.environment, base_model)
        live.turn_on(tx, agent, request, self.settings)
        tx.after_commit(self._tracking.wake)
        return views.agent_info(tx.sql, store.get(tx.sql, Agent, agent.number))

    def _on_agent(self, act: Callable[[Transaction, Agent], None]) -> Callable[[Transaction, AgentRef], AgentInfo]:
        def handle(tx: Transaction, ref: AgentRef) -> AgentInfo:
            agent = _serving_agent(tx.sql, ref) or self._get_agent(tx.sql, ref)
            act(tx, agent)
            return views.agent_info(tx.sql, store.get(tx.sql, Agent, agent.number))

        return handle

    def _get_agent(self, sql: Connection, ref: AgentRef) -> Agent:
        """The base model may be left out if the environment has only one agent."""
        agent = store.find_agent(sql, ref.environment, ref.base_model or self.settings.base_model)
        if agent:
            return agent
        others = all_rows(sql, Agent, select(agents).filter_by(environment=ref.environment))
        if len(others) == 1 and not ref.base_model:
            return others[0]
        message = f"There is no such agent in {ref.environment}."
        if others:
            models = ", ".join(other.base_model or "none" for other in others)
            message += f" Name its base_model: {models}."
        raise NotFound(message)

    def _start_population(self, tx: Transaction, request: EvolutionRequested) -> PopulationDetail:
        return views.population_detail(tx.sql, self._accept_population(tx, request, Origin()))

    def _accept_population(self, tx: Transaction, request: EvolutionRequested, origin: Origin) -> Population:
        tx.after_commit(self._tracking.wake)
        return intake.accept(tx.sql, request, origin, self.settings)

    def _get_population(self, tx: Transaction, ref: PopulationRef) -> PopulationDetail:
        return views.population_detail(tx.sql, evolution.get(tx.sql, ref.population_id))

    def _cancel_population(self, tx: Transaction, ref: PopulationRef) -> PopulationInfo:
        tx.after_commit(self._tracking.wake)
        return views.population_info(tx.sql, evolution.cancel(tx, ref.population_id))


def _serving_agent(sql: Connection, ref: AgentRef) -> Agent | None:
    """If no base model is named: the environment's agent whose calls are recorded, or else one with a champion."""
    if ref.base_model:
        return None
    found = all_rows(sql, Agent, select(agents).filter_by(environment=ref.environment).order_by("number"))
    return next(
        chain((agent for agent in found if agent.improvement), (agent for agent in found if agent.champion)), None
    )


def _reading(view: Callable[[Connection, Request], Reply]) -> Callable[[Transaction, Request], Reply]:
    return lambda tx, request: view(tx.sql, request)
