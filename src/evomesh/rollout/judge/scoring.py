"""From a judge's marks to rewards, and to wins over the starting model. A failed judgement is never a score."""

from collections.abc import Callable, Mapping, Sequence
from random import Random
from statistics import fmean

from evomesh.core.batching import batched, even_batches
from evomesh.core.errors import Unavailable
from evomesh.core.hashing import digest
from evomesh.core.run_config import RunConfig
from evomesh.core.run_metrics import TIE
from evomesh.core.tasks import JUDGE
from evomesh.core.text import shorten
from evomesh.model.ranks import Ranks
from evomesh.rollout.judge.judge import Judge, Judgement, JudgeUsage
from evomesh.rollout.judge.prompt import MAX_EPISODES, MAX_SCORE, Mark, Transcript, outcome
from evomesh.rollout.judge.screen import addresses_judge
from evomesh.rollout.record import EpisodeRecord

_SCREENED_OUT = Mark(reason="It addresses the judge, so the judge was not asked.", score=0)
_MARGIN = 1.5
_FAILURES_OF_AN_OUTAGE = 4  # questions in a row
_MAX_UNJUDGED_SHARE = 0.05  # of a test's tasks. A provider's filter may refuse a few for good
_MAX_REASON = 2000  # characters that are stored with an episode


class JudgeFailed(Unavailable):
    """The judge is down, or held-out episodes lack their judgement and so have no score."""


class JudgeScorer:
    def __init__(self, judge: Judge, config: RunConfig, ranks: Ranks, warn: Callable[..., None]) -> None:
        self._judge = judge
        self._config = config
        self._ranks = ranks
        self._warn = warn
        self._failures_in_a_row = 0
        self._tokens_reported = judge.usage.tokens
        self.set_weight(config.reward_weights or {})

    def set_weight(self, reward_weights: Mapping[str, float]) -> None:
        self._weight = reward_weights.get(JUDGE, 1.0)

    def rank(self, groups: Sequence[Sequence[EpisodeRecord]]) -> None:
        """Reward each episode with the share of its group that it beats. A tie counts half."""
        panels: list[Sequence[list[EpisodeRecord]]] = []  # for each question, the copies of each of its episodes
        for group in groups:
            copies: dict[str, list[EpisodeRecord]] = {}
            for episode in self._judgeable(group):
                copies.setdefault(digest(vars(Transcript.of(episode))), []).append(episode)
            distinct = list(copies.values())
            Random(group[0].seed).shuffle(distinct)
            if len(distinct) > 1:
                panels += even_batches(distinct, MAX_EPISODES)
            else:  # there is nothing to ask
                for episode in (episode for alike in distinct for episode in alike):
                    self._reward(episode, TIE)

        judgements = self._ask([[Transcript.of(alike[0]) for alike in panel] for panel in panels])
        has_failed = all(judgement.error for judgement in judgements)
        self._failures_in_a_row = self._failures_in_a_row + len(judgements) if has_failed else 0
        if self._failures_in_a_row >= _FAILURES_OF_AN_OUTAGE:
            _all_given(judgements)
        for panel, judgement in zip(panels, judgements, strict=True):
            if judgement.error:
                for episode in (episode for alike in panel for episode in alike):
                    episode.fail("error", f"The judge failed. {judgement.error}", "outage")
                self._warn("Some groups got no judgement, and are not trained on. The first: ", judgement.error)
                continue
            marked = [(episode, mark) for alike, mark in zip(panel, judgement.marks, strict=True) for episode in alike]
            for episode, mark in marked:
                share = fmean(outcome(mark, other_mark) for other, other_mark in marked if other is not episode)
                self._reward(episode, share, mark)

    def rate(self, episodes: Sequence[EpisodeRecord]) -> None:
        """Reward each episode with its own score, from 0 to 1, which the judge gives without seeing the others."""
        judgeable = self._judgeable(episodes)
        judgements = _all_given(self._ask([[Transcript.of(episode)] for episode in judgeable]))
        for episode, judgement in zip(judgeable, judgements, strict=True):
            (mark,) = judgement.marks
            self._reward(episode, mark.score / MAX_SCORE, mark)

    def compare(self, episodes: Sequence[EpisodeRecord], rivals: Sequence[Transcript | None]) -> list[float]:
        """For each episode, its share of the two verdicts against its rival, one in each order.

        A rival that ended in an error is None. An episode that did so never wins.
        """
        wins: dict[int, float] = {}
        questions = []
        for index, (episode, rival) in enumerate(zip(episodes, rivals, strict=True)):
            own = Transcript.of(episode)
            if own == rival and not episode.error:
                wins[index] = TIE
            elif episode.error or not episode.replies or self._is_screened_out(own):
                wins[index] = 0.0
            elif rival is None or self._is_screened_out(rival):
                wins[index] = 1.0
            else:
                questions += [[own, rival], [rival, own]]

        judgements = self._ask(questions)
        both_orders = list(batched(judgements, 2))
        if sum(any(each.error for each in both) for both in both_orders) > _MAX_UNJUDGED_SHARE * len(episodes):
            _all_given(judgements)
        asked = [(index, episode) for index, episode in enumerate(episodes) if index not in wins]
        for (index, episode), (own_leads, rival_leads) in zip(asked, both_orders, strict=True):
            error = own_leads.error or rival_leads.error
            if error:
                wins[index] = 0.0
                self._warn("A few held-out tasks got no judgement, and count as not won. The first: ", error)
                continue
            own_first, rival_second = own_leads.marks
            rival_first, own_second = rival_leads.marks
            wins[index] = fmean([outcome(own_first, rival_second), outcome(own_second, rival_first)])
            episode.metadata[JUDGE] = {
                "model": self._judge.name,
                "verdicts": [
                    {"own": _stored(own_first), "rival": _stored(rival_second)},
                    {"own": _stored(own_second), "rival": _stored(rival_first)},
                ],
            }
        return [wins[index] for index in range(len(episodes))]

    def has_budget_for(self, groups: int, held_out_questions: int) -> bool:
        """Judging by the calls so far, with a margin. A held-out question is about one or two episodes."""
        usage = self._judge.usage
        expected = (groups * usage.tokens + held_out_questions * usage.pair_tokens) / max(usage.calls, 1)
        return usage.tokens + _MARGIN * expected <= self._judge.budget

    def usage_metrics(self) -> dict[str, float]:
        """The tokens since the last time that this was asked, and those of the whole run."""
        total = self._judge.usage.tokens
        new_tokens = total - self._tokens_reported
        self._tokens_reported = total
        return {"judge_tokens": new_tokens, "total_judge_tokens": total}

    def _judgeable(self, episodes: Sequence[EpisodeRecord]) -> list[EpisodeRecord]:
        """An episode whose reply caused an error, or addresses the judge, gets the lowest score without a question."""
        judgeable = []
        for episode in episodes:
            if episode.cause == "reply":
                self._reward(episode, 0.0)
            elif episode.replies and not episode.error:
                if self._is_screened_out(Transcript.of(episode)):
                    self._reward(episode, 0.0, _SCREENED_OUT)
                else:
                    judgeable.append(episode)
        return judgeable

    def _is_screened_out(self, transcript: Transcript) -> bool:
        found = addresses_judge(transcript)
        if found:
            self._warn("Some replies tell the judge what to say, and get the lowest score.")
        return found

    def _ask(self, questions: Sequence[Sequence[Transcript]]) -> list[Judgement]:
        def ask() -> tuple[list[Judgement], JudgeUsage]:
            return self._judge.judge(questions), self._judge.usage

        judgements, self._judge.usage = self._ranks.on_first(ask)
        if any(judgement.was_shortened for judgement in judgements):
            self._warn("Some episodes don't fit in the judge's context, so it saw only their start and their end.")
        return judgements

    def _reward(self, episode: EpisodeRecord, value: float, mark: Mark | None = None) -> None:
        if self._config.judge_is_only_scorer:
            episode.turn_rewards = [0.0] * len(episode.turn_rewards)
        episode.turn_rewards[-1] += self._weight * value
        episode.reward_parts[JUDGE] = value
        if mark:
            episode.metadata[JUDGE] = {"model": self._judge.name, **_stored(mark)}


def _stored(mark: Mark) -> dict[str, object]:
    return {"score": mark.score, "reason": shorten(mark.reason, _MAX_REASON)}


def _all_given(judgements: list[Judgement]) -> list[Judgement]:
    errors = [judgement.error for judgement in judgements if judgement.error]
    if errors:
        raise JudgeFailed(f"The judge failed on {len(errors):,} of {len(judgements):,} questions. {errors[0]}")
    return judgements
