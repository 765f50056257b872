"""Our side's agent."""

import evomesh

SPANS = 6


@evomesh.agent(tasks=range(100))
async def trivial(task: int, context: evomesh.Context) -> float:
    for number in range(SPANS):
        with context.span("step", number=number, note="x" * 100):
            pass
    return 1.0
