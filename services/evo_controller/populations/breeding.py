"""Selection and mutation. Pure: all chance comes from the generator that is passed in."""

import math
from collections.abc import Sequence
from random import Random

from evomesh.contracts.events.evolution import Exploit, Explore
from evomesh.contracts.events.genes import WHOLE, Genes, Ranges

_STRIDE = 0.15  # of a gene's range, on its scale


def founders(ranges: Ranges, count: int, rng: Random) -> list[Genes]:
    """Spread evenly over each gene's range, in random combinations."""
    places = {
        name: [(part + rng.random()) / count for part in rng.sample(range(count), count)] for name in sorted(ranges)
    }
    return [{name: _value(name, ranges[name], places[name][slot]) for name in places} for slot in range(count)]


def parents(fitness: Sequence[float | None], exploit: Exploit, rng: Random) -> list[int]:
    """For each member, the one whose weights it goes on from. Empty if none has a fitness."""
    scores = {slot: value for slot, value in enumerate(fitness) if value is not None and math.isfinite(value)}
    if not scores:
        return []
    ranked = sorted(rng.sample(sorted(scores), len(scores)), key=scores.__getitem__, reverse=True)  # ties by chance
    share, chosen = max(1, len(fitness) // 3), []
    for slot in range(len(fitness)):
        if exploit == "tournament":
            rival = rng.choice([other for other in ranked if other != slot] or ranked)
        else:
            rival = rng.choice(ranked[:share]) if slot not in ranked[: len(fitness) - share] else slot
        chosen.append(rival if slot not in scores or scores[rival] > scores[slot] else slot)
    return chosen


def mutate(genes: Genes, ranges: Ranges, explore: Explore, rng: Random) -> Genes:
    """`perturb` moves every gene a little. `resample` draws about half of them anew, and at least one."""
    names = sorted(ranges)
    if explore == "resample":
        drawn = [name for name in names if rng.random() < 0.5] or rng.sample(names, min(1, len(names)))
        return genes | {name: _value(name, ranges[name], rng.random()) for name in drawn}
    places = {name: _place(name, ranges[name], genes[name]) + rng.gauss(0, _STRIDE) for name in names}
    # Reflected at the ends, where clamping would pile members up.
    return {name: _value(name, ranges[name], 1 - abs(1 - abs(place) % 2)) for name, place in places.items()}


def _is_logarithmic(name: str, span: tuple[float, float]) -> bool:
    return name not in WHOLE and span[0] > 0 and span[1] >= 10 * span[0]


def _value(name: str, span: tuple[float, float], place: float) -> float:
    low, high = span
    if name in WHOLE:
        return min(int(high), int(low) + int(place * (high - low + 1)))
    if _is_logarithmic(name, span):
        return min(max(math.exp(math.log(low) + place * (math.log(high) - math.log(low))), low), high)
    return min(max(low + place * (high - low), low), high)


def _place(name: str, span: tuple[float, float], value: float) -> float:
    low, high = span
    if name in WHOLE:
        return (value - low + 0.5) / (high - low + 1)
    if _is_logarithmic(name, span):
        return (math.log(value) - math.log(low)) / (math.log(high) - math.log(low))
    return (value - low) / (high - low) if high > low else 0
