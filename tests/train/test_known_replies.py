"""What a bad rating teaches an agent that chooses among a few replies."""

from random import Random

import pytest
import torch
from transformers import AutoModelForCausalLM

from evomesh.core.tasks import Task
from evomesh.data.feedback import RatedCalls
from evomesh.model.sampling import Turn
from evomesh.train.known_replies import find_known_replies
from evomesh.train.objectives import WrongChoice
from tests.support.toys import Scripted
from tests.train.test_objectives import assistant, episode, moved_trainer, user

STOP = 0
YES, NO, RARE = [1, STOP], [2, STOP], [3, 3, STOP]
COMMON = [YES, NO] * 20
LABELS = ("go hall", "go kitchen", "take")


def asked(replies, first_prompt=0):
    return [Turn([prompt], Random(0), reply) for prompt, reply in enumerate(replies, first_prompt)]


def known(solutions, well_rated):
    return find_known_replies(asked(solutions, 1000), asked(well_rated), {STOP})


def test_a_reply_is_known_if_it_solves_a_task_and_suits_several_prompts():
    assert YES in known(COMMON, COMMON)
    assert RARE in known([*COMMON, RARE], [*COMMON, RARE])
    assert RARE not in known([*COMMON, RARE], COMMON)
    assert RARE not in known(COMMON, [*COMMON, RARE, RARE]), "it may be a user's own text"
    assert [1] not in known([*COMMON, [1], [1]], COMMON), "it was cut off"


def test_open_ended_replies_are_not_known():
    unique = [[10 + number, STOP] for number in range(3)]
    assert known(COMMON * 10, COMMON + unique) is None
    assert known(COMMON + unique, COMMON * 10) is None
    assert known([], COMMON) is None
    assert known(COMMON, [YES, NO] * 5) is None, "too few to tell"
    assert known([YES] * 40, [YES] * 40) is None


class Labels(Scripted):
    def tasks(self, split, count, rng):
        return [Task(label, {}) for label in LABELS]

    def solution(self, task):
        return [task.id]


def rated(prompt, reply, rating, use="fresh", calls=1):
    return RatedCalls(use=use, episode=prompt, rating=rating, calls=[episode(prompt, reply)] * calls)


@pytest.fixture
def trainer(tmp_path):
    with moved_trainer(tmp_path, algorithm="feedback", source=Labels([1]), epochs=1, steps=1) as trainer:
        good = [rated("seek " * count, label, 1) for count in range(1, 9) for label in LABELS]
        held_out = [rated(prompt, "find", 1, "held_out") for prompt in ("go", "take")]
        trainer.context.feedback = good + held_out
        yield trainer


@pytest.mark.parametrize("bad_reply", ["go hall", "take", "find"])
def test_the_loss_of_a_wrong_choice(trainer, tmp_path, bad_reply):
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "moved")
    chat = trainer.policy.chat
    prompt = user("find key")
    context = chat.encode(prompt)
    tokens = {label: chat.encode_reply(prompt, *assistant(label), ()) for label in LABELS}

    def allowed_after(start, labels):
        return sorted({tokens[label][len(start)] for label in labels if tokens[label][: len(start)] == start})

    def logits_after(start):
        return model(torch.tensor([context + start])).logits[0, -1]

    def logprob(reply, *, masked):
        total = 0
        for place, token in enumerate(reply):
            logits = logits_after(reply[:place])
            among = logits[allowed_after(reply[:place], LABELS)] if masked else logits
            total += logits[token] - among.logsumexp(0)
        return total

    choice = []
    while choice not in tokens.values():
        allowed = allowed_after(choice, set(LABELS) - {bad_reply})
        choice.append(allowed[logits_after(choice)[allowed].argmax()])
    loss = logprob(choice, masked=True) - logprob(choice, masked=False)
    count = len(choice)
    if bad_reply in LABELS:
        loss -= (1 - logprob(tokens[bad_reply], masked=True).exp()).log()
        count += len(tokens[bad_reply])
    (loss / count).backward()

    demonstrations = trainer._demonstrations([rated("find key", bad_reply, 0)])
    metrics = trainer._imitate(demonstrations, learning_rate=0)
    assert metrics["loss"] == pytest.approx(loss.item() / count, rel=1e-4)
    torch.testing.assert_close(trainer.gradients, {name: each.grad for name, each in model.named_parameters()})


def test_only_a_short_bad_reply_of_one_call_is_a_wrong_choice(trainer):
    reasoned = rated("go", "take", 0)
    reasoned.calls[0].messages[-1]["reasoning_content"] = "seek"
    others = [rated("go", "take", 0.5), rated("go", "take", 0, calls=2), rated("go", "take " * 9, 0), reasoned]
    take, unknown = trainer.policy.chat.tokenizer.convert_tokens_to_ids(["take", "<|unk|>"])
    trainer.policy.chat.stop_ids |= {unknown}
    for tokens in ([take], [take, unknown]):  # cut off, and with another stop token
        served = rated("go", "take", 0)
        served.calls[0] = served.calls[0].model_copy(
            update={"sampled_ids": [tokens], "metadata": {"base_model": "tiny"}}
        )
        others.append(served)
    demonstrations = trainer._demonstrations([*others, rated("go", "take", 0.2)])
    assert [isinstance(each, WrongChoice) for each in demonstrations] == [False] * 6 + [True]
