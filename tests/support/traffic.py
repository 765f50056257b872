"""An application that asks where things are, and its users' feedback. The tiny model's vocabulary covers it."""

import asyncio
from itertools import product
from random import Random

from tests.support.agents import decided
from tests.support.runners import ended

PLACES = {"rope": "cave", "map": "hut", "key": "cave", "lamp": "hut"}
TAUGHT = ("rope", "map")
_FILLERS = list(product(("go", "find", "take", "the", "is", "in"), repeat=3))

TEACHING = {"algorithm": "sft", "epochs": 4, "batch_size": 8, "learning_rate": 0.01, "validate_every": 0, "steps": None}
IMPROVING = {
    "min_feedback": 90,
    "canary_share": 0.5,
    "training": {"learning_rate": 0.01, "batch_size": 8, "epochs": 6},
}


def question(thing, rng, fillers=3):
    """The task file's have two fillers."""
    return " ".join([*rng.choice(_FILLERS)[:fillers], thing])


def task_file():
    """It has only the taught things, and its test tasks are never asked in the traffic."""
    rows = [f"{' '.join(words[:2])} {thing},{PLACES[thing]}\n" for words in _FILLERS[::6] for thing in TAUGHT]
    return "prompt,answer\n" + "".join(rows)


def correcting(reply, right):
    return {"thumb": "up"} if reply == right else {"correction": right}


def thumbs(reply, right):
    return {"thumb": "up" if reply == right else "down"}


class Application:
    def __init__(self, http, model="places", seed=0):
        self.http = http
        self.model = model
        self.rng = Random(seed)
        self.fillers = 3

    async def ask(self, thing, headers=None, **more):
        messages = [{"role": "user", "content": question(thing, self.rng, self.fillers) if thing in PLACES else thing}]
        request = {"model": self.model, "messages": messages, "temperature": 0, "max_tokens": 3} | more
        response = await self.http.post("/v1/chat/completions", json=request, headers=headers)
        return response.raise_for_status().json()

    async def report(self, call_id=None, **feedback):
        body = feedback | ({"call_id": call_id} if call_id else {})
        return (await self.http.post("/agentgym/feedback", json=body)).raise_for_status().json()

    async def use(self, calls, rate=correcting, things=tuple(PLACES), **more):
        """Returns the replies. `rate` gives the feedback on a reply's text and the right answer."""

        async def call(thing):
            reply = await self.ask(thing, **more)
            await self.report(reply["id"], **rate(text_of(reply), PLACES[thing]))
            return reply

        replies = []
        for start in range(0, calls, 20):
            some = [self.rng.choice(things) for _ in range(min(20, calls - start))]
            replies += await asyncio.gather(*map(call, some))
        return replies

    async def accuracy(self, model):
        things = list(PLACES) * 5
        replies = await asyncio.gather(*(self.ask(thing, model=model) for thing in things))
        return sum(text_of(reply) == PLACES[thing] for thing, reply in zip(things, replies, strict=True)) / len(things)

    async def get(self, path, **query):
        return (await self.http.get(f"/agentgym/{path}", params=query)).raise_for_status().json()

    async def post(self, path, **body):
        return (await self.http.post(f"/agentgym/{path}", json=body)).raise_for_status().json()

    async def improve(self, **settings):
        return await self.post("agents/improve", environment=self.model, **settings)

    async def agent(self):
        return (await self.get("agents", environment=self.model))["agents"][0]

    async def calls(self):
        return (await self.get(f"traffic/{self.model}/calls", limit=500))["calls"]

    async def traffic(self):
        return await self.get(f"traffic/{self.model}")


def text_of(reply):
    return reply["choices"][0]["message"]["content"].strip()


async def start_mesh(mesh, model):
    mesh.settings |= {"EVOMESH_MODEL_ALIASES": {"tiny": model}, "EVOMESH_COOLDOWN_SECONDS": 0}
    await mesh.start("coordinator", "controller", "publisher", "worker", "inference")


async def crown(mesh, teaching, **improving):
    """Makes the run `first` the champion of `places`, and returns its application."""
    app = Application(mesh.coordinator.http)
    await mesh.train("first", environment="places", **teaching)
    assert (await ended(mesh, "first"))["error_message"] is None
    await app.improve(base_model="tiny", from_run="first", **IMPROVING | improving)
    await decided(mesh, "gate_passed", "first")
    return app


async def first_champion(mesh, novice, **improving):
    """Starts a mesh whose champion has learnt the task file."""
    await start_mesh(mesh, novice)
    (await mesh.coordinator.http.put("/agentgym/tasks/places", content=task_file())).raise_for_status()
    return await crown(mesh, TEACHING, **improving)


async def until_canary(app, outsider, rate=correcting, calls=100):
    await app.improve(retrain=False)
    await app.use(calls, rate)
    await app.improve(retrain=True)
    request = await outsider.wait("train.requested")
    step = await outsider.wait("challenger.changed", request["training_run_id"])
    assert step["status"] == "canary", step["explanation"]
    await app.improve(retrain=False)
    return request["training_run_id"]
