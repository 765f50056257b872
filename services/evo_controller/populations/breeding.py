"""Selection and mutation. Pure functions: all randomness comes from the generator that is passed in.

A gene's position is where its value lies in its range, from 0 to 1, on a linear or logarithmic scale.
"""

import math
from collections.abc import Sequence
from random import Random

from evomesh.contracts.events.evolution import Exploit, Explore
from evomesh.contracts.events.genes import INTEGER_GENES, Genes, Ranges

_PERTURBATION = 0.15  # the standard deviation of a change of position


def initial_genes(ranges: Ranges, count: int, rng: Random) -> list[Genes]:
    """Latin hypercube sampling: each gene is spread evenly over its range, in random combinations."""
    members: list[Genes] = [{} for _ in range(count)]
    for name in sorted(ranges):
        strata = rng.sample(range(count), count)
        for genes, stratum in zip(members, strata, strict=True):
            genes[name] = _value_at(name, ranges[name], (stratum + rng.random()) / count)
    return members


def choose_parents(fitness: Sequence[float | None], exploit: Exploit, rng: Random) -> list[int]:
    """For each slot, the slot whose weights it continues from. Empty if no member has a fitness."""
    scores = {slot: value for slot, value in enumerate(fitness) if value is not None and math.isfinite(value)}
    if not scores:
        return []
    shuffled = rng.sample(sorted(scores), len(scores))  # so that ties are broken at random
    ranked = sorted(shuffled, key=lambda slot: scores[slot], reverse=True)
    third = max(1, len(fitness) // 3)
    strongest = ranked[:third]
    survivors = ranked[: len(fitness) - third]

    parents = []
    for slot in range(len(fitness)):
        if exploit == "tournament":
            others = [other for other in ranked if other != slot]
            rival = rng.choice(others or ranked)
        elif slot in survivors:
            rival = slot
        else:
            rival = rng.choice(strongest)
        is_replaced = slot not in scores or scores[rival] > scores[slot]
        parents.append(rival if is_replaced else slot)
    return parents


def mutate(genes: Genes, ranges: Ranges, explore: Explore, rng: Random) -> Genes:
    """`perturb` moves every gene a little. `resample` draws about half of them again, and at least one."""
    names = sorted(ranges)
    if explore == "resample":
        drawn = [name for name in names if rng.random() < 0.5]
        if not drawn:
            drawn = rng.sample(names, min(1, len(names)))
        return genes | {name: _value_at(name, ranges[name], rng.random()) for name in drawn}

    mutated = {}
    for name in names:
        position = _position_of(name, ranges[name], genes[name]) + rng.gauss(0, _PERTURBATION)
        reflected = 1 - abs(1 - abs(position) % 2)  # clamping would pile members up at the ends
        mutated[name] = _value_at(name, ranges[name], reflected)
    return mutated


def _is_logarithmic(low: float, high: float) -> bool:
    return low > 0 and high >= 10 * low


def _value_at(name: str, span: tuple[float, float], position: float) -> float:
    low, high = span
    if name in INTEGER_GENES:
        return min(int(high), int(low) + int(position * (high - low + 1)))
    if _is_logarithmic(low, high):
        value = math.exp(math.log(low) + position * (math.log(high) - math.log(low)))
    else:
        value = low + position * (high - low)
    return min(max(value, low), high)


def _position_of(name: str, span: tuple[float, float], value: float) -> float:
    low, high = span
    if name in INTEGER_GENES:
        return (value - low + 0.5) / (high - low + 1)
    if _is_logarithmic(low, high):
        return (math.log(value) - math.log(low)) / (math.log(high) - math.log(low))
    return (value - low) / (high - low) if high > low else 0
