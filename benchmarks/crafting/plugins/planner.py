"""A scripted teacher for TextCraft. It knows only what the conversation shows.

A reply follows the recipes down to the first item that is missing. It quotes them in the prompt's own words, which a
small model can copy. Now and then the teacher makes a typical mistake, with the weight 0, to show how to recover.
"""

import re
from collections import Counter
from dataclasses import dataclass
from random import Random
from typing import Any

_KINDS = {"planks": "oak planks", "wool": "white wool"}  # a recipe may name a kind, but an action must name an item
_FETCHED = 99  # enough for any goal, so raw items need no counting
_MISTAKE_RATE = 0.1

_Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class _Recipe:
    item: str
    ingredients: tuple[tuple[int, str], ...]

    def __str__(self) -> str:
        return f"{self.item} using {', '.join(f'{count} {name}' for count, name in self.ingredients)}"


def teach(messages: _Messages, task: dict[str, Any]) -> str | dict[str, Any]:
    opening, *history = [message["content"] for message in messages if message["role"] != "system"]
    recipes = _shortest_recipes(opening)
    inventory = _inventory(history)
    goal = opening.rpartition("Goal: craft ")[2].removesuffix(".")

    lines = []
    item = goal
    if history and history[-1].startswith("Crafted"):
        crafted = [f"{count} {name}" for name, count in inventory.items() if count and name in recipes]
        lines.append(f"Have {', '.join(crafted)}.")
    elif history:  # go on with the recipe that was quoted last, or with the item that could not be fetched
        needed = re.findall(r"Need (.+?)(?: using|\.)", history[-2])
        item = [name for name in needed if name in recipes][-1]

    chain = [item]
    while item in recipes:
        missing = [name for count, name in recipes[item].ingredients if inventory[name] < count]
        if not missing:
            break
        item = missing[0]
        chain.append(item)

    rng = Random(str([opening, *history]))
    has_erred = any(text.startswith("Could not") for text in history)
    craftable = [index for index, name in enumerate(chain) if name in recipes]
    if len(craftable) < 2 or has_erred or rng.random() >= _MISTAKE_RATE:
        return _reply(lines, chain, recipes)
    if rng.random() < 0.5:  # craft too early
        content = _reply(lines, chain[: craftable[-1]], recipes)
    else:  # take an item for a raw one
        last = craftable[-1]
        content = _reply(lines, chain[: last + 1], {name: recipes[name] for name in chain[:last]})
    return {"content": content, "weight": 0}


def _reply(opening_lines: list[str], chain: list[str], recipes: dict[str, _Recipe]) -> str:
    last = chain[-1]
    action = f"craft {recipes[last]}" if last in recipes else f"get {_FETCHED} {last}"
    needs = [f"Need {recipes.get(name, name)}." for name in chain]
    return "\n".join([*opening_lines, *needs, f"Action: {action}"])


def _shortest_recipes(opening: str) -> dict[str, _Recipe]:
    """For each item, the listed recipe with the fewest steps behind it."""
    listed: dict[str, list[_Recipe]] = {}
    for item, ingredients in re.findall(r"^craft \d+ (.+) using (.+)$", opening, re.MULTILINE):
        listed.setdefault(item, []).append(_Recipe(item, _read_ingredients(ingredients)))

    def steps(recipe: _Recipe) -> int:
        return 1 + sum(min(map(steps, listed[name])) if name in listed else 1 for _, name in recipe.ingredients)

    return {item: min(options, key=lambda recipe: (steps(recipe), str(recipe))) for item, options in listed.items()}


def _read_ingredients(text: str) -> tuple[tuple[int, str], ...]:
    return tuple((int(count), _KINDS.get(name, name)) for count, name in re.findall(r"(\d+) ([^,]+)", text))


def _inventory(history: list[str]) -> Counter[str]:
    inventory: Counter[str] = Counter()
    for reply, observation in zip(history[::2], history[1::2], strict=True):
        gain = re.fullmatch(r"(Got|Crafted) (\d+) (?:minecraft:)?(.+)", observation)
        if not gain:
            continue
        if gain[1] == "Crafted":
            for count, name in _read_ingredients(reply.rpartition(" using ")[2]):
                inventory[name] -= count
        inventory[gain[3].replace("_", " ")] += int(gain[2])
    return inventory
