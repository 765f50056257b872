"""Rows that lie in nested lists, as SQuAD's questions lie in `data.paragraphs.qas`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from evomesh.core.errors import Invalid
from evomesh.core.text import shorten

_DEEPEST_SEARCH = 6


def rows_at(value: Any, path: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object at the end of the path, after its place. It also gets the values of the objects around it."""
    if not isinstance(value, dict):
        raise Invalid(f"--rows: expected an object with named values, not {shorten(repr(value), 60)}")
    if not path:
        yield "", value
        return
    name = path[0]
    if name not in value:
        raise Invalid(f"--rows: there is no {name!r} among {shorten(', '.join(map(repr, value)), 200)}.")
    around = {other: item for other, item in value.items() if other != name}
    if isinstance(value[name], list):
        children = [(f"{name}[{index}]", child) for index, child in enumerate(value[name])]
    else:
        children = [(name, value[name])]
    for step, child in children:
        for place, row in rows_at(child, path[1:]):
            yield f"{step}.{place}" if place else step, _inheriting(row, around)


def find_rows(value: Any, is_header: Callable[[list[str]], bool]) -> str | None:
    """A path for --rows under which there are tasks, going by the first item of each list."""
    level: list[tuple[list[str], list[str], Any]] = [([], [], value)]
    for _ in range(_DEEPEST_SEARCH):
        below = []
        for path, inherited, item in level:
            if not isinstance(item, dict):
                continue
            names = [*inherited, *item]
            if path and is_header(names):
                return ".".join(path)
            for name, child in item.items():
                first = child[0] if isinstance(child, list) and child else child
                if isinstance(first, dict):
                    below.append(([*path, name], [other for other in names if other != name], first))
        level = below
    return None


def _inheriting(row: dict[str, Any], around: dict[str, Any]) -> dict[str, Any]:
    """Where both have a name, the outer value is kept as `outer.name`."""
    merged = dict(row)
    for name, value in around.items():
        free = name
        while free in merged:
            free = f"outer.{free}"
        merged[free] = value
    return merged
