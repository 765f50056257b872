"""The example help desk as an environment, which is faster to play than the agent, and does not depend on timing."""

from itertools import product

from evomesh import Environment, Feedback
from examples.helpdesk import EXAMPLES, NAMES, PROMPT, REMEDIES, THINGS


class Helpdesk(Environment):
    max_new_tokens = 8

    def tasks(self):
        return [
            {"name": name, "thing": thing, "state": state} for name, thing, state in product(NAMES, THINGS, REMEDIES)
        ]

    async def reset(self, task):
        name = task["name"]
        thing = task["thing"]
        state = task["state"]
        self.commands = [f"lookup {name}", f"track {thing}", f"{REMEDIES[state]} {thing}"]
        self.news = [f"{name} ordered a {thing}.", f"It is {state}."]
        examples = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(EXAMPLES)]
        complaint = {"role": "user", "content": f"{name} has a complaint."}
        return [{"role": "system", "content": PROMPT}, *examples, complaint]

    async def step(self, reply):
        if reply.strip(" .").lower() != self.commands.pop(0).lower():
            return Feedback(done=True)
        if self.news:
            return Feedback(self.news.pop(0))
        return Feedback(reward=1, done=True)
