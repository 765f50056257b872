"""A question as a turn for the engine, and that turn as an answer."""

import math
from random import Random

from jinja2 import TemplateError

from evomesh.chat.messages import for_template
from evomesh.core.completions import CONTEXT_FULL, ChatRequest, ChatRequestError, Completion
from evomesh.core.messages import Message
from evomesh.model.policy import Policy
from evomesh.model.sampling import Sampling, Turn

TEMPLATE_REFUSES = "chat_template_error"


def turn_for(policy: Policy, question: ChatRequest, seed: str, sampling: Sampling) -> Turn:
    chat, limit = policy.chat, min(sampling.max_new_tokens, question.max_tokens or sampling.max_new_tokens)
    try:
        context = chat.encode(list(map(as_text, question.messages)), question.tools, thinking=question.thinking)
    except (TemplateError, TypeError, ValueError) as error:
        words = f"The model's chat template refuses these messages: {error}"
        raise ChatRequestError(words, code=TEMPLATE_REFUSES, param="messages") from error
    if len(context) + limit > (policy.context_limit or math.inf):
        raise ChatRequestError(
            f"This model's maximum context length is {policy.context_limit} tokens. The messages take {len(context)}, "
            f"and the reply may take {limit}.",
            code=CONTEXT_FULL,
            param="messages",
        )
    halts = chat.watch_for(question.stop, context) if question.stop else None
    return Turn(context, Random(seed), limit=limit, halts=halts)


def answer_of(policy: Policy, question: ChatRequest, turn: Turn, sampling: Sampling) -> Completion:
    tools = () if question.parameters.get("tool_choice") == "none" else question.tools
    reply = policy.chat.parse(turn.sampled, tools, question.stop, turn.context)
    cut_off = not sampling.stopped(turn)
    turn.halts = None  # ranks send each other their turns
    return Completion(
        message=reply.message,
        finish_reason="length" if cut_off else "tool_calls" if reply.message.get("tool_calls") else "stop",
        prompt_tokens=len(turn.context),
        completion_tokens=len(turn.sampled),
        model=policy.name,
        tokens=turn,
        cut_off=cut_off,
        unclosed=reply.unclosed,
    )


def as_text(message: Message) -> Message:
    plain = for_template(message)
    if not isinstance(plain["content"], str):
        raise ChatRequestError("This model reads only text.", code="unsupported_content", param="messages")
    return plain | {"role": "system"} if plain["role"] == "developer" else plain
