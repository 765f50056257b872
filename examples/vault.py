"""Vault: ask around until you know where the thing is kept and which box holds it, then fetch it."""

from random import Random

from evomesh import Environment, Feedback

NAMES = [
    "Ada",
    "Ben",
    "Cleo",
    "Dan",
    "Eva",
    "Finn",
    "Gus",
    "Hana",
    "Ivo",
    "June",
    "Kai",
    "Lena",
    "Max",
    "Nora",
    "Omar",
    "Pia",
    "Rex",
    "Sara",
    "Tom",
    "Uma",
    "Vera",
    "Will",
]
ROOMS = [
    "attic",
    "barn",
    "cellar",
    "chapel",
    "gallery",
    "garden",
    "gym",
    "kitchen",
    "lab",
    "library",
    "lobby",
    "loft",
    "office",
    "pantry",
    "studio",
    "tower",
]
BOXES = [
    "black",
    "blue",
    "brown",
    "gold",
    "green",
    "grey",
    "orange",
    "pink",
    "purple",
    "red",
    "silver",
    "white",
    "yellow",
]
RULES = "Reply with one command: ask NAME, go ROOM, or open COLOUR. You may enter one room and open one box."


class Vault(Environment):
    max_new_tokens = 8

    def tasks(self):
        rng = Random(0)
        for _ in range(5000):
            chain = rng.sample(NAMES, rng.randint(1, 3))  # each one sends you on to the next, and the last knows
            yield {
                "chain": chain,
                "room": rng.choice(ROOMS),
                "box": rng.choice(BOXES),
                "room_first": rng.random() < 0.5,
            }

    async def reset(self, task):
        self.task = task
        self.unasked = list(task["chain"])
        self.inside = False
        prompt = f"Get the ring. {self.unasked[0]} may know where it is."
        return [{"role": "system", "content": RULES}, {"role": "user", "content": prompt}]

    async def step(self, reply):
        room = self.task["room"]
        box = self.task["box"]
        match reply.strip().removesuffix(".").lower().split():
            case ["ask", name] if self.unasked and name == self.unasked[0].lower():
                del self.unasked[0]
                if self.unasked:
                    return Feedback(f"I don't know. Try {self.unasked[0]}.")
                facts = [f"It is in the {room}.", f"The box is {box}."]
                return Feedback(" ".join(facts if self.task["room_first"] else facts[::-1]))
            case ["go", place] if place == room and not self.inside:
                self.inside = True
                return Feedback("You see many boxes.")
            case ["open", colour] if colour == box and self.inside:
                return Feedback("You have the ring.", reward=1, done=True)
            case ["ask" | "go" | "open", _]:
                return Feedback("That was a mistake.", done=True)
        return Feedback("You can't do that.", done=True, understood=False)

    def solution(self, task):
        return [*(f"ask {name}" for name in task["chain"]), f"go {task['room']}", f"open {task['box']}"]
