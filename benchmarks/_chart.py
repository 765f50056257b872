"""Learning curves, with panels side by side."""

from collections.abc import Mapping, Sequence
from itertools import cycle

from hf_publisher.cards.svg import BLUE, GREEN, ORANGE, Panel, document

Curve = Mapping[int, float]


def draw(panels: Mapping[str, Sequence[Curve]], caption: str) -> str:
    parts = []
    for index, (name, curves) in enumerate(panels.items()):
        panel = Panel(left=50 + 215 * index, top=36, width=160, height=130)
        last = max(map(max, curves))
        parts += panel.frame(name)
        parts += [panel.text(step / last, 0, str(step), below=18) for step in (0, last // 2, last)]
        for curve, colour in zip(curves, cycle((BLUE, ORANGE, GREEN))):
            parts.append(panel.line([(step / last, share) for step, share in curve.items()], colour))
        if index == 0:
            parts.append(panel.text(0, 0, caption, "start", below=42))
    return document(15 + 215 * len(panels), 220, parts)
