"""Live scores, from the votes that count. The cap on a source holds within each figure."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from sqlalchemy import Connection, func, select

from evomesh.contracts.traffic import LiveQuery, LiveScore, LiveState, Tally, Traffic, VersionInfo
from evomesh.core.statistics import wilson
from evomesh.data.feedback import SourceCap, Vote, can_test_on, chosen_correction, episode_ratings, grouped, is_held_out
from evomesh.infra.storage.database import Database
from evomesh.infra.storage.rows import all_rows
from rl_coordinator.replies import reply_from
from rl_coordinator.tables import CallCountRow, CallRow, call_counts, calls, feedback
from rl_coordinator.traffic.store import read_votes, with_feedback

_MAX_VERSIONS = 20
_MAX_WORST = 20
_EARLIER_WINDOWS = 10


def live_score(ratings: Sequence[float]) -> LiveScore:
    """Wilson's interval is for thumbs. For ratings in between it is on the wide side."""
    if not ratings:
        return LiveScore()
    low, high = wilson(fmean(ratings), len(ratings))
    return LiveScore(episodes=len(ratings), score=fmean(ratings), low=low, high=high)


def live_state(database: Database, query: LiveQuery) -> LiveState:
    """It blocks."""
    votes = read_votes(database, query.environment, query.trusted_sources)
    capped = SourceCap(votes)
    with_text = [vote for vote in votes if vote.has_text]
    of_champion = [vote for vote in votes if vote.run_id == query.champion]
    episodes = list(grouped(sorted(of_champion, key=lambda vote: -vote.call), lambda vote: vote.episode).values())
    recent = episodes[: query.window]
    earlier = episodes[query.window : query.window * (1 + _EARLIER_WINDOWS)]
    in_canary = capped.for_canary(vote for vote in votes if query.canary and vote.canary == query.canary)

    def score(some: list[list[Vote]]) -> LiveScore:
        return live_score(episode_ratings(capped(vote for episode in some for vote in episode)))

    challenger = episode_ratings(vote for vote in in_canary if vote.to_challenger)
    champion = episode_ratings(vote for vote in in_canary if not vote.to_challenger)
    return LiveState(
        versions=_versions(database, query.environment, votes, capped),
        mark=max((vote.number for vote in votes), default=0),
        recorded=len({vote.episode for vote in capped(with_text)}),
        new=len({vote.episode for vote in capped(vote for vote in with_text if vote.number > query.mark)}),
        is_testable=can_test_on(capped(vote for vote in with_text if is_held_out(vote.episode))),
        capped=_describe_cap(votes, capped(votes)),
        recent=score(recent),
        earlier=score(earlier),
        challenger=live_score(challenger),
        champion=live_score(champion),
        canary_ratings=_tallies(in_canary),
    )


def _tallies(in_canary: Sequence[Vote]) -> list[Tally]:
    tallies = []
    for (to_challenger, share), votes in grouped(
        in_canary, lambda vote: (vote.to_challenger, vote.canary_share)
    ).items():
        counts = Counter(round(rating, 3) for rating in episode_ratings(votes))
        tallies += [Tally(to_challenger, share, rating, episodes) for rating, episodes in counts.items()]
    return tallies


def overview(database: Database, environment: str, trusted_sources: Sequence[str]) -> Traffic:
    """It blocks."""
    given = read_votes(database, environment, trusted_sources)
    capped = SourceCap(given)
    votes = capped(given)
    targets = [own for own in grouped(votes, lambda vote: vote.target).values() if own[0].has_text]
    corrected = {own[0].call for own in targets if chosen_correction(own)}
    ratings = {own[0].call: fmean(vote.value for vote in own) for own in targets if own[0].call not in corrected}
    bad = [call for call, rating in ratings.items() if rating < 0.5]
    numbers = sorted(bad, key=lambda call: (ratings[call], -call))[:_MAX_WORST]

    def read(sql: Connection) -> Traffic:
        rows = all_rows(sql, CallRow, select(calls).where(calls.c.number.in_(numbers)))
        return Traffic(
            environment=environment,
            versions=versions,
            feedback=sql.execute(select(func.count()).where(feedback.c.environment == environment)).scalar_one(),
            capped=_describe_cap(given, votes),
            worst=with_feedback(sql, sorted(rows, key=lambda call: numbers.index(call.number))),
        )

    versions = _versions(database, environment, given, capped)
    return database.wait(read)


def _versions(database: Database, environment: str, votes: Sequence[Vote], capped: SourceCap) -> list[VersionInfo]:
    newest = select(call_counts).filter_by(environment=environment).order_by(call_counts.c.last_call_at.desc())
    rows = database.wait(lambda sql: all_rows(sql, CallCountRow, newest.limit(_MAX_VERSIONS)))
    by_version = grouped(votes, lambda vote: vote.run_id)
    return [
        reply_from(row, VersionInfo, rating=live_score(episode_ratings(capped(by_version.get(row.run_id, ())))))
        for row in rows
    ]


def _describe_cap(given: Sequence[Vote], counted: Sequence[Vote]) -> str | None:
    kept = Counter(vote.source for vote in counted)
    sentences = []
    for source, own in grouped(given, lambda vote: vote.source).items():
        if kept[source] < len(own):
            name = own[0].source_name
            who = f"The source {name!r}" if name else "One user"
            sentences.append(f"{who} gave {len(own):,} ratings, of which {kept[source]:,} count, as many as the rest.")
    if not sentences:
        return None
    return f"{' '.join(sentences)} A source that is among trusted_sources counts in full."
