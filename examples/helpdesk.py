"""A help desk, written with the `openai` package alone: find the customer's order, track it, and put it right."""

from itertools import product

from openai import OpenAI

import evomesh

NAMES = """Ada Ben Carl Dana Emma Finn Gina Hugo Iris Jack Kate Liam Mia Noah Olga Paul Rosa Sam Tina Uma Vera Will Yara
Zoe""".split()
THINGS = "lamp desk sofa clock radio kettle mirror rug bike tent piano oven fridge phone camera guitar".split()
# The house rules are in no prompt. The model has to find them out from its rewards.
REMEDIES = {
    "stolen": "resend",
    "wet": "resend",
    "old": "refund",
    "noisy": "refund",
    "bent": "repair",
    "dirty": "repair",
}

PROMPT = "Reply with one command. First look up the customer, then track the order, then resend, refund or repair it."
EXAMPLES = [
    *("Tom has a complaint.", "lookup Tom", "Tom ordered a chair.", "track chair", "It is lost.", "resend chair"),
    *("Eve has a complaint.", "lookup Eve", "Eve ordered a vase.", "track vase", "It is ugly.", "refund vase"),
    *("Max has a complaint.", "lookup Max", "Max ordered a drum.", "track drum", "It is broken.", "repair drum"),
]

shared = OpenAI(api_key="set for each attempt")


@evomesh.agent(
    tasks=[{"name": name, "thing": thing, "state": state} for name, thing, state in product(NAMES, THINGS, REMEDIES)],
    resources={"prompt": PROMPT},
    max_new_tokens=8,
)
def helpdesk(task, context):
    """Handles a complaint in three commands."""
    client = shared.with_options(base_url=context.base_url, api_key=context.api_key)
    messages = [{"role": "system", "content": context.resources["prompt"]}]
    messages += [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(EXAMPLES)]

    name = task["name"]
    thing = task["thing"]
    state = task["state"]
    script = {
        f"{name} has a complaint.": f"lookup {name}",
        f"{name} ordered a {thing}.": f"track {thing}",
        f"It is {state}.": f"{REMEDIES[state]} {thing}",
    }
    for news, right in script.items():
        messages.append({"role": "user", "content": news})
        reply = client.chat.completions.create(model="gpt-4o", messages=messages, temperature=0).choices[0].message
        messages.append(reply)
        if reply.content.strip(" .").lower() != right.lower():
            context.emit("wrong command", expected=right, got=reply.content)
            return 0
    return 1
