"""How each of AgentGym's servers differs from the others."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

Ranges = Mapping[Literal["all", "train", "validation", "test"], range]

_FORMAT = " Each reply has one action. You may think first. End with a line of the form:\nAction: your action"


def _action_line(reply: str) -> str | None:
    """The line after the only `Action:`."""
    found = re.findall(r"Action:\s*(.*)", reply)
    return " ".join(re.sub(r"[^\w, ]+", "", found[0]).split()) if len(found) == 1 else None


def _after_last_action(reply: str) -> str | None:
    _, mark, action = reply.rpartition("Action:")
    return action.strip() if mark else None


def _after_first_action(reply: str) -> str:
    return reply.split("Action:")[:2][-1].strip()


def _spaced_letters(reply: str) -> str:
    word = _after_first_action(reply).lower()
    return " ".join(word) if re.fullmatch("[a-z]{5}", word) else word


def _gives_an_answer(reply: str) -> bool:
    first = re.search(r"<(search|answer)>.*?</\1>", reply, re.DOTALL)
    return bool(first and first[1] == "answer")


@dataclass(frozen=True)
class Dialect:
    instructions: str
    action: Callable[[str], str | None]  # finds the action in a reply, or None if there is none
    tasks: Ranges
    period: int | None = None  # task numbers that are this far apart are the same task
    prefix: str = ""  # of the server's routes
    handle: str = "id"  # the key that identifies an instance of the environment
    task_key: str = "data_idx"  # the key of the task's number in a request
    create: Literal["nothing", "object", "task"] = "nothing"  # what the body of /create holds
    closes: bool = True  # whether the server has a route that closes an instance
    opening: tuple[str, ...] = ("observation",)  # the keys of the texts that open an episode
    listing: str | None = None  # a route with words that belong in the prompt
    observation: str = "observation"
    reward: str = "reward"
    running_sum: bool = False  # the server reports the episode's total so far, and not the step's reward
    ends_on_reward: bool = False  # the server may go on after a win, and pay for it again
    is_last: Callable[[str], bool] = lambda _: False  # whether an action ends the episode, whatever the server says
    scale: float = 1.0  # multiplies each reward
    success_at: float = 1.0  # for the last step's reward, as the server gives it
    max_new_tokens: int = 128


DIALECTS: Mapping[str, Dialect] = MappingProxyType(
    {
        "textcraft": Dialect(
            "Craft the goal item, using only the recipes that you are given. The actions are `get N ITEM` for a raw "
            "material, `craft N ITEM using N ITEM, N ITEM` for a recipe, and `inventory`. Always give the amounts. "
            "Where a recipe names a kind of item, such as planks, any item of that kind will do." + _FORMAT,
            _action_line,
            {"all": range(544)},
            period=544,
            create="object",
        ),
        "babyai": Dialect(
            "You are in a world of rooms, doors and things. Reach your goal. Each observation ends with the actions "
            "that are available: choose one, and write it exactly as it is listed." + _FORMAT,
            _action_line,
            {"all": range(4000)},
            reward="score",
            running_sum=True,
            ends_on_reward=True,
            success_at=1e-9,  # a win earns less the longer it took
        ),
        "sciworld": Dialect(
            "Carry out a science task in a house with a workshop, a greenhouse and a foundry. The actions are: look "
            "around, inventory, task, wait, go to PLACE, look at X, look in X, read X, open X, close X, activate X, "
            "deactivate X, pick up X, put down X, move X to Y, pour X into Y, dunk X into Y, mix X, use X on Y, "
            "connect X to Y, disconnect X, eat X, flush X, and focus on X. Focus only on what the task tells you to."
            + _FORMAT,
            _after_last_action,
            {"all": range(4600)},
            opening=("task_description", "observation"),
            reward="score",
            running_sum=True,
            scale=0.01,
            success_at=100,
        ),
        "searchqa": Dialect(
            "Answer the question. To look something up, reply with <search>your query</search>, as often as you need. "
            "When you know, reply with <answer>a few words</answer>.",
            str,
            {"test": range(51_713), "train": range(51_713, 221_328)},
            handle="env_idx",
            task_key="id",
            create="task",
            is_last=_gives_an_answer,  # the server would take guess after guess
        ),
        "maze": Dialect(
            "Reach the goal of a maze in as few moves as you can. Positions are given as row, column. The actions are "
            "`move up`, `move down` (to the next row), `move left` and `move right` (to the next column)." + _FORMAT,
            _after_first_action,
            # Task 25 starts on its goal. A split by hash would hold out too few to pass the gate.
            {"test": range(0, 25, 3), "validation": range(1, 25, 6), "train": range(25)},
            prefix="/maze",
            task_key="game",
            closes=False,
        ),
        "wordle": Dialect(
            "Find a hidden word of five letters in six guesses. Write a guess with spaces, as in `c r a n e`. For each "
            "letter you are told g if it is in the right place, y if it stands elsewhere in the word, and b if it is "
            "not in the word. Guess only words from the list." + _FORMAT,
            _spaced_letters,
            {"all": range(10_000)},
            prefix="/wordle",
            task_key="seed",
            closes=False,
            listing="/filtered_vocab",
        ),
        "webshop": Dialect(
            "Buy what the instruction asks for in a web shop. The actions are `search[keywords]` where there is a "
            "search bar, and `click[label]` for a product, an option or a button. Finish with `click[Buy Now]`."
            + _FORMAT,
            _after_last_action,
            {"all": range(6900)},
            handle="env_idx",
            task_key="session_id",
            closes=False,
            observation="state",
        ),
    }
)
