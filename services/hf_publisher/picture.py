"""A run in one picture: success by step, and on held-out tasks before and after, with 95% intervals."""

from collections.abc import Sequence
from math import ceil

from evomesh.batching import batched
from evomesh.events.payloads import Gate
from evomesh.intervals import wilson
from evomesh.runs import Batch
from evomesh.svg import BLUE, GREY, Panel, document

_MOST_POINTS = 100


def draw(steps: Sequence[Batch], gate: Gate) -> str:
    curve, bars = Panel(left=52, top=44, width=400, height=190), Panel(left=520, top=44, width=200, height=190)
    parts = [*bars.frame(f"Success on {gate.tasks} held-out tasks"), *_bars(bars, gate)]
    if played := [batch for batch in steps if batch.episodes]:
        parts += [*curve.frame("Success in training, by step"), *_curve(curve, played)]
    else:
        parts.append(curve.text(0.5, 0.5, "It imitated stored episodes, and played none in training."))
    return document(740, 290, [*parts, curve.text(0, 0, "Bands and whiskers are 95% intervals.", "start", below=44)])


def _curve(panel: Panel, steps: Sequence[Batch]) -> list[str]:
    first, last, points = steps[0].step, steps[-1].step, []
    for group in batched(steps, ceil(len(steps) / _MOST_POINTS)):
        scored = [batch.episodes - batch.metrics["episode_errors"] for batch in group]
        rate = sum(n * batch.metrics["success_rate"] for n, batch in zip(scored, group, strict=True)) / sum(scored)
        points.append(((group[-1].step - first) / max(last - first, 1), rate, *wilson(rate, sum(scored))))
    band = [(x, high) for x, _, _, high in points] + [(x, low) for x, _, low, _ in reversed(points)]
    ticks = {first, (first + last) // 2, last}
    return [
        panel.area(band, BLUE, opacity=0.18),
        panel.line([(x, rate) for x, rate, _, _ in points], BLUE),
        *(panel.text((step - first) / max(last - first, 1), 0, str(step), below=18) for step in sorted(ticks)),
    ]


def _bars(panel: Panel, gate: Gate) -> list[str]:
    parts = []
    for x, name, rate, colour in ((0.27, "Before", gate.baseline, GREY), (0.73, "After", gate.trained, BLUE)):
        low, high = wilson(rate, max(gate.tasks, 1))
        parts += [
            panel.area([(x - 0.15, 0), (x - 0.15, rate), (x + 0.15, rate), (x + 0.15, 0)], colour, opacity=0.7),
            panel.line([(x, low), (x, high)], "#222"),
            *(panel.line([(x - 0.04, end), (x + 0.04, end)], "#222") for end in (low, high)),
            panel.text(x, 0, f"{name}: {rate:.0%}", below=18),
        ]
    return parts
