"""A conversation stays on one side of an import's split."""

from uuid import uuid4

from evomesh.data.trajectories.offline import pairs_in
from evomesh.data.trajectories.splitting import split_threads
from evomesh.data.trajectories.trajectory import Trajectory


def logged(*questions, system=None, split="train", reward=None, reply="Yes.", **metadata):
    messages = [{"role": "system", "content": system}] if system else []
    for question in questions:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    fields = {"prompt_length": len(messages) - 1, "split": split, "reward": reward, "metadata": metadata}
    return Trajectory(id=uuid4(), task_id="", messages=messages, **fields)


def sides(episodes):
    threads = split_threads(episodes)
    return {episode.id: split for split in threads for thread in threads[split] for episode in thread}


def test_the_calls_of_one_conversation_share_a_side():
    conversations = [
        [
            logged(f"Order {n}?", system="It is 9:00."),
            logged(f"order {n}", "And then?", system="It is 9:01.", session_id=n),
            logged(f"Only the last message {n}.", session_id=n),
        ]
        for n in range(100)
    ]
    side = sides([episode for calls in conversations for episode in calls])
    assert all(len({side[episode.id] for episode in calls}) == 1 for calls in conversations)
    assert set(side.values()) == {"train", "validation", "test"}


def test_a_greeting_or_a_fixed_message_does_not_join_all_conversations():
    greeted = [[logged("Hi", f"Order {n}?"), logged("Hi", f"Order {n}?", "Thanks")] for n in range(100)]
    with_ids = [[logged("Hi", conversation_id=n), logged("Hi", f"Order {n}?", conversation_id=n)] for n in range(100)]
    fixed = [
        [logged("Begin.", system=f"Task {n}"), logged("Begin.", f"Seen {n % 3}", system=f"Task {n}")]
        for n in range(100)
    ]
    timed = [
        [logged("Hi", f"Order {n}?", system=f"At {n}:00"), logged("Hi", f"Order {n}?", "Thanks", system=f"At {n}:01")]
        for n in range(100)
    ]
    for conversations in (greeted, with_ids, fixed, timed):
        side = sides([episode for calls in conversations for episode in calls])
        assert all(len({side[episode.id] for episode in calls}) == 1 for calls in conversations)
        assert 0.1 < list(side.values()).count("test") / len(side) < 0.3


def test_a_question_that_is_often_asked_is_on_one_side_whatever_its_system_message():
    asked = [[logged(f"Question {n}?", system=f"It is {n}:{minute}.") for minute in range(30)] for n in range(10)]
    side = sides([episode for copies in asked for episode in copies])
    assert all(len({side[episode.id] for episode in copies}) == 1 for copies in asked)


def test_a_side_holds_when_the_import_grows_and_a_named_split_takes_the_whole_conversation():
    first = [logged(f"Order {n}?") for n in range(50)]
    before = sides(first)
    after = sides([*reversed(first), *(logged(f"Refund {n}?") for n in range(50))])
    assert {key: after[key] for key in before} == before

    side = sides([*first, logged("Order 7?", "More", split="test")])
    assert [episode for episode in first if side[episode.id] == "test"] == [first[7]]


def test_rated_replies_to_one_prompt_are_paired_from_the_outside_in():
    replies = [logged("Why?", reward=reward, reply=f"Reply {n}") for n, reward in enumerate([0.5, 1, 0, 0.5, 0.2, 0.5])]
    pairs = pairs_in([*replies, logged("Alone?", reward=1), logged("Why?", reply="Not rated")])
    assert [(pair.good.reward, pair.bad.reward) for pair in pairs] == [(1, 0), (0.5, 0.2)]
