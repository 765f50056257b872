"""A run in one picture: success by step, and on held-out tasks before and after, with 95% intervals."""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil

from evomesh.batching import batched
from evomesh.events.payloads import Gate
from evomesh.gate.figures import percent
from evomesh.gate.intervals import wilson
from evomesh.protocol.runs import Batch, RunRecord
from hf_publisher.svg import BLUE, GREY, ORANGE, Panel, document

_MOST_POINTS = 100
_CURVE = Panel(left=52, top=44, width=380, height=190)
_BARS = Panel(left=500, top=44, width=220, height=190)


def draw(steps: Sequence[Batch], gate: Gate, run: RunRecord) -> str:
    parts = [*_learning_curve(steps, run), *_bars(gate, run)]
    return document(740, 290, [*parts, _CURVE.text(0, 0, "Bands and whiskers are 95% intervals.", "start", below=44)])


def _learning_curve(steps: Sequence[Batch], run: RunRecord) -> list[str]:
    played = [
        (one.step, one.metrics["success_rate"], one.episodes - one.metrics["episode_errors"])
        for one in steps
        if one.episodes
    ]
    validated = [
        (one.step, one.metrics["validation_success_rate"]) for one in steps if "validation_success_rate" in one.metrics
    ]
    if not (played or validated):
        return _ancestors_curve(run)

    last = steps[-1].step
    if played and validated:
        title = "Success by step, in training (blue) and on validation tasks (orange)"
    else:
        title = "Success in training, by step" if played else "Success on validation tasks, by step"
    parts = [*_CURVE.frame(title), *_ticks(last)]
    if played:
        parts += _banded_line(played, last)
    if validated:
        points = [(step / last, rate) for step, rate in validated]
        parts.append(_CURVE.line(points, ORANGE))
        parts += [_CURVE.dot(x, rate, ORANGE) for x, rate in points[:: ceil(len(points) / _MOST_POINTS)]]
    if run.setup and run.setup.best_step is not None:
        x = run.setup.best_step / last
        parts.append(_CURVE.line([(x, 0), (x, 1)], GREY, width=1))
        offset, anchor = (-0.01, "end") if x > 0.5 else (0.01, "start")
        parts.append(_CURVE.text(x + offset, 0, f"best: step {run.setup.best_step}", anchor, below=-6))
    return parts


def _ancestors_curve(run: RunRecord) -> list[str]:
    if not run.ancestry:
        return [_CURVE.text(0.5, 0.5, "Success was not measured during training.")]
    ends = list(accumulate(ancestor.steps for ancestor in run.ancestry))
    points = [(end, one.success, one.tasks) for end, one in zip(ends, run.ancestry, strict=True)]
    last = max(ends[-1], 1)
    title = f"Its ancestors' success on {run.ancestry[-1].split} tasks, by step"
    return [*_CURVE.frame(title), *_ticks(last), *_banded_line(points, last)]


def _ticks(last: int) -> list[str]:
    return [_CURVE.text(step / last, 0, str(step), below=18) for step in sorted({0, last // 2, last})]


def _banded_line(steps: Sequence[tuple[int, float, float]], last: int) -> list[str]:
    """Each step comes with its success rate and its episodes."""
    points = []
    for group in batched(steps, ceil(len(steps) / _MOST_POINTS)):
        scored = sum(episodes for _, _, episodes in group)
        rate = sum(share * episodes for _, share, episodes in group) / scored
        points.append((group[-1][0] / last, rate, *wilson(rate, scored)))
    band = [(x, high) for x, _, _, high in points] + [(x, low) for x, _, low, _ in reversed(points)]
    return [_CURVE.area(band, BLUE, opacity=0.18), _CURVE.line([(x, rate) for x, rate, _, _ in points], BLUE)]


def _bars(gate: Gate, run: RunRecord) -> list[str]:
    bars = [("Before", gate.baseline, gate.tasks, GREY), ("After", gate.trained, gate.tasks, BLUE)]
    if run.breakdown:
        bars.insert(0, ("Trivial guess", run.breakdown.trivial_success_rate, run.breakdown.tasks, GREY))
    parts = _BARS.frame(f"Success on {gate.tasks:,} held-out tasks")
    half = 0.3 / len(bars)  # of a bar's width
    for index, (name, rate, tasks, colour) in enumerate(bars):
        x = (index + 0.5) / len(bars)
        low, high = wilson(rate, max(tasks, 1))
        parts += [
            _BARS.area([(x - half, 0), (x - half, rate), (x + half, rate), (x + half, 0)], colour, opacity=0.7),
            _BARS.line([(x, low), (x, high)], "#222"),
            *(_BARS.line([(x - 0.04, end), (x + 0.04, end)], "#222") for end in (low, high)),
            _BARS.text(x, 0, name, below=18),
            _BARS.text(x, 0, percent(rate, tasks), below=34),
        ]
    return parts
