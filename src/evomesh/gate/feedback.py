"""The gate of a run on feedback: it must win on the held-out feedback, and must not lose on the fixed test tasks."""

from collections.abc import Sequence

from evomesh.contracts.events.fields import Metrics
from evomesh.contracts.events.payloads import FeedbackTest, Gate
from evomesh.core.number_format import p_value_text, percent
from evomesh.core.run_metrics import METRICS, Metric, score_text
from evomesh.gate.paired import paired_test, permutation_test

# For a win and for a loss. A few hundred ratings can show no more, and only the canary's test promotes such a run.
SCREENING_LEVEL = 0.2

# In nats a token. Learning anything new moves the held-out loss a little, and a paired test would see even that.
_TOLERATED_RISE = 0.05
_PREFIX = "feedback_"


def ranking_test(
    episodes: Sequence[str], ratings: Sequence[float], before: Sequence[float], after: Sequence[float]
) -> FeedbackTest:
    """Compare two models by how often they find the better rated of two examples the likelier one (the AUC).

    The pairs are not independent, so the test is on each episode's jackknife pseudo-value, as in DeLong's test.
    """
    import numpy as np  # the base install lacks it

    def orders(values: Sequence[float]) -> "np.ndarray":
        values_N = np.array(values).round(5)
        return (values_N[:, None] > values_N).astype(np.int8) - (values_N[:, None] < values_N)

    right_NN = orders(ratings)
    pairs_N = np.abs(right_NN).sum(1)
    pairs = pairs_N.sum()
    names, episode_N = np.unique(episodes, return_inverse=True)
    if not pairs:
        return FeedbackTest(before=0.5, after=0.5, episodes=len(names), p_value=1.0)
    before_N, after_N = (((right_NN * orders(scores)).sum(1) + pairs_N) / 2 for scores in (before, after))

    gain = (after_N - before_N).sum() / pairs
    influence_E = np.bincount(episode_N, 2 * (after_N - before_N - gain * pairs_N) / pairs)
    pseudo_values = (gain + len(names) * influence_E).round(9).tolist()
    return FeedbackTest(
        before=float(before_N.sum() / pairs),
        after=float(after_N.sum() / pairs),
        episodes=len(names),
        p_value=permutation_test([value for value in pseudo_values if value]),
    )


def as_metrics(test: FeedbackTest) -> Metrics:
    return {_PREFIX + name: value for name, value in test.model_dump().items()}


def feedback_metrics(metrics: Metrics) -> Metrics:
    return {name: value for name, value in metrics.items() if name.startswith(_PREFIX)}


def forgetting_test(before: Sequence[float], after: Sequence[float], metric: Metric) -> float:
    """The p-value for a loss on the fixed test tasks."""
    tolerated = [score + _TOLERATED_RISE for score in before] if metric == "loss" else before
    return paired_test(after, tolerated, metric=metric).p_value


def with_feedback(fixed: Gate, p_value_of_loss: float, metrics: Metrics) -> Gate:
    """`fixed` compares the models on the fixed test tasks, and `metrics` hold the test on the feedback."""
    test = FeedbackTest.model_validate({name: metrics[_PREFIX + name] for name in FeedbackTest.model_fields})
    has_won = test.p_value <= SCREENING_LEVEL
    has_lost = p_value_of_loss <= SCREENING_LEVEL
    before, after = (score_text(fixed.metric, score, fixed.tasks) for score in (fixed.baseline, fixed.trained))
    reason = (
        f"On {test.episodes:,} held-out episodes, the share of pairs of rated replies that it ranks rightly went from "
        f"{percent(test.before)} to {percent(test.after)}: {'better' if has_won else 'not shown to be better'} at the "
        f"{SCREENING_LEVEL:.0%} level ({p_value_text(test.p_value)}). On {fixed.tasks:,} fixed test tasks, the "
        f"{METRICS[fixed.metric].title.lower()} went from {before} to {after}"
    )
    reason += f", which is a loss ({p_value_text(p_value_of_loss)})." if has_lost else "."
    passed = has_won and not has_lost
    return fixed.model_copy(update={"passed": passed, "level": SCREENING_LEVEL, "reason": reason, "feedback": test})
