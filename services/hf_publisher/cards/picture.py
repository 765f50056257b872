"""A run in one picture: its metric by step, and on the test tasks before and after."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from math import ceil

from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.runs import Batch, RunRecord
from evomesh.core.batching import batched
from evomesh.core.run_metrics import METRICS, Metric, score_text
from evomesh.core.statistics import wilson
from hf_publisher.cards.svg import BLUE, GREY, ORANGE, Panel, document

_MOST_POINTS = 100
_CURVE = Panel(left=52, top=44, width=380, height=190)
_BARS = Panel(left=500, top=44, width=220, height=190)

_Point = tuple[int, float, float]  # a step, its score, and how many episodes that is the mean of


class _Axis:
    """From 0 to 100% for a success rate. Otherwise it reaches from 0 to the scores."""

    def __init__(self, metric: Metric, scores: Iterable[float]) -> None:
        self.metric = metric
        reached = [0.0, 1.0] if metric == "success_rate" else [0.0, *scores]
        self._low = min(reached)
        self._span = max(reached) - self._low or 1.0
        self.labels = [score_text(metric, self._low + share * self._span, tasks=2) for share in (0, 0.5, 1)]

    def height(self, score: float) -> float:
        return (score - self._low) / self._span


def draw(steps: Sequence[Batch], gate: Gate, run: RunRecord) -> str:
    parts = [*_learning_curve(steps, run, gate.metric), *_bars(gate, run)]
    if gate.metric == "success_rate":
        parts.append(_CURVE.text(0, 0, "Bands and whiskers are 95% intervals.", "start", below=44))
    return document(740, 290, parts)


def _learning_curve(steps: Sequence[Batch], run: RunRecord, metric: Metric) -> list[str]:
    names = METRICS[metric]
    played = [
        (one.step, one.metrics[names.in_batch], one.episodes - one.metrics["episode_errors"])
        for one in steps
        if one.episodes and names.in_batch in one.metrics
    ]
    on_validation = f"validation_{metric}"
    validated = [(one.step, one.metrics[on_validation]) for one in steps if on_validation in one.metrics]
    if not (played or validated):
        return _ancestors_curve(run, metric)

    last = steps[-1].step
    if played and validated:
        title = f"{names.title} in training (blue) and on validation tasks (orange)"
    else:
        title = f"{names.title} {'in training' if played else 'on validation tasks'}, by step"
    axis = _Axis(metric, (point[1] for point in (*played, *validated)))
    parts = [*_CURVE.frame(title, axis.labels), *_ticks(last)]
    if played:
        parts += _mean_line(played, last, axis)
    if validated:
        points = [(step / last, axis.height(score)) for step, score in validated]
        parts.append(_CURVE.line(points, ORANGE))
        parts += [_CURVE.dot(x, y, ORANGE) for x, y in points[:: ceil(len(points) / _MOST_POINTS)]]
    if run.setup and run.setup.best_step is not None:
        x = run.setup.best_step / last
        parts.append(_CURVE.line([(x, 0), (x, 1)], GREY, width=1))
        offset, anchor = (-0.01, "end") if x > 0.5 else (0.01, "start")
        parts.append(_CURVE.text(x + offset, 0, f"best: step {run.setup.best_step}", anchor, below=-6))
    return parts


def _ancestors_curve(run: RunRecord, metric: Metric) -> list[str]:
    name = METRICS[metric].title.lower()
    ends = list(accumulate(ancestor.steps for ancestor in run.ancestry))
    points = [(end, one.score, one.tasks) for end, one in zip(ends, run.ancestry, strict=True) if one.metric == metric]
    if not points:
        return [_CURVE.text(0.5, 0.5, f"The {name} was not measured during training.")]
    last = max(ends[-1], 1)
    axis = _Axis(metric, (score for _, score, _ in points))
    title = f"Its ancestors' {name} on {run.ancestry[-1].split} tasks, by step"
    return [*_CURVE.frame(title, axis.labels), *_ticks(last), *_mean_line(points, last, axis)]


def _ticks(last: int) -> list[str]:
    return [_CURVE.text(step / last, 0, str(step), below=18) for step in sorted({0, last // 2, last})]


def _mean_line(steps: Sequence[_Point], last: int, axis: _Axis) -> list[str]:
    """A success rate gets a band."""
    points = []
    for group in batched(steps, ceil(len(steps) / _MOST_POINTS)):
        scored = sum(episodes for _, _, episodes in group)
        mean = sum(score * episodes for _, score, episodes in group) / scored
        points.append((group[-1][0] / last, mean, scored))
    line = _CURVE.line([(x, axis.height(mean)) for x, mean, _ in points], BLUE)
    if axis.metric != "success_rate":
        return [line]
    intervals = [(x, *wilson(rate, scored)) for x, rate, scored in points]
    band = [(x, high) for x, _, high in intervals] + [(x, low) for x, low, _ in reversed(intervals)]
    return [_CURVE.area(band, BLUE, opacity=0.18), line]


def _bars(gate: Gate, run: RunRecord) -> list[str]:
    bars = [("Before", gate.baseline, gate.tasks, GREY), ("After", gate.trained, gate.tasks, BLUE)]
    if run.breakdown and gate.metric == "success_rate":
        bars.insert(0, ("Trivial guess", run.breakdown.trivial_success_rate, run.breakdown.tasks, GREY))
    axis = _Axis(gate.metric, (gate.baseline, gate.trained))
    parts = _BARS.frame(f"{METRICS[gate.metric].title} on {gate.tasks:,} test tasks", axis.labels)
    half = 0.3 / len(bars)  # of a bar's width
    foot = axis.height(0)
    for index, (name, score, tasks, colour) in enumerate(bars):
        x = (index + 0.5) / len(bars)
        top = axis.height(score)
        parts += [
            _BARS.area([(x - half, foot), (x - half, top), (x + half, top), (x + half, foot)], colour, opacity=0.7),
            _BARS.text(x, 0, name, below=18),
            _BARS.text(x, 0, score_text(gate.metric, score, tasks), below=34),
        ]
        if gate.metric == "success_rate":
            low, high = wilson(score, max(tasks, 1))
            parts.append(_BARS.line([(x, low), (x, high)], "#222"))
            parts += [_BARS.line([(x - 0.04, end), (x + 0.04, end)], "#222") for end in (low, high)]
    return parts
