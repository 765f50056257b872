"""Coroutines that call a model, such as episodes, and running them against an outside server."""

from collections.abc import Awaitable, Callable, Sequence

from evomesh.chat.openai_client import OpenAIClient
from evomesh.core.completions import ChatModel, ChatRequest, Completion
from evomesh.rollout.event_loop import EventLoopThread, wait_for_all

Caller = Callable[[ChatModel], Awaitable[None]]


def in_slots(callers: Sequence[Caller], max_slots: int) -> list[Caller]:
    """At most so many callers, which between them run the given ones in order."""
    queue = iter(callers)

    async def slot(model: ChatModel) -> None:
        for caller in queue:
            await caller(model)

    return [slot] * min(len(callers), max_slots)


def run_with_server(
    server: OpenAIClient,
    callers: list[Caller],
    loop: EventLoopThread,
    temperature: float,
    max_tokens: int | None,
    check_cancelled: Callable[[], None],
) -> set[str]:
    """Returns the names of the requests' parameters that did not apply."""
    ignored: set[str] = set()

    async def ask(request: ChatRequest, seed: str) -> Completion:
        ignored.update(request.parameters.keys() & {"temperature"})  # the others are passed on
        return await server.ask(request, temperature, max_tokens)

    loop.run(wait_for_all([caller(ask) for caller in callers]), check_cancelled)
    return ignored
