"""What a batch of episodes says: its metrics, and why nothing is learnt from it."""

from collections.abc import Sequence
from statistics import fmean, pstdev

from pydantic import BaseModel

from evomesh.core.statistics import student
from evomesh.rollout.rollout import Rollout

_EACH = "success_rate", "mean_reward", "episodes", "episode_errors", "reply_errors"
_STEPS_OF_ERRORS = 3
_NEVER_RIGHT = "The model never succeeds. Try warm_start, worked_examples, a system_prompt or a stronger base_model."
_UNFINISHED = {
    "baseline": "In the test before training, some replies of the starting model were unfinished, which is common. ",
    "step": "In training, some replies were unfinished. In the first such step, ",
    "final": "In the final test, some replies were unfinished. ",
}


def summarize(rollouts: Sequence[Rollout], *, each: bool = False) -> dict[str, float]:
    """The metrics of a batch in which at least one episode was scored, and maybe of `each` environment in it."""
    scored = [rollout for rollout in rollouts if rollout.reward is not None]
    rewards = [sum(rollout.turn_rewards) for rollout in scored]
    parts = sorted({part for rollout in scored for part in rollout.reward_parts})
    logprobs = [logprob for rollout in rollouts for turn in rollout.turns for logprob in turn.logprobs]
    metrics = {
        "mean_reward": fmean(rewards),
        "std_reward": pstdev(rewards),
        **{f"reward_{part}": fmean(rollout.reward_parts.get(part, 0.0) for rollout in scored) for part in parts},
        "success_rate": fmean(rollout.success for rollout in scored),
        "invalid_action_rate": fmean(rollout.ending == "invalid_action" for rollout in scored),
        "unfinished_reply_rate": _unfinished_rate(rollouts),
        "episodes": len(rollouts),
        "episode_errors": len(rollouts) - len(scored),
        "reply_errors": sum(rollout.cause == "reply" for rollout in rollouts),
        "episode_timeouts": sum(rollout.ending == "timeout" for rollout in rollouts),
        "sampled_tokens": len(logprobs),
        "entropy": -fmean(logprobs or [0]),  # estimated from the sampled tokens
    }
    for name in sorted({rollout.environment for rollout in rollouts}) if each else ():
        own = [rollout for rollout in rollouts if rollout.environment == name]
        found = summarize(own) if any(not one.is_lost for one in own) else dict.fromkeys(_EACH[2:4], float(len(own)))
        metrics |= {f"{metric}/{name}": found[metric] for metric in _EACH if metric in found}
    return metrics


def held_out_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """What a test reports beyond `summarize`: its loss, if that was measured, and the intervals of its means."""
    metrics = {}
    rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    losses = [rollout.metadata["loss"] for rollout in rollouts if rollout.metadata.get("loss") is not None]
    if losses:
        metrics["heldout_loss"] = fmean(losses)
    for name, values in (("mean_reward", rewards), ("heldout_loss", losses)):
        if interval := student(values):
            metrics[f"{name}_low"], metrics[f"{name}_high"] = interval
    return metrics


def _unfinished_rate(rollouts: Sequence[Rollout]) -> float:
    """The share of replies that were cut off, or whose reasoning never closed."""
    replies = sum(rollout.replies for rollout in rollouts)
    unfinished = sum(rollout.cut_off + rollout.unclosed for rollout in rollouts)
    return unfinished / replies if replies else 0.0


def unfinished_warning(rollouts: Sequence[Rollout], kind: str, max_new_tokens: int) -> tuple[str, str] | None:
    """The warning about a batch's unfinished replies: words that are the same for its kind, and then its figures."""
    replies = sum(rollout.replies for rollout in rollouts)
    cut_off = sum(rollout.cut_off for rollout in rollouts)
    unclosed = sum(rollout.unclosed for rollout in rollouts)
    if not cut_off and not unclosed:
        return None

    # An agent or an outside server may have set a lower limit of its own.
    at_our_limit = any(len(turn.sampled) >= max_new_tokens for rollout in rollouts for turn in rollout.turns)
    figures = []
    if cut_off:
        limit = f"max_new_tokens ({max_new_tokens})" if at_our_limit else "a limit on tokens"
        figures.append(f"{cut_off} of {replies} replies were cut off by {limit}.")
    if unclosed:
        figures.append(f"{unclosed} of {replies} replies ended with their reasoning still open.")

    unanswered = sum(rollout.ending == "unfinished" for rollout in rollouts)
    if unanswered:
        figures.append(f"To a scorer that is no answer, so {unanswered} of {len(rollouts)} episodes count as failures.")
    else:
        figures.append("Their episodes were rewarded as usual.")

    if cut_off:
        setting = "max_new_tokens" if at_our_limit else "max_new_tokens, or the agent's or the server's own limit"
        figures.append(f"If right replies need more room, raise {setting}.")
    if unclosed:
        figures.append("Imitating answers (warm_start) teaches a model to close its reasoning.")
    return _UNFINISHED[kind], " ".join(figures)


class ZeroVarianceStreak(BaseModel):
    """The latest steps in a row whose rewards gave nothing to learn from."""

    steps: int = 0
    episodes: int = 0
    successes: int = 0
    unparsed: int = 0
    cut_off: int = 0
    out_of_room: int = 0
    dropped: int = 0
    raised: int = 0  # the reply caused an error
    first_error: str | None = None

    def extend(self, rollouts: Sequence[Rollout]) -> None:
        self.steps += 1
        self.episodes += len(rollouts)
        for rollout in rollouts:
            self.successes += rollout.success
            self.unparsed += rollout.ending == "invalid_action"
            self.cut_off += bool(rollout.cut_off)
            self.out_of_room += rollout.ending in ("horizon", "context_full")
            self.dropped += rollout.is_lost
            if rollout.cause == "reply":
                self.raised += 1
                self.first_error = self.first_error or rollout.error

    @property
    def always_raises(self) -> bool:
        """Then the environment probably has a bug, and waiting for a signal is pointless."""
        return self.steps >= _STEPS_OF_ERRORS and 0 < self.raised == self.episodes - self.dropped

    def explain(self) -> str:
        causes = {
            f"{self.raised} ended in an error after a reply. The first: {self.first_error}": self.raised,
            "The tasks are too easy for more to be learnt.": self.successes,
            "Raise max_new_tokens.": self.cut_off,
            "Try warm_start, worked_examples or a stronger base_model.": self.unparsed,
            "Raise horizon, or use a model with a longer context.": self.out_of_room,
            "Look for the environment's errors in the worker's log.": self.dropped,
        }
        advice = max(causes, key=causes.__getitem__) if any(causes.values()) else _NEVER_RIGHT
        return (
            f"In the last {self.steps} steps there was no variance in rewards to learn from. Of {self.episodes} "
            f"episodes, {self.successes} succeeded, {self.unparsed} ended in an unparsed action, {self.cut_off} had a "
            f"reply cut off, {self.out_of_room} ran out of turns or context, and {self.dropped} were dropped after an "
            f"error. {advice}"
        )
