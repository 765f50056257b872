"""Curves between 0 and 1 as an SVG picture, with panels side by side."""

from collections.abc import Mapping, Sequence
from html import escape

Curve = Mapping[int, float]

_WIDTH, _HEIGHT, _LEFT, _TOP, _GAP = 170, 130, 46, 54, 26
_COLOURS = "#0072b2", "#d55e00", "#009e73"


def draw(panels: Mapping[str, Sequence[Curve]], title: str) -> str:
    width, height = _LEFT + len(panels) * (_WIDTH + _GAP), _TOP + _HEIGHT + 28
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="12" fill="#222">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        _text(_LEFT, 20, title, "start"),
        *(_text(_LEFT - 8, _y(share) + 4, f"{share:.0%}", "end") for share in (0, 0.5, 1)),
    ]
    for index, (name, curves) in enumerate(panels.items()):
        parts += _panel(_LEFT + index * (_WIDTH + _GAP), name, curves)
    return "\n".join([*parts, "</svg>\n"])


def _panel(left: int, name: str, curves: Sequence[Curve]) -> list[str]:
    last = max(max(curve) for curve in curves)
    parts = [
        _text(left + _WIDTH / 2, _TOP - 10, name),
        *(f'<path d="M{left} {_y(share):g}h{_WIDTH}" stroke="#ddd"/>' for share in (0, 0.5, 1)),
        *(_text(left + _WIDTH * step / last, _y(0) + 18, str(step)) for step in (0, last // 2, last)),
    ]
    for index, curve in enumerate(curves):
        points = " ".join(f"{left + _WIDTH * step / last:.1f},{_y(share):.1f}" for step, share in curve.items())
        colour = _COLOURS[index % len(_COLOURS)]
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.8"/>')
    return parts


def _y(share: float) -> float:
    return _TOP + _HEIGHT * (1 - share)


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(text)}</text>'
