"""Episodes to imitate, as turns for the learner. Their replies are tokenized anew."""

import math
from collections.abc import Callable, Sequence
from random import Random

import torch

from evomesh.data.trajectories.trajectory import Trajectory, conversations_of, replies_in
from evomesh.model.completions import as_text
from evomesh.model.policy import Policy
from evomesh.model.sampling import Turn
from evomesh.rollout.transcript import Transcript

_UNUSED = Random(0)  # nothing is sampled


def turns_to_imitate(policy: Policy, episode: Trajectory | Transcript) -> list[Turn]:
    """Each reply in its context, unless that is too long for the model."""
    turns = []
    for thread in conversations_of(episode):
        for index in replies_in(thread.messages, thread.prompt_length):
            before = list(map(as_text, thread.messages[:index]))
            context = policy.chat.encode(before, thread.tools)
            reply = policy.chat.encode_reply(before, as_text(thread.messages[index]), thread.tools)
            turns.append(Turn(context, _UNUSED, reply))
    return [turn for turn in turns if len(turn.inputs) <= (policy.context_limit or math.inf)]


@torch.no_grad()
def summed_losses(policy: Policy, pulse: Callable[[], None], turns: Sequence[Turn]) -> list[float]:
    """For each turn, the negative log-probability of its reply."""
    losses = []
    for chunk in policy.engine.chunks(turns):
        pulse()
        logprobs_T = policy.engine.score(turns[chunk], 1.0).logprobs_T
        losses += [-part.sum().item() for part in logprobs_T.split([len(turn.sampled) for turn in turns[chunk]])]
    return losses


def reply_tokens(turns: Sequence[Turn]) -> int:
    return sum(len(turn.sampled) for turn in turns)
