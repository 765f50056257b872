"""`--agent FILE.py:FUNCTION`: a runner that lasts as long as the command that follows its run."""

import asyncio
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial

from evomesh.cli.client import Client
from evomesh.cli.own_agent import CONCURRENCY, OwnAgent
from evomesh.sdk.runner import Runner


@contextmanager
def running(agent: OwnAgent, client: Client) -> Iterator[None]:
    messaging = logging.getLogger("evomesh.infra.messaging")
    level = messaging.level
    loop, stopping = asyncio.new_event_loop(), asyncio.Event()
    runner = Runner(
        agent.name,
        agent.play,
        client.url,
        client.settings,
        CONCURRENCY,
        partial(asyncio.to_thread, agent.register, client),
    )
    thread = threading.Thread(target=lambda: loop.run_until_complete(runner.serve(stopping, drain=0)), daemon=True)
    messaging.setLevel(logging.ERROR)  # the command says itself when the mesh is away
    thread.start()
    try:
        with redirect_stdout(sys.stderr):  # what the agent prints is no part of the command's result
            yield
    finally:
        loop.call_soon_threadsafe(stopping.set)
        thread.join()
        loop.close()
        messaging.setLevel(level)
