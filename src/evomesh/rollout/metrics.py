"""What a batch of episodes says: its metrics, and the warning about its unfinished replies."""

from collections.abc import Sequence
from statistics import fmean, pstdev

from evomesh.contracts.events.fields import Metrics
from evomesh.contracts.runs import BatchKind
from evomesh.core.run_metrics import METRICS
from evomesh.core.statistics import student, wilson
from evomesh.core.tasks import JUDGE
from evomesh.rollout.record import EpisodeRecord

_PER_ENVIRONMENT = ("success_rate", "mean_reward", "episodes", "episode_errors", "reply_errors")
_UNFINISHED_WARNINGS = {
    "baseline": "In the test before training, some replies of the starting model were unfinished, which is common. ",
    "teacher": "In the teacher's test, some of its replies were unfinished. ",
    "warm_start": "In the test after the warm start, some replies were unfinished. ",
    "step": "In training, some replies were unfinished. In the first such step, ",
    "final": "In the final test, some replies were unfinished. ",
}


def summarize(episodes: Sequence[EpisodeRecord], *, per_environment: bool = False) -> Metrics:
    """The metrics of a batch in which at least one episode was scored."""
    scored = [episode for episode in episodes if episode.reward is not None]
    rewards = [sum(episode.turn_rewards) for episode in scored]
    parts = sorted({part for episode in scored for part in episode.reward_parts})
    logprobs = [logprob for episode in episodes for turn in episode.turns for logprob in turn.logprobs]
    metrics = {
        "mean_reward": fmean(rewards),
        "std_reward": pstdev(rewards),
        **{f"reward_{part}": fmean(episode.reward_parts.get(part, 0.0) for episode in scored) for part in parts},
        "success_rate": fmean(episode.success for episode in scored),
        "invalid_action_rate": fmean(episode.ending == "invalid_action" for episode in scored),
        "unfinished_reply_rate": _unfinished_rate(episodes),
        "episodes": len(episodes),
        "episode_errors": len(episodes) - len(scored),
        "reply_errors": sum(episode.cause == "reply" for episode in episodes),
        "episode_timeouts": sum(episode.ending == "timeout" for episode in episodes),
        "sampled_tokens": len(logprobs),
        "entropy": -fmean(logprobs or [0]),  # estimated from the sampled tokens
    }
    judge_scores = [episode.metadata.get(JUDGE, {}).get("score") for episode in scored]
    if any(score is not None for score in judge_scores):
        metrics["judge_score"] = fmean(score for score in judge_scores if score is not None)
    if per_environment:
        for environment in sorted({episode.environment for episode in episodes}):
            own = [episode for episode in episodes if episode.environment == environment]
            metrics |= {f"{name}/{environment}": value for name, value in _environment_metrics(own).items()}
    return metrics


def _environment_metrics(episodes: Sequence[EpisodeRecord]) -> Metrics:
    if all(episode.is_lost for episode in episodes):
        return {"episodes": float(len(episodes)), "episode_errors": float(len(episodes))}
    metrics = summarize(episodes)
    return {name: metrics[name] for name in _PER_ENVIRONMENT}


def held_out_metrics(episodes: Sequence[EpisodeRecord]) -> Metrics:
    """What a test reports beyond `summarize`: the metrics that are no rewards, tokens, and intervals."""
    metrics = {}
    intervals = {"mean_reward": student([episode.reward for episode in episodes if episode.reward is not None])}
    for metric, info in METRICS.items():
        scores = [episode.metadata[metric] for episode in episodes if episode.metadata.get(metric) is not None]
        if scores and not info.is_reward:
            metrics[info.in_batch] = fmean(scores)
            intervals[info.in_batch] = wilson(fmean(scores), len(scores)) if info.is_relative else student(scores)
    if any(episode.prompt_tokens for episode in episodes):  # an outside server may report none
        metrics["prompt_tokens"] = fmean(episode.prompt_tokens for episode in episodes)
        metrics["completion_tokens"] = fmean(episode.completion_tokens for episode in episodes)
    for name, interval in intervals.items():
        if interval:
            metrics[f"{name}_low"], metrics[f"{name}_high"] = interval
    return metrics


def _unfinished_rate(episodes: Sequence[EpisodeRecord]) -> float:
    """The share of replies that were cut off, or whose reasoning never closed."""
    replies = sum(episode.replies for episode in episodes)
    unfinished = sum(episode.cut_off + episode.unclosed for episode in episodes)
    return unfinished / replies if replies else 0.0


def unfinished_warning(
    episodes: Sequence[EpisodeRecord], kind: BatchKind, max_new_tokens: int
) -> tuple[str, str] | None:
    """The warning about a batch's unfinished replies: a text that is the same for its kind, and then its figures."""
    replies = sum(episode.replies for episode in episodes)
    cut_off = sum(episode.cut_off for episode in episodes)
    unclosed = sum(episode.unclosed for episode in episodes)
    if not cut_off and not unclosed:
        return None

    # An agent or an outside server may have set a lower limit of its own.
    at_our_limit = any(len(turn.sampled) >= max_new_tokens for episode in episodes for turn in episode.turns)
    figures = []
    if cut_off:
        limit = f"max_new_tokens ({max_new_tokens})" if at_our_limit else "a limit on tokens"
        figures.append(f"{cut_off} of {replies} replies were cut off by {limit}.")
    if unclosed:
        figures.append(f"{unclosed} of {replies} replies ended with their reasoning still open.")

    unanswered = sum(episode.ending == "unfinished" for episode in episodes)
    if unanswered:
        figures.append(f"To a scorer that is no answer, so {unanswered} of {len(episodes)} episodes count as failures.")
    else:
        figures.append("Their episodes were rewarded as usual.")

    if cut_off:
        setting = "max_new_tokens" if at_our_limit else "max_new_tokens, or the agent's or the server's own limit"
        figures.append(f"If right replies need more room, raise {setting}.")
    if unclosed:
        figures.append("Imitating answers (warm_start) teaches a model to close its reasoning.")
    return _UNFINISHED_WARNINGS[kind], " ".join(figures)
