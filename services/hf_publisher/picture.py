"""A run in one picture: success by step, and on held-out tasks before and after, with 95% intervals."""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil

from evomesh.batching import batched
from evomesh.events.payloads import Gate
from evomesh.gate.intervals import wilson
from evomesh.protocol.runs import Ancestor, Batch
from hf_publisher.svg import BLUE, GREY, Panel, document

_MOST_POINTS = 100


def draw(steps: Sequence[Batch], gate: Gate, ancestry: Sequence[Ancestor] = ()) -> str:
    curve, bars = Panel(left=52, top=44, width=400, height=190), Panel(left=520, top=44, width=200, height=190)
    parts = [*bars.frame(f"Success on {gate.tasks} held-out tasks"), *_bars(bars, gate)]
    if played := [batch for batch in steps if batch.episodes]:
        points = [
            (one.step, one.metrics["success_rate"], one.episodes - one.metrics["episode_errors"]) for one in played
        ]
        parts += [*curve.frame("Success in training, by step"), *_curve(curve, points)]
    elif ancestry:
        ends = accumulate(ancestor.steps for ancestor in ancestry)
        points = [(end, one.success, one.tasks) for end, one in zip(ends, ancestry, strict=True)]
        parts += [
            *curve.frame(f"Its ancestors' success on {ancestry[-1].split} tasks, by step"),
            *_curve(curve, points),
        ]
    else:
        parts.append(curve.text(0.5, 0.5, "It imitated stored episodes, and played none in training."))
    return document(740, 290, [*parts, curve.text(0, 0, "Bands and whiskers are 95% intervals.", "start", below=44)])


def _curve(panel: Panel, steps: Sequence[tuple[int, float, float]]) -> list[str]:
    """Each step comes with its success rate and its episodes."""
    first, last, points = steps[0][0], steps[-1][0], []
    for group in batched(steps, ceil(len(steps) / _MOST_POINTS)):
        scored = sum(episodes for _, _, episodes in group)
        rate = sum(share * episodes for _, share, episodes in group) / scored
        points.append(((group[-1][0] - first) / max(last - first, 1), rate, *wilson(rate, scored)))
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
