"""A reply's text on its way to the coordinator, while it is sampled.

Deltas are sent at most once, and never acknowledged. The completion, which is polled for, has the whole text.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from nats.aio.msg import Msg

from evomesh.core.completions import Delta
from evomesh.core.errors import Unavailable
from evomesh.infra.messaging.bus import NATS_ERRORS, Bus


def delta_sender(bus: Bus, call_id: str) -> Callable[[Delta], None]:
    """Make it on the bus's event loop. Any thread may call it."""
    loop = asyncio.get_running_loop()

    async def publish(delta: Delta) -> None:
        with suppress(Unavailable, *NATS_ERRORS):
            await bus.client.publish(_subject(call_id), delta.model_dump_json().encode())

    def send(delta: Delta) -> None:
        asyncio.run_coroutine_threadsafe(publish(delta), loop)

    return send


@asynccontextmanager
async def receiving_deltas(bus: Bus, call_id: str, on_delta: Callable[[Delta], None] | None) -> AsyncIterator[None]:
    async def receive(message: Msg) -> None:
        assert on_delta
        on_delta(Delta.model_validate_json(message.data))

    subscription = None
    if on_delta:
        with suppress(Unavailable, *NATS_ERRORS):
            subscription = await bus.client.subscribe(_subject(call_id), cb=receive)
    try:
        yield
    finally:
        if subscription:
            with suppress(*NATS_ERRORS):
                await subscription.unsubscribe()


def _subject(call_id: str) -> str:
    return f"evomesh.rpc.deltas.{call_id}"
