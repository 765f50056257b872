from itertools import combinations
from random import Random

import pytest

from evomesh.core.tasks import Task
from evomesh.envs.fetch import Fetch

TASK = Task("t", {"thing": "rope", "room": "lab", "rooms": ["garage", "lab"], "things": ["map", "rope"]})


async def test_the_splits_share_no_word_with_each_other_or_with_the_examples():
    words = [
        {word for task in Fetch().tasks(split, 2000, Random(0)) for word in task.data["rooms"] + task.data["things"]}
        for split in ("train", "validation", "test")
    ]
    opening = " ".join(message["content"] for message in (await Fetch().episode(TASK).reset())[:-1])
    words.append({word.strip(".,:") for word in opening.split()})
    assert all(first.isdisjoint(second) for first, second in combinations(words, 2))


def test_tasks_are_distinct_and_more_of_them_begin_with_the_same_ones():
    many = Fetch().tasks("test", 10_000, Random(1))
    assert len({task.id for task in many}) == 10_000
    assert many[:64] == Fetch().tasks("test", 64, Random(1))


@pytest.mark.parametrize(
    ("commands", "reward", "understood"),
    [
        (["find rope", "go lab", "take rope"], 1, True),
        ([" Find rope.\n", "GO lab", "take  rope"], 1, True),
        (["go lab", "take rope"], 1, True),
        (["find rope", "go lab", "take map"], 0, True),
        (["find rope", "go garage"], 0, True),
        (["find rope", "find rope", "go lab"], 0, True),
        (["go lab", "go garage"], 0, False),
        (["take rope"], 0, False),
        (["find rope\ngo lab"], 0, False),
        ([""], 0, False),
    ],
)
async def test_the_rules(commands, reward, understood):
    episode = Fetch().episode(TASK)
    await episode.reset()
    *earlier, last = [await episode.step(command) for command in commands]
    assert not any(feedback.done or feedback.reward["task_success"] for feedback in earlier)
    assert last.done is True
    assert last.success == bool(reward)
    assert last.understood == understood
    assert last.reward == {"task_success": reward, "valid_action": understood}
