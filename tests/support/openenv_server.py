"""Small games on the real `openenv` server. Run it with the number of a listening socket."""

import socket
import sys
import time
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)

playing = set()


class Say(Action):
    message: str


class Move(Action):
    """Walk along the corridor."""

    direction: Literal["left", "right"]
    steps: int = 1


class Text(Observation):
    text: str


class Place(Observation):
    position: int
    goal: int


class Base(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def close(self):
        playing.discard(self)


class Parrot(Base):
    def reset(self, seed=None, **_):
        playing.add(self)
        self.word = f"word{seed}"
        return Text(text=f"Say {self.word}.", metadata={"secret": "hidden"})

    def step(self, action, **_):
        if action.message == "break":
            raise RuntimeError("It broke.")
        if action.message == "dawdle":
            time.sleep(1)
        right = action.message == self.word
        return Text(text="Yes." if right else "No.", reward=1 if right else None, done=right, metadata={"style": 0.5})


class Corridor(Base):
    def list_splits(self):
        return ["train", "hard"]

    def num_tasks(self, split):
        return {"train": 30, "hard": 7}[split]

    def reset(self, split=None, index=None, **_):
        self.position = 0
        self.goal = index + {"train": 1, "hard": 100}[split]
        return Place(position=0, goal=self.goal)

    def step(self, action, **_):
        self.position += action.steps * (1 if action.direction == "right" else -1)
        there = self.position == self.goal
        return Place(position=self.position, goal=self.goal, reward=10 * there, done=there)


class Calculator(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("calculator")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Add two numbers."""
            return a + b

        super().__init__(tools)

    def reset(self, seed=None, **_):
        return Text(text=f"Add 1 to {seed}.")

    def _step_impl(self, action, **_):
        raise NotImplementedError


if __name__ == "__main__":
    app = FastAPI()
    app.get("/playing")(lambda: len(playing))
    app.mount("/parrot", create_fastapi_app(Parrot, Say, Text, max_concurrent_envs=2))
    app.mount("/corridor", create_fastapi_app(Corridor, Move, Place))
    app.mount("/calculator", create_fastapi_app(Calculator, CallToolAction, CallToolObservation))
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([socket.socket(fileno=int(sys.argv[1]))])
