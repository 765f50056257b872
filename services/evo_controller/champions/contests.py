"""Who is an agent's champion. A run becomes it only by passing the gate against the present one."""

from functools import partial
from typing import Any
from uuid import uuid4

from sqlalchemy import Connection, func, insert, select, update

from evo_controller import store
from evo_controller.monitoring.triggers import Decision
from evo_controller.tables import Record, agents, contests, launches, moves
from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.runs import GateRequest, RunRecord
from evomesh.core.clock import now
from evomesh.core.errors import Conflict
from evomesh.core.run_config import PROMPTING, RunConfig
from evomesh.core.run_metrics import Metric
from evomesh.gate.paired import LEVEL, STARTING_MODEL, fewest_tasks
from evomesh.infra.messaging.mailbox import Transaction

_OF_THE_REWARD = "reward_weights", "geometry_config"


def level_of(try_number: int) -> float:
    """These add up to LEVEL, which so bounds the chance that any of a champion's equal challengers wins."""
    return LEVEL / (try_number * (try_number + 1))


def next_level(sql: Connection, agent: Record) -> float:
    tried = contests.c.agent == agent.number, contests.c.incumbent == agent.champion, contests.c.gate.is_not(None)
    return level_of(sql.execute(select(func.count()).where(*tried)).scalar_one() + 1)


def enter(sql: Connection, agent: Record, run: RunRecord) -> None:
    if sql.scalar(select(contests.c.number).filter_by(run_id=run.run_id)) is None:
        entry = {
            "run_id": run.run_id,
            "recipe": run.recipe.model_dump()
            | {
                "base_model": run.base_model,
                "metric": run.metric,
                "geometry_config": run.geometry_config,
                "descends_from": run.descends_from,
            },
            "correlation_id": run.correlation_id,
        }
        sql.execute(insert(contests).values(agent=agent.number, status="pending", **entry))


def arrange(tx: Transaction, number: int) -> GateRequest | None:
    """The match that decides a contest, once the present champion has been tested on its tasks."""
    contest = store.row(tx.sql, contests, number)
    agent, recipe = store.row(tx.sql, agents, contest.agent), _recipe_of(contest)
    champion, level = store.champion_of(tx.sql, agent), next_level(tx.sql, agent)
    defender = champion and champion.run_id
    if contest.incumbent != agent.champion:  # it has changed since
        contest = store.change(tx.sql, contests, number, incumbent=agent.champion, defence=None)
    if why := _unfit(tx.sql, agent, recipe, champion):
        annul(tx, number, why)
        return None
    # A champion defends itself under its own prompt, and no challenger may cut its turns. The operator may.
    same_prompt = champion is None or all(recipe[name] == _recipe_of(champion)[name] for name in PROMPTING)
    retrained = tx.sql.scalar(select(launches.c.kind).filter_by(run_id=contest.run_id)) == "retrain"
    usual = _recipe_of(champion) if champion else RunConfig().model_dump() | agent.training
    terms = {name: recipe[name] if retrained else max(recipe[name], usual[name]) for name in ("horizon", "env_timeout")}
    metric: Metric = (None if retrained else usual["metric"]) or recipe["metric"] or "success_rate"
    if metric != recipe["metric"] and "loss" in (metric, recipe["metric"]):
        annul(tx, number, f"Its metric is {recipe['metric']}, and the agent's is {metric}.")
        return None
    has_own_reward = any((recipe.get(name) or None) != (usual.get(name) or None) for name in _OF_THE_REWARD)
    if metric == "mean_reward" and champion and not retrained and has_own_reward:
        annul(tx, number, "The agent is judged by its mean reward, and this run weighs the rewards otherwise.")
        return None
    match = partial(
        GateRequest,
        run_id=contest.run_id,
        level=level,
        metric=metric,
        rival_name="the champion" if champion else STARTING_MODEL,
    )
    if recipe["from_run"] == defender and same_prompt and terms.items() <= recipe.items():
        return match(rival=None)
    if contest.defence is None:
        names = ("eval_tasks", "memory_budget_gb", "runner_wait", "reward_weights", *(() if champion else PROMPTING))
        fields = {name: recipe[name] for name in names} | terms | {"algorithm": "baseline", "from_run": defender}
        fields |= {"tasks_from": contest.run_id, "metric": metric, "geometry_config": recipe.get("geometry_config")}
        run_id, origin = f"defence-{uuid4().hex[:12]}", Origin(contest.correlation_id)
        store.launch(
            tx, agent, "defence", run_id, fields | {"trigger_reason": f"challenged by {contest.run_id}"}, origin
        )
        store.change(tx.sql, contests, number, defence=run_id)
        return None
    defence = tx.sql.execute(select(launches).filter_by(run_id=contest.defence)).one()
    if defence.outcome == "completed":
        return match(rival=contest.defence)
    if defence.outcome:
        annul(tx, number, f"The champion could not be tested. {defence.error or 'The run was cancelled.'}")
    return None


def _recipe_of(contest: Record) -> dict[str, Any]:
    """One that an earlier version stored lacks the newer settings."""
    return RunConfig().model_dump() | dict(contest.recipe)


def _unfit(sql: Connection, agent: Record, recipe: dict[str, Any], champion: Record | None) -> str | None:
    ancestors = {recipe["from_run"], *recipe.get("descends_from", ())}
    for undone in sql.execute(select(contests).filter_by(agent=agent.number, status="rolled_back")):
        # A run without steps has the very weights of the run that it resumed.
        same_weights = None if undone.recipe["steps"] else undone.recipe["resume_run"]
        if undone.run_id in ancestors or (same_weights and same_weights in ancestors):
            return f"It started from {undone.run_id}, which was rolled back."
    if champion and recipe["base_model"] != champion.recipe["base_model"]:
        return f"Its base model is {recipe['base_model']}, and the champion's is {champion.recipe['base_model']}."
    return None


def decide(tx: Transaction, number: int, gate: Gate) -> None:
    contest = store.row(tx.sql, contests, number)
    agent = store.row(tx.sql, agents, contest.agent)
    if contest.incumbent != agent.champion:  # a rollback came between, so it is arranged again
        return
    fewest = fewest_tasks(gate.level)
    if gate.tasks < fewest:  # it had no chance, so it does not use up a try
        annul(tx, number, f"It was tested on {gate.tasks} tasks, and must win {fewest}. Raise eval_tasks.")
        return
    failed = round((1 - gate.baseline) * gate.tasks)
    if gate.metric == "success_rate" and failed < fewest:
        hint = f" The champion fails only {failed}, and a challenger must win {fewest}: only more eval_tasks can help."
        gate = gate.model_copy(update={"reason": gate.reason + hint})
    status = "won" if gate.passed else "lost"
    store.change(tx.sql, contests, number, status=status, gate=gate.model_dump(), decided_at=now())
    numbers = gate.model_dump(exclude={"reason", "overridden", "metric"}, exclude_none=True)
    decision = (
        Decision("promote", "gate_passed", gate.reason, numbers)
        if gate.passed
        else Decision("keep", "gate_failed", gate.reason, numbers)
    )
    store.note(tx.sql, agent, decision, contest.run_id)
    if gate.passed:
        _crown(tx.sql, agent, number, "promoted")
    _end(tx.sql, contest, gained=gate.passed)


def annul(tx: Transaction, number: int, why: str) -> None:
    contest = store.change(tx.sql, contests, number, status="void", decided_at=now())
    store.note(
        tx.sql, store.row(tx.sql, agents, contest.agent), Decision("keep", "not_judged", why, {}), contest.run_id
    )
    _end(tx.sql, contest, gained=False)


def roll_back(sql: Connection, agent: Record, *, to_base: bool) -> None:
    if (champion := store.champion_of(sql, agent)) is None:
        raise Conflict(f"{agent.environment} has no champion.")
    if champion.incumbent is None and not to_base:
        raise Conflict(
            f"{champion.run_id} is the first champion, so its repository would be left without weights. If that is "
            "meant, set to_base (--to-base)."
        )
    store.change(sql, contests, champion.number, status="rolled_back")
    sql.execute(update(launches).filter_by(agent=agent.number, kind="retrain", outcome=None).values(unwanted=True))
    store.note(sql, agent, Decision("roll_back", "requested", "It was rolled back on request.", {}), champion.run_id)
    _crown(sql, agent, champion.incumbent, "rolled_back")


def order_move(sql: Connection, agent: Record, contest: int | None, reason: str) -> None:
    sql.execute(update(moves).filter_by(agent=agent.number).values(not_before=now()))  # one that has failed gives way
    sql.execute(
        insert(moves).values(agent=agent.number, job=str(uuid4()), contest=contest, reason=reason, not_before=now())
    )


def _crown(sql: Connection, agent: Record, contest: int | None, reason: str) -> None:
    store.change(sql, agents, agent.number, champion=contest, judged_from=now(), fruitless=0, reconsider_at=now())
    order_move(sql, agent, contest, reason)


def _end(sql: Connection, contest: Record, *, gained: bool) -> None:
    """Someone's own experiment is no reason to rest."""
    if sql.scalar(select(launches.c.number).filter_by(run_id=contest.run_id)):
        store.rest(sql, contest.agent, gained=gained)
