"""Builds the controller's replies from its rows."""

from typing import TypeVar

from sqlalchemy import ColumnElement, Connection, func, select

from evo_controller import store
from evo_controller.champions.contests import next_level
from evo_controller.populations import evolution, findings
from evo_controller.tables import (
    Agent,
    AgentOwned,
    Contest,
    Fitness,
    Launch,
    Move,
    Population,
    StoredDecision,
    agents,
    contests,
    decisions,
    fitness,
    launches,
)
from evomesh.contracts.controller import (
    AgentInfo,
    AgentList,
    AgentsQuery,
    ChampionInfo,
    ChampionList,
    DecisionInfo,
    DecisionList,
    FitnessInfo,
    FitnessList,
    LineageMember,
    LineagePage,
    PopulationDetail,
    PopulationInfo,
    PopulationList,
)
from evomesh.contracts.runs import OPEN_STATES
from evomesh.infra.storage.rows import all_rows, table_of

R = TypeVar("R", bound=Agent | AgentOwned)

_LINEAGE_PAGE_SIZE = 200


def list_agents(sql: Connection, query: AgentsQuery) -> AgentList:
    conditions = [agents.c.improvement.is_not(None)] if query.improving else []
    found = [agent_info(sql, agent) for agent in _page(sql, Agent, query, *conditions)]
    return AgentList(agents=found, count=len(found))


def list_champions(sql: Connection, query: AgentsQuery) -> ChampionList:
    won = _page(sql, Contest, query, contests.c.status.in_(("won", "rolled_back")))
    found = [_champion_info(sql, contest) for contest in won]
    return ChampionList(champions=found, count=len(found))


def list_decisions(sql: Connection, query: AgentsQuery) -> DecisionList:
    # Bad settings need somebody's attention, though their action is to wait.
    conditions = [] if query.waits else [(decisions.c.action != "wait") | (decisions.c.reason == "bad_settings")]
    rows = _page(sql, StoredDecision, query, *conditions)
    found = [DecisionInfo.model_validate(_with_agent(sql, row)) for row in rows]
    return DecisionList(decisions=found, count=len(found))


def list_fitness(sql: Connection, query: AgentsQuery) -> FitnessList:
    found = [FitnessInfo.model_validate(_with_agent(sql, row)) for row in _page(sql, Fitness, query)]
    return FitnessList(fitness=found, count=len(found))


def list_populations(sql: Connection, query: AgentsQuery) -> PopulationList:
    found = [population_info(sql, population) for population in _page(sql, Population, query)]
    return PopulationList(populations=found, count=len(found))


def agent_info(sql: Connection, agent: Agent) -> AgentInfo:
    champion = store.champion_of(sql, agent)
    move = store.find(sql, Move, agent=agent.number)
    canary = store.canary_of(sql, agent)
    in_flight = store.in_flight(sql, agent)
    derived = {
        "canary": canary.canary if canary else None,
        "fitness": _latest_fitness(sql, agent),
        "in_flight": in_flight,
        "in_flight_is_population": bool(in_flight and store.find(sql, Population, population_id=in_flight)),
        "fruitless_runs": agent.fruitless,
        "next_gate_level": next_level(sql, agent),
        "champion": champion.run_id if champion else None,
        "repository_is_current": move is None,
        "repository_problem": move.problem if move else None,
    }
    return AgentInfo.model_validate(_columns(agent) | store.name_of(agent) | derived)


def population_info(sql: Connection, population: Population) -> PopulationInfo:
    fields = _with_agent(sql, population)
    fields["metric"] = population.config.metric or "success_rate"
    if population.status in OPEN_STATES:
        fields["result"] = None
    return PopulationInfo.model_validate(fields)


def population_detail(sql: Connection, population: Population) -> PopulationDetail:
    all_genes = {name: list(span) for name, span in population.config.gene_ranges.items()}
    members = evolution.all_members(sql, population)
    return PopulationDetail(
        **dict(population_info(sql, population)),
        config=population.config.model_copy(update={"genes": all_genes}),
        members=[evolution.as_member(launch) for launch in members if launch.generation == population.generation],
        tokens=evolution.tokens_spent(members),
        gene_effects=findings.gene_effects(members, population.config.gene_ranges),
        schedule=findings.schedule(population, members),
    )


def lineage(sql: Connection, page: LineagePage) -> list[LineageMember]:
    population = evolution.get(sql, page.population_id)
    query = select(launches).filter_by(population=population.number, kind="member").order_by(launches.c.number)
    members = []
    for launch in all_rows(sql, Launch, query.offset(page.skip).limit(_LINEAGE_PAGE_SIZE)):
        assert launch.generation
        members.append(LineageMember(**dict(evolution.as_member(launch)), generation=launch.generation))
    return members


def _champion_info(sql: Connection, contest: Contest) -> ChampionInfo:
    agent = store.get(sql, Agent, contest.agent)
    info = ChampionInfo(
        number=contest.number,
        **store.name_of(agent),
        run_id=contest.run_id,
        status="replaced" if contest.status == "won" else "rolled_back",
        gate=contest.gate,
        promoted_at=contest.decided_at,
        repository=None,
        repository_problem=None,
    )
    if agent.champion == contest.number:
        info.status = "champion"
        move = store.find(sql, Move, agent=agent.number)
        if move:
            info.repository_problem = move.problem
        else:
            info.repository = agent.repository
    return info


def _latest_fitness(sql: Connection, agent: Agent) -> float | None:
    changes = decisions.c.action.in_(("promote", "roll_back"))
    champion_since = sql.scalar(select(func.max(decisions.c.decided_at)).filter_by(agent=agent.number).where(changes))
    reports = select(fitness.c.fitness).filter_by(agent=agent.number).where(fitness.c.fitness.is_not(None))
    if champion_since:  # earlier reports are about another model
        reports = reports.where(fitness.c.reported_at > champion_since)
    latest: float | None = sql.scalar(reports.order_by(fitness.c.reported_at.desc()).limit(1))
    return latest


def _page(sql: Connection, row_type: type[R], query: AgentsQuery, *conditions: ColumnElement[bool]) -> list[R]:
    """The newest rows of the agents that the query names."""
    table = table_of(row_type)
    agent_number = table.c.number if table is agents else table.c.agent
    names = query.model_dump(include={"environment", "base_model"}, exclude_none=True)
    rows = select(table).where(agent_number.in_(select(agents.c.number).filter_by(**names)), *conditions)
    if query.before is not None:
        rows = rows.where(table.c.number < query.before)
    return all_rows(sql, row_type, rows.order_by(table.c.number.desc()).limit(query.limit))


def _with_agent(sql: Connection, row: AgentOwned) -> dict[str, object]:
    return _columns(row) | store.name_of(store.get(sql, Agent, row.agent))


def _columns(row: Agent | AgentOwned) -> dict[str, object]:
    """A reply model takes those that it has fields for."""
    return dict(row._asdict())  # type: ignore[union-attr]
