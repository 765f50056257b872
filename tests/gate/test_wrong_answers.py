"""What a wrong answer shows of its episode."""

from uuid import uuid4

import pytest

from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.gate.wrong_answers import wrong_answers


@pytest.mark.parametrize(
    ("texts", "last_prompt"),
    [
        (["Door 29, locker 84."], None),
        (["Door 29, locker 84.", "84"], None),
        (["Door 29, locker 84.", "84", "That is wrong."], None),
        (["Door 29, locker 84.", "Noted.", "The door?", "84"], "The door?"),
        (["Door 29, locker 84.", "Noted.", "Ready?", "Yes.", "The door?", "84", "That is wrong."], "The door?"),
    ],
)
def test_a_final_reply_is_shown_with_the_message_that_it_answers(texts, last_prompt):
    example = ["Bike 52. The bike?", "52"]
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(example + texts)]
    episode = Trajectory(id=uuid4(), task_id="t", messages=messages, prompt_length=3, success=False)
    (answer,) = wrong_answers([episode], None)
    assert (answer.prompt, answer.last_prompt) == ("Door 29, locker 84.", last_prompt)
