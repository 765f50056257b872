"""The generators of reasoning-gym as environments, named `reasoning-gym.GENERATOR`. Each has its own scorer."""

import ast
import asyncio
import itertools
import math
import re
from collections.abc import Iterator
from difflib import get_close_matches
from importlib.util import find_spec
from random import Random
from typing import Any

from evomesh.core.errors import Invalid, NotFound
from evomesh.core.hashing import digest
from evomesh.core.messages import Message, text_message
from evomesh.core.tasks import Action, Split, Task
from evomesh.data.splits import split_by_content
from evomesh.envs.base import Episode, Feedback, TaskSource

NAME = "reasoning-gym"

_INSTRUCTIONS = "End your reply with the final answer, between <answer> and </answer>."
_TOKENS_FOR_WORKING = 256
_SIZE = 100
_MAX_MISSES = 200  # in a row. A generator may have few different tasks
_MAX_KEPT_ENTRIES = 50_000

# These scorers give a reply to Python's `eval`, directly or through sympy.
_EVALUATING_LISTS = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"}
_EVALUATING_FORMULAS = {
    "countdown",
    "intermediate_integration",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
}
_FUNCTIONS = {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "exp", "log", "ln", "sqrt", "Abs"}
_OPERATIONS = (
    ast.Expression,
    ast.BinOp,
    ast.UnaryOp,
    ast.Add,
    ast.Sub,
    ast.Mult,
    ast.Div,
    ast.USub,
    ast.UAdd,
    ast.Load,
)
_MAX_FORMULA_LENGTH = 2000
_MAX_EXPONENT = 1000


def names_generator(environment: str) -> bool:
    return environment.partition(".")[0] == NAME


def is_installed() -> bool:
    return find_spec("reasoning_gym") is not None


class ReasoningGym(TaskSource):
    has_scorer = True

    def __init__(self, environment: str) -> None:
        from reasoning_gym.factory import DATASETS  # it is optional, and slow to import

        self._generator = environment.partition(".")[2]
        known = sorted(DATASETS.keys() - {"composite"})
        if self._generator not in known:
            nearest = get_close_matches(self._generator, known, n=1)
            hint = (
                f"Did you mean {NAME}.{nearest[0]}?" if nearest else f"Name {NAME}.GENERATOR, of: {', '.join(known)}."
            )
            raise NotFound(f"There is no environment named {environment!r}. {hint}")
        self._dataset = self._create(0)
        self._entries: dict[str, Any] = {}  # by task. A scorer needs more of them than JSON can hold
        sample = [self._dataset[index] for index in range(8)]
        if all(self._score("no idea", entry) >= 1 for entry in sample):
            raise Invalid(f"The scorer of {environment} takes any reply for right, so its scores would mean nothing.")
        self.max_new_tokens = _TOKENS_FOR_WORKING + max(len(str(entry["answer"]).encode()) for entry in sample)

    def tasks(self, split: Split, count: int, rng: Random) -> list[Task]:
        """A question's text decides its split, since a generator repeats itself. Held-out tasks come in one order."""
        drawn: dict[str, Task] = {}
        misses = 0
        entries = self._generate(rng.randrange(2**30) if split == "train" else 0)
        while len(drawn) < count and misses < _MAX_MISSES:
            entry = next(entries)
            task_id = digest(entry["question"])
            misses += 1
            if task_id not in drawn and split_by_content(entry["question"]) == split:
                answer = None if entry["answer"] is None else str(entry["answer"])
                drawn[task_id] = Task(task_id, {"prompt": entry["question"], "answer": answer})
                self._keep(task_id, entry)
                misses = 0
        return list(drawn.values())

    def episode(self, task: Task) -> Episode:
        return _Episode(self, task)

    def solution(self, task: Task) -> list[Action] | None:
        answer = task.data["answer"]
        return None if answer is None else [f"<answer>{answer}</answer>"]

    def score(self, reply: str, task: Task) -> float:
        from reasoning_gym.utils import extract_answer

        answer = extract_answer(reply)
        answer = reply.strip() if answer is None else answer
        if self._generator in _EVALUATING_LISTS and _is_code(answer) and answer != task.data["answer"]:
            return 0.0
        if self._generator in _EVALUATING_FORMULAS and not _is_formula(answer) and answer != task.data["answer"]:
            return 0.0
        return self._score(answer, self._entries[task.id])

    def _score(self, answer: str, entry: Any) -> float:
        try:
            return float(self._dataset.score_answer(answer, entry))
        except ValueError:  # some scorers can't read a wrong answer
            return 0.0

    def _generate(self, first_seed: int) -> Iterator[Any]:
        """A few at a time, since some generators make all of their tasks at once."""
        for seed in itertools.count(first_seed, _SIZE):
            yield from self._create(seed)

    def _create(self, seed: int) -> Any:
        from reasoning_gym import create_dataset

        return create_dataset(self._generator, seed=seed, size=_SIZE)

    def _keep(self, task_id: str, entry: Any) -> None:
        self._entries.pop(task_id, None)
        self._entries[task_id] = entry
        if len(self._entries) > _MAX_KEPT_ENTRIES:
            del self._entries[next(iter(self._entries))]


class _Episode(Episode):
    def __init__(self, environment: ReasoningGym, task: Task) -> None:
        self._environment = environment
        self._task = task

    async def reset(self) -> list[Message]:
        return [text_message("system", _INSTRUCTIONS), text_message("user", self._task.data["prompt"])]

    async def step(self, reply: str) -> Feedback:
        score = await asyncio.to_thread(self._environment.score, reply, self._task)
        return Feedback(reward=score, done=True, success=score >= 1)


def _parsed(text: str) -> ast.Expression | None:
    try:
        return ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _is_code(text: str) -> bool:
    """Whether `eval` would do more with it than build a list."""
    tree = _parsed(text)
    literals = (ast.Expression, ast.List, ast.Tuple, ast.Constant, ast.Load)
    return tree is not None and not all(isinstance(node, literals) for node in ast.walk(tree))


def _is_formula(text: str) -> bool:
    """Only arithmetic, single letters and a few functions, with no power that would take long."""
    tree = _parsed(text) if len(text) <= _MAX_FORMULA_LENGTH and not re.search(r"\d[eE][+-]?\d{3}", text) else None
    return tree is not None and all(map(_is_harmless, ast.walk(tree)))


def _is_harmless(node: ast.AST) -> bool:
    match node:
        case ast.Constant(value=value):
            return isinstance(value, int | float)
        case ast.Name(id=name):
            return len(name) == 1 or name in _FUNCTIONS or name == "pi"
        case ast.Call(func=ast.Name(id=name)):
            return name in _FUNCTIONS
        case ast.BinOp(op=ast.Pow()):
            return _growth(node) <= _MAX_EXPONENT
    return isinstance(node, (*_OPERATIONS, ast.Pow))


def _growth(node: ast.AST) -> float:
    """A bound on the power to which a formula raises its numbers."""
    inner = max(map(_growth, ast.iter_child_nodes(node)), default=1.0)
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)):
        return inner
    parts = list(ast.walk(node.right))
    if any(isinstance(part, ast.Pow | ast.Call) for part in parts):
        return math.inf
    numbers = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, int | float)]
    return inner * math.prod(max(number, 1 / number) + 1 if number else 1 for number in numbers)
