"""A run in one picture: its metric by step, and on the test tasks before and after."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from math import ceil
from typing import NamedTuple

from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.runs import Batch, RunRecord
from evomesh.core.batching import batched
from evomesh.core.run_metrics import METRICS, Metric, is_share, score_text
from evomesh.core.statistics import wilson
from hf_publisher.cards.svg import BLUE, GREY, ORANGE, Panel, document

_MAX_POINTS = 100
_CURVE = Panel(left=52, top=44, width=380, height=190)
_BARS = Panel(left=500, top=44, width=220, height=190)


class _Point(NamedTuple):
    step: int
    score: float
    episodes: float  # how many the score is the mean of


class _Axis:
    """From 0 to 100% for a share. Otherwise it covers 0 and all of the scores."""

    def __init__(self, metric: Metric, scores: Iterable[float]) -> None:
        self.metric = metric
        covered = [0.0, 1.0] if is_share(metric) else [0.0, *scores]
        self._low = min(covered)
        self._span = max(covered) - self._low or 1.0
        self.labels = [score_text(metric, self._low + share * self._span, tasks=2) for share in (0, 0.5, 1)]

    def height(self, score: float) -> float:
        return (score - self._low) / self._span


def draw(batches: Sequence[Batch], gate: Gate, run: RunRecord) -> str:
    steps = [batch for batch in batches if batch.kind == "step"]
    parts = [*_learning_curve(steps, run, gate.metric), *_bars(gate, run)]
    if gate.metric == "success_rate":
        parts.append(_CURVE.text(0, 0, "Bands and whiskers are 95% intervals.", "start", below=44))
    return document(740, 290, parts)


def _learning_curve(steps: Sequence[Batch], run: RunRecord, metric: Metric) -> list[str]:
    names = METRICS[metric]
    training = [
        _Point(batch.step, batch.metrics[names.in_batch], batch.episodes - batch.metrics["episode_errors"])
        for batch in steps
        if batch.episodes and names.in_batch in batch.metrics
    ]
    validation_key = f"validation_{metric}"
    validation = {batch.step: batch.metrics[validation_key] for batch in steps if validation_key in batch.metrics}
    if not training and not validation:
        return _ancestors_curve(run, metric)

    last_step = steps[-1].step
    if training and validation:
        title = f"{names.title} in training (blue) and on validation tasks (orange)"
    elif training:
        title = f"{names.title} in training, by step"
    else:
        title = f"{names.title} on validation tasks, by step"
    axis = _Axis(metric, [point.score for point in training] + list(validation.values()))
    parts = [*_CURVE.frame(title, axis.labels), *_ticks(last_step)]
    if training:
        parts += _mean_line(training, last_step, axis)
    if validation:
        points = [(step / last_step, axis.height(score)) for step, score in validation.items()]
        parts.append(_CURVE.line(points, ORANGE))
        stride = ceil(len(points) / _MAX_POINTS)
        parts += [_CURVE.dot(x, y, ORANGE) for x, y in points[::stride]]
    if run.setup and run.setup.best_step is not None:
        x = run.setup.best_step / last_step
        parts.append(_CURVE.line([(x, 0), (x, 1)], GREY, width=1))
        offset, anchor = (-0.01, "end") if x > 0.5 else (0.01, "start")
        parts.append(_CURVE.text(x + offset, 0, f"best: step {run.setup.best_step}", anchor, below=-6))
    return parts


def _ancestors_curve(run: RunRecord, metric: Metric) -> list[str]:
    name = METRICS[metric].title.lower()
    ends = list(accumulate(ancestor.steps for ancestor in run.ancestry))
    points = [
        _Point(end, ancestor.score, ancestor.tasks)
        for end, ancestor in zip(ends, run.ancestry, strict=True)
        if ancestor.metric == metric
    ]
    if not points:
        return [_CURVE.text(0.5, 0.5, f"The {name} was not measured during training.")]
    last_step = max(ends[-1], 1)
    axis = _Axis(metric, (point.score for point in points))
    title = f"Its ancestors' {name} on {run.ancestry[-1].split} tasks, by step"
    return [*_CURVE.frame(title, axis.labels), *_ticks(last_step), *_mean_line(points, last_step, axis)]


def _ticks(last_step: int) -> list[str]:
    return [_CURVE.text(step / last_step, 0, str(step), below=18) for step in sorted({0, last_step // 2, last_step})]


def _mean_line(steps: Sequence[_Point], last_step: int, axis: _Axis) -> list[str]:
    """Neighbouring steps are averaged if there are too many. A success rate gets its 95% interval as a band."""
    points = []
    for group in batched(steps, ceil(len(steps) / _MAX_POINTS)):
        scored = sum(point.episodes for point in group)
        mean = sum(point.score * point.episodes for point in group) / scored
        points.append((group[-1].step / last_step, mean, scored))
    line = _CURVE.line([(x, axis.height(mean)) for x, mean, _ in points], BLUE)
    if axis.metric != "success_rate":
        return [line]
    intervals = [(x, *wilson(rate, scored)) for x, rate, scored in points]
    upper_edge = [(x, high) for x, _, high in intervals]
    lower_edge = [(x, low) for x, low, _ in reversed(intervals)]
    return [_CURVE.area(upper_edge + lower_edge, BLUE, opacity=0.18), line]


def _bars(gate: Gate, run: RunRecord) -> list[str]:
    bars = [("Before", gate.baseline, gate.tasks, GREY), ("After", gate.trained, gate.tasks, BLUE)]
    if run.breakdown and gate.metric == "success_rate":
        bars.insert(0, ("Trivial guess", run.breakdown.trivial_success_rate, run.breakdown.tasks, GREY))
    axis = _Axis(gate.metric, (gate.baseline, gate.trained))
    parts = _BARS.frame(f"{METRICS[gate.metric].title} on {gate.tasks:,} test tasks", axis.labels)
    half_width = 0.3 / len(bars)
    bottom = axis.height(0)
    for index, (name, score, tasks, colour) in enumerate(bars):
        x = (index + 0.5) / len(bars)
        left = x - half_width
        right = x + half_width
        top = axis.height(score)
        parts += [
            _BARS.area([(left, bottom), (left, top), (right, top), (right, bottom)], colour, opacity=0.7),
            _BARS.text(x, 0, name, below=18),
            _BARS.text(x, 0, score_text(gate.metric, score, tasks), below=34),
        ]
        if gate.metric == "success_rate":
            low, high = wilson(score, max(tasks, 1))
            parts.append(_BARS.line([(x, low), (x, high)], "#222"))
            parts += [_BARS.line([(x - 0.04, end), (x + 0.04, end)], "#222") for end in (low, high)]
    return parts
