"""Rows that lie in nested lists, as SQuAD's questions lie in `data.paragraphs.qas`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from evomesh.core.errors import Invalid
from evomesh.core.text import shorten
from evomesh.data.task_files.columns import quoted

_MAX_SEARCH_DEPTH = 6


def rows_at(value: Any, path: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object at the end of the path, after its place. It also gets the values of the objects around it."""
    if not isinstance(value, dict):
        raise Invalid(f"--rows: expected an object with named values, not {shorten(repr(value), 60)}")
    if not path:
        yield "", value
        return
    name = path[0]
    if name not in value:
        raise Invalid(f"--rows: there is no {name!r} among {quoted(value)}.")
    outer_values = {other: item for other, item in value.items() if other != name}
    if isinstance(value[name], list):
        children = [(f"{name}[{index}]", child) for index, child in enumerate(value[name])]
    else:
        children = [(name, value[name])]
    for step, child in children:
        for place, row in rows_at(child, path[1:]):
            full_place = f"{step}.{place}" if place else step
            yield full_place, _inheriting(row, outer_values)


def find_rows(value: Any, is_header: Callable[[list[str]], bool]) -> str | None:
    """A path for --rows under which there are tasks, going by the first item of each list."""
    # Breadth first. Each entry is a path, the names that it inherits, and the item there.
    level: list[tuple[list[str], list[str], Any]] = [([], [], value)]
    for _ in range(_MAX_SEARCH_DEPTH):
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
                    other_names = [other for other in names if other != name]
                    below.append(([*path, name], other_names, first))
        level = below
    return None


def _inheriting(row: dict[str, Any], outer_values: dict[str, Any]) -> dict[str, Any]:
    """Where both have a name, the outer value is kept as `outer.name`."""
    merged = dict(row)
    for name, value in outer_values.items():
        free = name
        while free in merged:
            free = f"outer.{free}"
        merged[free] = value
    return merged
