"""Fetch: find where a thing is, go there and take it. Three commands, and reward 1 only for holding the thing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from random import Random
from types import MappingProxyType

from evomesh.core.messages import Message, text_message
from evomesh.core.tasks import SUCCESS, Split, Task
from evomesh.envs.base import Episode, Feedback, TaskSource

# With fewer worked examples a small model hardly ever succeeds, and settles for guessing a room.
_WORKED_EXAMPLES = (
    ("system", "Reply with one command. First find the thing, then go to its room, then take the thing."),
    ("user", "Bring the key. Rooms: porch, cellar, hall, shed."),
    ("assistant", "find key"),
    ("user", "It is in the hall."),
    ("assistant", "go hall"),
    ("user", "You see: cup, key, hat."),
    ("assistant", "take key"),
    ("user", "Bring the pot. Rooms: cave, hut, deck, inn."),
    ("assistant", "find pot"),
    ("user", "It is in the cave."),
    ("assistant", "go cave"),
    ("user", "You see: rug, net, pot."),
    ("assistant", "take pot"),
)

# The splits share no word, with each other or with the examples, so a held-out task can't be answered from memory.
_THINGS: Mapping[Split, str] = {
    "train": """apple bag ball basket bell belt blanket book boot bottle bowl box broom brush bucket cable camera candle
        card chain chair clock coat coin comb crown doll drum fan flag fork glass glove hammer jar kettle knife ladder
        lamp letter magnet mirror nail needle pan pen pillow plate radio ring shirt shoe soap sock spoon stamp stone
        sword towel toy""",
    "validation": "anchor arrow banana brick button carrot cloth dice egg feather guitar jacket lemon mask mug phone",
    "test": """axe battery bone bread cake compass drill flute helmet kite lantern map medal orange pencil pipe rope
        scarf shovel sponge ticket torch umbrella violin wallet watch wheel whistle""",
}
_ROOMS: Mapping[Split, str] = {
    "train": """attic balcony barn basement bathroom bedroom cabin chapel closet corridor court den gallery garden gym
        kitchen lobby lounge nursery office pantry stable studio study terrace tower tunnel vault""",
    "validation": "arena bakery bunker chamber clinic dock foyer mill",
    "test": "classroom garage greenhouse lab laundry library loft museum parlor theater workshop yard",
}
_MAX_COMMANDS = 3


class Fetch(TaskSource):
    max_new_tokens = 8
    reward_weights = MappingProxyType({SUCCESS: 1.0, "valid_action": 0.0})

    def tasks(self, split: Split, count: int, rng: Random) -> list[Task]:
        drawn: dict[str, Task] = {}
        while len(drawn) < count:
            things = rng.sample(_THINGS[split].split(), 3)
            rooms = rng.sample(_ROOMS[split].split(), 4)
            thing = rng.choice(things)
            room = rng.choice(rooms)
            name = f"{thing}@{room}/{'-'.join(rooms)}/{'-'.join(things)}"
            drawn[name] = Task(name, {"thing": thing, "room": room, "rooms": rooms, "things": things})
        return list(drawn.values())

    def episode(self, task: Task) -> "_FetchEpisode":
        return _FetchEpisode(**task.data)

    def solution(self, task: Task) -> list[str]:
        return [command.format(**task.data) for command in ("find {thing}", "go {room}", "take {thing}")]


@dataclass
class _FetchEpisode(Episode):
    thing: str
    room: str
    rooms: list[str]
    things: list[str]
    inside: bool = False
    command_count: int = 0

    async def reset(self) -> list[Message]:
        return [
            *(text_message(role, content) for role, content in _WORKED_EXAMPLES),
            text_message("user", f"Bring the {self.thing}. Rooms: {', '.join(self.rooms)}."),
        ]

    async def step(self, reply: str) -> Feedback:
        feedback = self._execute(reply)
        success = bool(feedback.success)
        return replace(feedback, success=success, reward={SUCCESS: success, "valid_action": feedback.understood})

    def _execute(self, reply: str) -> Feedback:
        self.command_count += 1
        is_last = self.command_count == _MAX_COMMANDS
        match reply.strip().removesuffix(".").lower().split():
            case ["find", self.thing]:
                return Feedback(f"It is in the {self.room}.", done=is_last)
            case ["go", self.room] if not self.inside:
                self.inside = True
                return Feedback(f"You see: {', '.join(self.things)}.", done=is_last)
            case ["go", room] if room in self.rooms and not self.inside:
                return Feedback("It is not here, and you may enter only one room.", done=True)
            case ["take", self.thing] if self.inside:
                return Feedback(f"You have the {self.thing}.", done=True, success=True)
            case ["take", thing] if thing in self.things and self.inside:
                return Feedback("That is the wrong thing.", done=True)
            case _:
                return Feedback("You can't do that.", done=True, understood=False)
