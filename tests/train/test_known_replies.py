"""What a bad rating teaches an agent that chooses among a few replies."""

from random import Random

import pytest
import torch
from transformers import AutoModelForCausalLM

from evomesh.data.feedback import RatedCalls
from evomesh.model.sampling import Turn
from evomesh.train.known_replies import find_known_replies
from evomesh.train.objectives import WrongChoice
from tests.train.test_objectives import assistant, episode, moved_trainer, user

STOP = 0
YES, NO, RARE = [1, STOP], [2, STOP], [3, 3, STOP]
LABELS = ("go hall", "go kitchen", "take")


def asked(replies, first_prompt=0):
    return [Turn([prompt], Random(0), reply) for prompt, reply in enumerate(replies, first_prompt)]


def known(solutions, well_rated):
    return find_known_replies(asked(solutions, 1000), asked(well_rated), {STOP})


def test_a_reply_is_known_if_it_solves_a_task_or_suits_several_prompts():
    common = [YES, NO] * 20
    assert YES in known([], common)
    assert RARE in known([*common, RARE], common)
    assert RARE in known([], [*common, RARE, RARE])
    assert RARE not in known([], [*common, RARE])
    asked_again = asked(common) + asked([RARE]) * 5
    assert RARE not in find_known_replies([], asked_again, {STOP})
    assert [1] not in known([], [*common, [1], [1]]), "it was cut off"


def test_open_ended_replies_are_not_known():
    common = [YES, NO] * 20
    unique = [[10 + number, STOP] for number in range(3)]
    assert known([], common + unique) is None
    assert known(common * 10, common + unique) is None, "the traffic is unlike the tasks"
    assert known(unique, common * 10) is None
    assert known(common, [YES, NO] * 5) is None, "too few to tell"
    assert known([], [YES] * 40) is None


def rated(prompt, reply, rating, use="fresh", calls=1):
    return RatedCalls(use=use, episode=prompt, rating=rating, calls=[episode(prompt, reply)] * calls)


@pytest.fixture
def trainer(tmp_path):
    with moved_trainer(tmp_path, algorithm="feedback", replay="successes", epochs=1, steps=1) as trainer:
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
    demonstrations = trainer._demonstrations([*others, rated("go", "take", 0.2)])
    assert [isinstance(each, WrongChoice) for each in demonstrations] == [False] * 4 + [True]
