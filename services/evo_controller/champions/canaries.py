"""What becomes of a challenger that has passed the gate: it is promoted, at once or after its time as a canary."""

from evo_controller import store
from evo_controller.champions.repositories import queue_move
from evo_controller.store import Decision
from evo_controller.tables import Agent, Contest, Launch, MoveReason
from evomesh.contracts.events.feedback import ChallengerChanged, ChallengerState
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.traffic import CanaryInfo, LiveState, VersionInfo
from evomesh.core.clock import now
from evomesh.core.errors import Conflict
from evomesh.core.number_format import percent
from evomesh.gate.sequential import expected_rating, grown_share, weigh
from evomesh.infra.messaging.mailbox import Transaction

_MAX_FAILED_SHARE = 0.05
_MIN_FAILED_CALLS = 5


def set_champion(tx: Transaction, agent: Agent, contest: int | None, reason: MoveReason) -> None:
    """Store the decision after this. Reports from after the decision are shown as the new champion's fitness."""
    store.change(tx.sql, Agent, agent.number, champion=contest, fruitless=0)
    store.reset_fitness_history(tx.sql, agent.number)
    queue_move(tx.sql, agent, contest, reason)


def announce(tx: Transaction, agent: Agent, contest: Contest, status: ChallengerState, decision: Decision) -> None:
    """Stores the decision. For an agent that improves from feedback, it is an event too."""
    store.add_decision(tx.sql, agent, decision, contest.run_id)
    if agent.improvement:
        event = ChallengerChanged(
            environment=agent.environment,
            base_model=agent.base_model or None,
            training_run_id=contest.run_id,
            status=status,
            reason=decision.reason,
            explanation=decision.explanation,
            timestamp=now(),
        )
        tx.send(event, Origin(contest.correlation_id))


def cool_down_after(tx: Transaction, contest: Contest, *, gained: bool) -> None:
    """Only the controller's own runs start a cooldown. A user's experiment does not."""
    if store.find(tx.sql, Launch, run_id=contest.run_id):
        store.start_cooldown(tx.sql, contest.agent, gained=gained)


def promote(tx: Transaction, agent: Agent, contest: Contest, decision: Decision) -> None:
    store.change(tx.sql, Contest, contest.number, status="won", decided_at=now(), canary_since=None)
    set_champion(tx, agent, contest.number, "promoted")
    announce(tx, agent, contest, "promoted", decision)
    cool_down_after(tx, contest, gained=True)


def withdraw(tx: Transaction, agent: Agent, contest: Contest, decision: Decision) -> None:
    store.change(tx.sql, Contest, contest.number, status="withdrawn", decided_at=now(), canary_since=None)
    announce(tx, agent, contest, "withdrawn", decision)
    cool_down_after(tx, contest, gained=False)


def start(tx: Transaction, agent: Agent, contest: Contest, passed: Decision) -> None:
    """Its first share and its limits stay as they begin, since the test rests on them."""
    settings = agent.improvement
    assert settings
    canary = CanaryInfo(
        run_id=contest.run_id,
        share=settings.canary_share,
        max_episodes=settings.canary_episodes,
        days=min(settings.canary_days, settings.keep_days),
        expected_rating=expected_rating(store.latest_feedback_fitness(tx.sql, agent)),
    )
    store.change(tx.sql, Contest, contest.number, status="canary", canary=canary, canary_since=now())
    explanation = f"{passed.explanation} It gets {canary.share:.0%} of the episodes."
    announce(tx, agent, contest, "canary", Decision("canary", passed.reason, explanation, passed.numbers))


def follow(tx: Transaction, agent: Agent, contest: Contest, live: LiveState) -> None:
    """Reads the sequential test. A canary that waits for approval can still be withdrawn."""
    assert agent.improvement
    assert contest.canary
    assert contest.canary_since
    evidence = weigh(live.canary_ratings, contest.canary.first_share, contest.canary.expected_rating)
    progress = {
        "challenger": live.challenger,
        "champion": live.champion,
        "evidence_better": evidence.better,
        "evidence_worse": evidence.worse,
    }
    canary = contest.canary.model_copy(update=progress)
    if canary != contest.canary:
        store.change(tx.sql, Contest, contest.number, canary=canary)

    scores = _describe(canary)
    numbers = canary.model_dump(exclude={"run_id", "awaits_approval"})
    has_had_its_episodes = canary.challenger.episodes + canary.champion.episodes >= canary.max_episodes
    days = min(canary.days, agent.improvement.keep_days)  # a test that lost its first ratings would start afresh
    has_had_its_time = (now() - contest.canary_since).total_seconds() >= days * 86_400
    own = next((version for version in live.versions if version.run_id == canary.run_id), None)
    if own and own.failed_calls and _is_failing(own, is_over=has_had_its_episodes or has_had_its_time):
        explanation = f"It failed {own.failed_calls:,} calls, and answered {own.calls:,}. See the coordinator's log."
        withdraw(tx, agent, contest, Decision("withdraw", "canary_failing", explanation, numbers))
    elif evidence.worse >= 1:
        withdraw(tx, agent, contest, Decision("withdraw", "canary_worse", f"It is worse. {scores}", numbers))
    elif canary.awaits_approval:
        if not agent.improvement.approval:  # the operator has turned that off meanwhile
            approve(tx, agent)
    elif evidence.better >= 1:
        _succeed(tx, agent, contest, canary, Decision("promote", "canary_better", f"It is better. {scores}", numbers))
    elif has_had_its_episodes or has_had_its_time:
        reason = "canary_undecided" if has_had_its_episodes else "too_little_traffic"
        limit = f"{canary.max_episodes:,} rated episodes" if has_had_its_episodes else f"{days:g} days"
        explanation = f"After {limit} it is shown to be neither better nor worse. {scores}"
        if agent.improvement.if_undecided == "promote":
            _succeed(tx, agent, contest, canary, Decision("promote", reason, explanation, numbers))
        else:
            withdraw(tx, agent, contest, Decision("withdraw", reason, explanation, numbers))
    elif canary.grown_from is None and not (own and own.failed_calls):
        _grow(tx, agent, contest, canary, agent.improvement.canary_growth)


def _grow(tx: Transaction, agent: Agent, contest: Contest, canary: CanaryInfo, growth: float) -> None:
    share = grown_share(canary.share, growth, canary.challenger, canary.champion)
    if share == canary.share:
        return
    grown = canary.model_copy(update={"share": share, "grown_from": canary.share})
    store.change(tx.sql, Contest, contest.number, canary=grown)
    explanation = f"It is ahead, and now gets {share:.0%} of the episodes. {_describe(canary)}"
    numbers = grown.model_dump(exclude={"run_id", "awaits_approval"})
    announce(tx, agent, contest, "canary", Decision("canary", "canary_ahead", explanation, numbers))


def _is_failing(version: VersionInfo, *, is_over: bool) -> bool:
    """The champion answers in its place, so its ratings would not show that."""
    is_frequent = version.failed_calls >= _MAX_FAILED_SHARE * (version.calls + version.failed_calls)
    return is_frequent and (is_over or version.failed_calls >= _MIN_FAILED_CALLS)


def approve(tx: Transaction, agent: Agent) -> None:
    contest = _require_canary(tx, agent)
    assert contest.canary
    if not contest.canary.awaits_approval:
        raise Conflict(f"{contest.run_id} does not wait for approval: its test goes on.")
    promote(tx, agent, contest, Decision("promote", "approved", f"It is approved. {_describe(contest.canary)}"))


def withdraw_on_request(tx: Transaction, agent: Agent, explanation: str = "It was withdrawn on request.") -> None:
    withdraw(tx, agent, _require_canary(tx, agent), Decision("withdraw", "requested", explanation))


def _require_canary(tx: Transaction, agent: Agent) -> Contest:
    contest = store.canary_of(tx.sql, agent)
    if contest is None:
        raise Conflict(f"{agent.environment} has no canary.")
    return contest


def _succeed(tx: Transaction, agent: Agent, contest: Contest, canary: CanaryInfo, decision: Decision) -> None:
    assert agent.improvement
    if not agent.improvement.approval:
        promote(tx, agent, contest, decision)
        return
    store.change(tx.sql, Contest, contest.number, canary=canary.model_copy(update={"awaits_approval": True}))
    explanation = f"{decision.explanation} Its promotion waits for approval."
    announce(
        tx, agent, contest, "awaiting_approval", Decision("canary", decision.reason, explanation, decision.numbers)
    )


def _describe(canary: CanaryInfo) -> str:
    challenger, champion = (
        "no rated episode" if side.score is None else f"{percent(side.score)} in {side.episodes:,} rated episodes"
        for side in (canary.challenger, canary.champion)
    )
    return f"It has {challenger}, and the champion has {champion}."
