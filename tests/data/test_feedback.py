"""Which feedback counts."""

from collections import Counter
from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from evomesh.contracts.events.feedback import episode_id_of
from evomesh.data.feedback import (
    SourceCap,
    Vote,
    can_test_on,
    chosen_correction,
    episode_ratings,
    is_held_out,
    without_overruled,
)

NUMBERS = count(1)


def vote(source="ann", value=1.0, **more):
    number = next(NUMBERS)
    fields = {"target": f"call{number}", "episode": f"episode{number}", "is_judge": source == "judge"} | more
    return Vote(number=number, source=source, value=value, **fields)


def capped(votes):
    return SourceCap(votes)(votes)


def counts(votes):
    return Counter(each.source for each in capped(votes))


@given(st.lists(st.sampled_from(["spam", "spam", "spam", "ann", "bob", "judge", "judge"]), max_size=40))
def test_no_source_outweighs_the_rest(sources):
    kept = counts([vote(source) for source in sources])
    assert set(kept) == set(sources)
    people = {name: number for name, number in kept.items() if name != "judge"}
    if len(people) > 1:
        assert 2 * max(people.values()) <= sum(people.values())
    if people:
        assert kept["judge"] <= sum(people.values())


def test_a_capped_source_keeps_its_earliest_votes_and_a_sole_one_all():
    spam = [vote("spam") for _ in range(50)]
    others = [vote("ann"), vote("bob"), vote("bob")]
    assert capped(spam + others) == spam[:3] + others
    assert capped(spam) == spam


def test_trusted_sources_and_the_judge_silence_no_application():
    application = [vote("app") for _ in range(50)]
    assert counts([*application, vote("dashboard", is_trusted=True), vote("judge")])["app"] == 50
    assert counts([vote("ann"), *(vote("qa", is_trusted=True) for _ in range(50))]) == {"ann": 1, "qa": 50}


def test_each_figure_has_its_own_cap():
    earlier = [vote(source) for source in ["app", "app", "ann"] * 10]
    recent = [vote(source) for source in ["app", "app", "ann"] * 2]
    flood = [vote("spam") for _ in range(100)]
    cap = SourceCap(earlier + recent + flood)
    assert Counter(each.source for each in cap(recent)) == {"app": 2, "ann": 2}
    assert cap(flood) == flood[:36]


def test_one_user_among_many_cannot_decide_a_canary():
    earlier = [vote(f"user{number}") for number in range(100)]
    in_canary = [vote("fan") for _ in range(30)] + [vote(f"user{number}") for number in range(20)]
    assert Counter(each.source for each in SourceCap(earlier + in_canary).for_canary(in_canary))["fan"] == 3
    of_a_team = [vote(source) for source in ["ann", "bob", "eve"] * 50]
    assert SourceCap(of_a_team).for_canary(of_a_team) == of_a_team


def test_an_episode_stays_in_its_environment():
    own = episode_id_of("support", "42")
    assert episode_id_of("support", own) == episode_id_of(None, own) == own
    assert len({own, episode_id_of("sales", own), episode_id_of("sales", "42")}) == 3


def test_a_person_overrules_the_judge_on_an_episode():
    by_person = vote("ann", episode="one")
    elsewhere = vote("judge", episode="two")
    assert without_overruled([vote("judge", episode="one"), by_person, elsewhere]) == [by_person, elsewhere]


def test_an_episode_counts_once():
    votes = [vote(value=1, episode="long", call=2) for _ in range(3)] + [vote(value=0, episode="long", call=3)]
    assert episode_ratings([*votes, vote(value=0, call=1)]) == [0, 0.75]


def test_which_correction_is_imitated():
    common = [vote("ann", 0, correction="a"), vote("bob", 0, correction="a")]
    odd = vote("eve", 0, correction="b")
    trusted = vote("dashboard", 0, correction="c", is_trusted=True)
    assert chosen_correction([*common, odd]).correction == "a"
    assert chosen_correction([*common, odd, trusted]).correction == "c"
    assert chosen_correction([odd, vote("ann"), vote("bob")]) is None


def test_a_test_needs_both_kinds():
    good = [vote(value=0.9) for _ in range(5)]
    assert not can_test_on([])
    assert not can_test_on(good + [vote(value=0.6) for _ in range(4)])
    assert can_test_on(good + [vote(value=0.6) for _ in range(5)])
    assert can_test_on([vote(value=0, correction="a") for _ in range(5)])


def test_the_held_out_episodes_never_change():
    held_out = [number for number in range(4000) if is_held_out(f"ep_{number}")]
    assert 0.13 < len(held_out) / 4000 < 0.17
    assert held_out[:4] == [2, 6, 15, 21]
