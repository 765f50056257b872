"""An agent on `openai-agents`, with tools. Only its client is switched, to the attempt's URL."""

from itertools import product

from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelBehaviorError,
    OpenAIResponsesModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

import evomesh

PRICES = {"pen": 3, "ink": 7, "glue": 4, "tape": 5, "map": 12, "lamp": 25, "clock": 18, "globe": 40}

set_tracing_disabled(True)  # its traces would go to OpenAI
shared = AsyncOpenAI(api_key="set for each attempt")


@function_tool
def price(item: str) -> str:
    """The price of one item, in dollars."""
    return str(PRICES.get(item, f"We sell only: {', '.join(PRICES)}."))


@function_tool
def multiply(a: int, b: int) -> int:
    """The product of two numbers."""
    return a * b


@evomesh.agent(
    tasks=[
        {"prompt": f"What do {count} of the item '{item}' cost?", "answer": count * PRICES[item]}
        for item, count in product(PRICES, range(2, 40))
    ],
    scorer="number",
    max_new_tokens=64,
)
async def shopkeeper(task, context):
    """Works out what an order costs."""
    client = shared.with_options(base_url=context.base_url, api_key=context.api_key)
    agent = Agent(
        name="Shopkeeper",
        instructions="Use the tools to work out the cost. End with the amount in dollars.",
        tools=[price, multiply],
        model=OpenAIResponsesModel("gpt-4o", client),
    )
    try:
        return (await Runner.run(agent, task["prompt"])).final_output
    except (ModelBehaviorError, MaxTurnsExceeded):  # the model's own mistakes, which should count against it
        return 0
