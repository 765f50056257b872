"""Selection and mutation. Pure functions: all randomness comes from the generator that is passed in.

A gene's position is where its value lies in its range, from 0 to 1, on a linear or logarithmic scale.
"""

import math
from collections.abc import Sequence
from random import Random

from evomesh.contracts.events.evolution import Exploit, Explore
from evomesh.contracts.events.genes import INTEGER_GENES, Genes, Ranges

_PERTURBATION = 0.15  # the standard deviation of a change of position
_MIRRORED_STEP = 0.2
_GENES_PER_MUTATION = 2  # with more, a race could not tell which of them helped


def seeded(seed: int, generation: int) -> Random:
    return Random(f"{seed}/{generation}")


def initial_genes(ranges: Ranges, count: int, rng: Random) -> list[Genes]:
    """Latin hypercube sampling: each gene is spread evenly over its range, in random combinations."""
    members: list[Genes] = [{} for _ in range(count)]
    for name in sorted(ranges):
        strata = rng.sample(range(count), count)
        for genes, stratum in zip(members, strata, strict=True):
            genes[name] = value_at(name, ranges[name], (stratum + rng.random()) / count)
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
        return genes | {name: value_at(name, ranges[name], rng.random()) for name in drawn}

    mutated = {}
    for name in names:
        position = position_of(name, ranges[name], genes[name]) + rng.gauss(0, _PERTURBATION)
        reflected = 1 - abs(1 - abs(position) % 2)  # clamping would pile members up at the ends
        mutated[name] = value_at(name, ranges[name], reflected)
    return mutated


def bolder(genes: Genes, ranges: Ranges, factor: float) -> Genes:
    """With the rate times `factor`, and the batch size divided by it. Both make the weights move further per task."""
    moved = dict(genes)
    for name, scale in {"learning_rate": factor, "batch_size": 1 / factor}.items():
        if name in ranges:
            low, high = ranges[name]
            value = min(max(genes[name] * scale, low), high)
            moved[name] = round(value) if name in INTEGER_GENES else value
    return moved


def mirrored(genes: Genes, ranges: Ranges, rng: Random) -> list[Genes]:
    """Two mutants that move the same genes in opposite directions, so that one of them goes the right way."""
    names = rng.sample(sorted(ranges), min(_GENES_PER_MUTATION, len(ranges)))
    moves = {name: rng.choice((-1, 1)) * _MIRRORED_STEP for name in names}
    mutants = []
    for direction in (1, -1):
        mutant = dict(genes)
        for name, move in moves.items():
            position = position_of(name, ranges[name], genes[name]) + direction * move
            mutant[name] = value_at(name, ranges[name], min(max(position, 0), 1))
        if mutant != genes:
            mutants.append(mutant)
    return mutants


def _is_logarithmic(low: float, high: float) -> bool:
    return low > 0 and high >= 10 * low


def value_at(name: str, span: tuple[float, float], position: float) -> float:
    low, high = span
    if name in INTEGER_GENES and not _is_logarithmic(low, high):
        return min(int(high), int(low) + int(position * (high - low + 1)))
    if _is_logarithmic(low, high):
        value = math.exp(math.log(low) + position * (math.log(high) - math.log(low)))
    else:
        value = low + position * (high - low)
    return min(max(round(value) if name in INTEGER_GENES else value, low), high)


def position_of(name: str, span: tuple[float, float], value: float) -> float:
    low, high = span
    if name in INTEGER_GENES and not _is_logarithmic(low, high):
        return (value - low + 0.5) / (high - low + 1)
    if _is_logarithmic(low, high):
        return (math.log(value) - math.log(low)) / (math.log(high) - math.log(low))
    return (value - low) / (high - low) if high > low else 0
