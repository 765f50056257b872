"""What a PMOVES geometry packet says about fitness and content. A packet may hold any JSON."""

from evomesh.chat.messages import parse_if_json
from evomesh.core.text import storable


def fitness_in(payload: object) -> float | None:
    """None, and not 0, if the packet has no usable fitness."""
    value = _lookup(payload, "meta", "fitness")
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if abs(number) <= 1e100 else None  # NaN fails this too


def constellations_in(payload: object) -> list[str]:
    ids = [_lookup(payload, "geometry", "constellation", "id")]
    for node in _list_at(payload, "super_nodes"):
        ids += [_lookup(constellation, "id") for constellation in _list_at(node, "constellations")]
    usable = [str(value) for value in ids if isinstance(value, str | int) and value != ""]
    return [storable(text[:500], nul=False) for text in usable]


def _list_at(value: object, key: str) -> list[object]:
    found = _lookup(value, key)
    return found if isinstance(found, list) else []


def _lookup(value: object, *path: str) -> object:
    """Each level may be an object, or an object's JSON as text."""
    for key in path:
        parent = parse_if_json(value)
        value = parent.get(key) if isinstance(parent, dict) else None
    return value
