"""Small charts, as SVG. A plotting library would double a service's memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

BLUE = "#0072b2"
ORANGE = "#d55e00"
GREEN = "#009e73"
GREY = "#999"

Points = Iterable[tuple[float, float]]


@dataclass(frozen=True)
class Panel:
    """A rectangle in a picture, in pixels. Within it, x and y run from 0 to 1."""

    left: float
    top: float
    width: float
    height: float

    def frame(self, title: str, labels: Sequence[str] = ("0%", "50%", "100%")) -> list[str]:
        """The labels are for the bottom, the middle and the top."""
        parts = [self.text(0.5, 1, title, below=-16)]
        for share, label in zip((0, 0.5, 1), labels, strict=True):
            parts += [
                self.line([(0, share), (1, share)], "#ddd", width=1),
                self.text(-6 / self.width, share, label, "end", below=4),
            ]
        return parts

    def line(self, points: Points, colour: str, width: float = 1.8) -> str:
        return f'<polyline points="{self._path(points)}" fill="none" stroke="{colour}" stroke-width="{width}"/>'

    def dot(self, x: float, y: float, colour: str) -> str:
        pixel_x, pixel_y = self._pixel(x, y)
        return f'<circle cx="{pixel_x:.1f}" cy="{pixel_y:.1f}" r="2.5" fill="{colour}"/>'

    def area(self, points: Points, colour: str, opacity: float) -> str:
        return f'<polygon points="{self._path(points)}" fill="{colour}" fill-opacity="{opacity}"/>'

    def text(self, x: float, y: float, text: str, anchor: str = "middle", below: float = 0) -> str:
        pixel_x, pixel_y = self._pixel(x, y)
        return f'<text x="{pixel_x:.1f}" y="{pixel_y + below:.1f}" text-anchor="{anchor}">{escape(text)}</text>'

    def _path(self, points: Points) -> str:
        return " ".join("{:.1f},{:.1f}".format(*self._pixel(x, y)) for x, y in points)

    def _pixel(self, x: float, y: float) -> tuple[float, float]:
        return self.left + x * self.width, self.top + (1 - y) * self.height


def document(width: int, height: int, parts: Iterable[str]) -> str:
    """On white, so that it can be read on a dark page too."""
    size = f'width="{width}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
