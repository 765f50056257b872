"""What a PMOVES geometry packet says about fitness and content."""

import math
from collections.abc import Iterator
from typing import Any

from evomesh.chat.messages import decoded
from evomesh.core.text import storable


def fitness_in(payload: Any) -> float | None:
    """A missing one is no 0."""
    value = _at(payload, "meta", "fitness")
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if abs(number) <= 1e100 else None


def constellations_in(payload: Any) -> list[str]:
    ids = (_at(payload, "geometry", "constellation", "id"), *_of_super_nodes(payload))
    return [storable(str(one)[:500], nul=False) for one in ids if isinstance(one, str | int) and one != ""]


def _of_super_nodes(payload: Any) -> Iterator[Any]:
    for node in _listed(_at(payload, "super_nodes")):
        yield from (_at(constellation, "id") for constellation in _listed(_at(node, "constellations")))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = holder.get(key) if isinstance(holder := decoded(value), dict) else None
    return value
