"""Episodes to imitate, as turns for the learner. Their replies are tokenized anew."""

import math
from collections.abc import Sequence
from random import Random

from evomesh.environments.referee import Transcript
from evomesh.training.answering import as_text
from evomesh.training.policy import Policy
from evomesh.training.sampling import Turn
from evomesh.trajectories.record import Trajectory, replies_in, threads_of

_UNUSED = Random(0)  # nothing is sampled


def turns_to_imitate(policy: Policy, episode: Trajectory | Transcript) -> list[Turn]:
    """Each reply in its context, unless that is too long for the model."""
    turns = []
    for thread in threads_of(episode):
        for index in replies_in(thread.messages, thread.prompt_length):
            before = list(map(as_text, thread.messages[:index]))
            context = policy.chat.encode(before, thread.tools)
            reply = policy.chat.encode_reply(before, as_text(thread.messages[index]), thread.tools)
            turns.append(Turn(context, _UNUSED, reply))
    return [turn for turn in turns if len(turn.inputs) <= (policy.context_limit or math.inf)]


def reply_tokens(turns: Sequence[Turn]) -> int:
    return sum(len(turn.sampled) for turn in turns)
