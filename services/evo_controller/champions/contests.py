"""Who is an agent's champion. A run becomes the champion only by passing the gate against the current one."""

from dataclasses import asdict, dataclass
from uuid import uuid4

from sqlalchemy import Connection, select, update

from evo_controller import store
from evo_controller.champions import canaries
from evo_controller.run_configs import metric_for_feedback
from evo_controller.store import Decision
from evo_controller.tables import Agent, ChallengerConfig, Contest, ContestStatus, Launch, contests, launches
from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.runs import GateRequest, RunRecord
from evomesh.core.clock import now
from evomesh.core.errors import Conflict
from evomesh.core.run_config import PROMPTING, RunConfig
from evomesh.core.run_metrics import METRICS, Metric
from evomesh.gate.paired import LEVEL, STARTING_MODEL, min_test_tasks
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.storage.rows import all_rows

# The champion is tested with these settings of its challenger.
_FROM_CHALLENGER = ("eval_tasks", "memory_budget_gb", "runner_wait", "reward_weights", "geometry_config")
_JUDGING = ("judge", "rubric", "judge_budget")


@dataclass(frozen=True)
class _TestConditions:
    """The conditions under which the champion is tested against a challenger."""

    metric: Metric
    horizon: int
    env_timeout: float
    max_repeats: int | None


def gate_level_of_try(try_number: int) -> float:
    """These levels add up to LEVEL, which therefore bounds the chance that any equally good challenger wins."""
    return LEVEL / (try_number * (try_number + 1))


def next_level(sql: Connection, agent: Agent) -> float:
    """A run on feedback is no try, since it is not tested at these levels."""
    gates = select(contests.c.gate).where(
        contests.c.agent == agent.number, contests.c.incumbent == agent.champion, contests.c.gate.is_not(None)
    )
    return gate_level_of_try(sum(gate.feedback is None for gate in sql.scalars(gates)) + 1)


def add_challenger(sql: Connection, agent: Agent, run: RunRecord) -> None:
    if store.find(sql, Contest, run_id=run.run_id):
        return
    facts = {
        "base_model": run.base_model,
        "metric": run.metric,
        "geometry_config": run.geometry_config,
        "descends_from": run.descends_from,
    }
    config = ChallengerConfig.load(run.config.model_dump() | facts)
    store.add(
        sql,
        Contest,
        agent=agent.number,
        run_id=run.run_id,
        config=config,
        correlation_id=run.correlation_id,
        status="pending",
    )


def prepare_contest(tx: Transaction, number: int) -> GateRequest | None:
    """Returns the request for the contest's verdict, or None if the contest is void or the champion is being tested."""
    contest = store.get(tx.sql, Contest, number)
    agent = store.get(tx.sql, Agent, contest.agent)
    champion = store.champion_of(tx.sql, agent)
    if contest.incumbent != agent.champion:  # the champion has changed, so a test of the old one is of no use
        contest = store.change(tx.sql, Contest, number, incumbent=agent.champion, incumbent_test=None)

    is_retraining = store.find(tx.sql, Launch, run_id=contest.run_id, kind="retrain") is not None
    conditions = _test_conditions(agent, contest.config, champion, is_retraining)
    objection = _lineage_blocker(tx.sql, agent, contest.config, champion)
    if objection is None and not is_retraining:
        objection = _metric_blocker(contest.config, champion, conditions.metric)
    if objection:
        void_contest(tx, number, objection)
        return None

    if _baseline_tested_champion(contest.config, champion, conditions):
        rival = None
    elif METRICS[conditions.metric].is_relative:
        reason = f"Its {conditions.metric} is against its own start, which is not the champion with its own limits."
        void_contest(tx, number, reason)
        return None
    elif contest.incumbent_test is None:
        _launch_champion_test(tx, agent, contest, champion, conditions)
        return None
    else:
        test = store.get_launch(tx.sql, contest.incumbent_test)
        if test.outcome is None:
            return None
        if test.outcome != "completed":
            void_contest(tx, number, f"The champion could not be tested. {test.error or 'The run was cancelled.'}")
            return None
        rival = test.run_id

    return GateRequest(
        run_id=contest.run_id,
        rival=rival,
        level=next_level(tx.sql, agent),
        metric=conditions.metric,
        rival_name="the champion" if champion else STARTING_MODEL,
    )


def _test_conditions(
    agent: Agent, challenger: ChallengerConfig, champion: Contest | None, is_retraining: bool
) -> _TestConditions:
    """A challenger may not cut the champion's turns or time, or change the metric. The operator's settings may."""
    if is_retraining:
        metric = challenger.metric or "success_rate"
        return _TestConditions(metric, challenger.horizon, challenger.env_timeout, challenger.max_repeats)
    current = champion.config if champion else RunConfig().model_copy(update=agent.training)
    own_metric = metric_for_feedback(current.metric) if challenger.learns_from_feedback else current.metric
    return _TestConditions(
        metric=own_metric or challenger.metric or "success_rate",
        horizon=max(challenger.horizon, current.horizon),
        env_timeout=max(challenger.env_timeout, current.env_timeout),
        max_repeats=challenger.max_repeats and current.max_repeats and max(challenger.max_repeats, current.max_repeats),
    )


def _lineage_blocker(
    sql: Connection, agent: Agent, challenger: ChallengerConfig, champion: Contest | None
) -> str | None:
    ancestors = {challenger.from_run, *challenger.descends_from} - {None}
    for undone in all_rows(sql, Contest, select(contests).filter_by(agent=agent.number, status="rolled_back")):
        # A run without steps has the same weights as the run that it resumed.
        same_weights = undone.config.resume_run if undone.config.steps == 0 else None
        if undone.run_id in ancestors or same_weights in ancestors:
            return f"It started from {undone.run_id}, which was rolled back."
    if challenger.learns_from_feedback and challenger.from_run != (champion and champion.run_id):
        return "It was tested on the feedback against its own start, which is not the champion."
    if champion and challenger.base_model != champion.config.base_model:
        return f"Its base model is {challenger.base_model}, and the champion's is {champion.config.base_model}."
    return None


def _metric_blocker(challenger: ChallengerConfig, champion: Contest | None, metric: Metric) -> str | None:
    if metric != challenger.metric and not all(
        METRICS[each].is_reward for each in (metric, challenger.metric or metric)
    ):
        return f"Its metric is {challenger.metric}, and the agent's is {metric}."
    if metric == "mean_reward" and champion and _reward_weights(challenger) != _reward_weights(champion.config):
        return "The agent is judged by its mean reward, and this run weighs the rewards otherwise."
    is_judged = metric in ("mean_reward", "win_rate")
    if (
        is_judged
        and champion
        and (challenger.judge, challenger.rubric) != (champion.config.judge, champion.config.rubric)
    ):
        return "Its judge or its rubric is not the champion's."
    return None


def _reward_weights(config: ChallengerConfig) -> tuple[object, object]:
    return config.reward_weights or None, config.geometry_config or None


def _baseline_tested_champion(
    challenger: ChallengerConfig, champion: Contest | None, conditions: _TestConditions
) -> bool:
    """Whether the challenger's test before training was a fair test of the champion, with the champion's own prompt."""
    if any(
        getattr(challenger, name) != getattr(conditions, name) for name in ("horizon", "env_timeout", "max_repeats")
    ):
        return False
    if champion is None:
        return challenger.from_run is None
    same_prompt = all(getattr(challenger, name) == getattr(champion.config, name) for name in PROMPTING)
    return challenger.from_run == champion.run_id and same_prompt


def _launch_champion_test(
    tx: Transaction, agent: Agent, contest: Contest, champion: Contest | None, conditions: _TestConditions
) -> None:
    """Tests the champion, or else the base model, on the challenger's tasks."""
    fields = asdict(conditions) | {
        "algorithm": "baseline",
        "tasks_from": contest.run_id,
        "from_run": champion.run_id if champion else None,
        "trigger_reason": f"challenged by {contest.run_id}",
    }
    # A champion's prompt and quantisation are inherited with its weights.
    copied = _FROM_CHALLENGER if champion else (*_FROM_CHALLENGER, *PROMPTING, "load_in_4bit")
    fields |= {name: getattr(contest.config, name) for name in (*copied, *(_JUDGING if contest.config.judge else ()))}
    run_id = f"champion-test-{uuid4().hex[:12]}"
    store.launch(tx, agent, "defence", run_id, fields, Origin(contest.correlation_id))
    store.change(tx.sql, Contest, contest.number, incumbent_test=run_id)


def decide_contest(tx: Transaction, number: int, gate: Gate) -> None:
    contest = store.get(tx.sql, Contest, number)
    agent = store.get(tx.sql, Agent, contest.agent)
    if contest.incumbent != agent.champion:  # a rollback came in between, so the contest is prepared again
        return
    wins_needed = min_test_tasks(gate.level)
    if gate.tasks < wins_needed and not gate.feedback:  # the challenger had no chance, so it does not use up a try
        void_contest(tx, number, f"It was tested on {gate.tasks} tasks, and must win {wins_needed}. Raise eval_tasks.")
        return
    champion_failures = round((1 - gate.baseline) * gate.tasks)
    if gate.metric == "success_rate" and champion_failures < wins_needed and not gate.feedback:
        hint = (
            f"The champion fails only {champion_failures}, and a challenger must win {wins_needed}: "
            "only more eval_tasks can help."
        )
        gate = gate.model_copy(update={"reason": f"{gate.reason} {hint}"})

    store.change(tx.sql, Contest, number, gate=gate)
    numbers = gate.model_dump(exclude={"reason", "overridden", "metric"}, exclude_none=True)
    passed = Decision("promote", "gate_passed", gate.reason, numbers)
    if not gate.passed:
        _refuse(tx, number, "lost", Decision("keep", "gate_failed", gate.reason, numbers))
    elif agent.improvement and agent.champion:
        canaries.start(tx, agent, contest, passed)
    elif gate.feedback:
        void_contest(tx, number, "A run on feedback is promoted only as a canary, and its agent's calls go unrecorded.")
    else:
        canaries.promote(tx, agent, contest, passed)


def void_contest(tx: Transaction, number: int, explanation: str) -> None:
    _refuse(tx, number, "void", Decision("keep", "not_judged", explanation))


def _refuse(tx: Transaction, number: int, status: ContestStatus, decision: Decision) -> None:
    contest = store.change(tx.sql, Contest, number, status=status, decided_at=now())
    canaries.announce(tx, store.get(tx.sql, Agent, contest.agent), contest, "refused", decision)
    canaries.cool_down_after(tx, contest, gained=False)


def roll_back(tx: Transaction, agent: Agent, *, to_base: bool) -> None:
    sql = tx.sql
    champion = store.champion_of(sql, agent)
    if champion is None:
        raise Conflict(f"{agent.environment} has no champion.")
    if champion.incumbent is None and not to_base:
        raise Conflict(
            f"{champion.run_id} is the first champion, so its repository would be left without weights. If that is "
            "meant, set to_base (--to-base)."
        )
    if store.canary_of(sql, agent):
        canaries.withdraw_on_request(tx, agent, "The champion that it was tried against is rolled back.")
    store.change(sql, Contest, champion.number, status="rolled_back")
    sql.execute(update(launches).filter_by(agent=agent.number, kind="retrain", outcome=None).values(to_cancel=True))
    decision = Decision("roll_back", "requested", "It was rolled back on request.")
    canaries.set_champion(tx, agent, champion.incumbent, "rolled_back")
    store.add_decision(sql, agent, decision, champion.run_id)
