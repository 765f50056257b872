"""Episodes to imitate, as turns for the learner. Their replies are tokenized anew."""

import math
from collections.abc import Sequence
from itertools import takewhile
from random import Random

from evomesh.core.messages import Message, Tool, text_message
from evomesh.data.trajectories.trajectory import Trajectory, conversations_of, replies_in
from evomesh.model.policy import Policy
from evomesh.model.renderer import ChatRenderer
from evomesh.model.sampler import as_text
from evomesh.model.sampling import Turn
from evomesh.rollout.record import EpisodeRecord

_UNUSED_RNG = Random(0)  # nothing is sampled


def turns_to_imitate(policy: Policy, episode: Trajectory | EpisodeRecord) -> list[Turn]:
    """Each reply in its context, unless that is too long for the model."""
    turns = []
    for conversation in conversations_of(episode):
        for index in replies_in(conversation.messages, conversation.prompt_length):
            if conversation.messages[index].get("weight") == 0:  # OpenAI's mark for a reply that is not to be trained
                continue
            *earlier, reply = [as_text(message) for message in conversation.messages[: index + 1]]
            context = policy.chat.encode(earlier, conversation.tools)
            turns.append(Turn(context, _UNUSED_RNG, policy.chat.encode_reply(earlier, reply, conversation.tools)))
    return [turn for turn in turns if len(turn.inputs) <= (policy.context_limit or math.inf)]


def answer_turn(
    chat: ChatRenderer, earlier: list[Message], reply: Message, tools: Sequence[Tool], thinking: bool | None
) -> Turn:
    """The reply's reasoning is only context. So a corrected answer teaches neither that reasoning, nor to skip it."""
    context = chat.encode(earlier, tools, thinking=thinking)
    tokens = chat.encode_reply(earlier, reply, tools, thinking=thinking)
    if not reply.get("reasoning_content"):
        return Turn(context, _UNUSED_RNG, tokens)
    unanswered = text_message("assistant", "") | {"reasoning_content": reply["reasoning_content"]}
    pairs = zip(tokens[:-1], chat.encode_reply(earlier, unanswered, tools, thinking=thinking), strict=False)
    start = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return Turn(context + tokens[:start], _UNUSED_RNG, tokens[start:])


def reply_tokens(turns: Sequence[Turn]) -> int:
    return sum(len(turn.sampled) for turn in turns)
