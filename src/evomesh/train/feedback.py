"""Learning from rated calls, with a replay of what the model has learnt before. No call is stored with the run."""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from math import inf
from random import Random

from jinja2 import TemplateError

from evomesh.contracts.events.fields import Metrics
from evomesh.core.completions import ChatRequest, ChatRequestError
from evomesh.core.errors import Invalid
from evomesh.data.feedback import RatedCalls
from evomesh.data.trajectories.offline import OfflineExample
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.gate.feedback import as_metrics, ranking_test
from evomesh.model.sampler import as_text
from evomesh.model.sampling import SamplingParams, Turn
from evomesh.rollout.mixture import NamedTask
from evomesh.rollout.record import EpisodeRecord
from evomesh.train.base import StepBatch
from evomesh.train.context import RunContext
from evomesh.train.epochs import replay_sizes
from evomesh.train.imitation import answer_turn, reply_tokens, turns_to_imitate
from evomesh.train.known_replies import KnownReplies, OtherReplies, find_known_replies, is_whole
from evomesh.train.objectives import LOWEST_GOOD_RATING, Demonstration, WrongChoice, rated_likelihood
from evomesh.train.trainer import Trainer

_UNUSED_RNG = Random(0)  # nothing is drawn at random
_TASKS_FOR_KNOWN_REPLIES = 500


class FeedbackTrainer(Trainer):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context, objective=rated_likelihood)

    def _collect(self, step: int) -> StepBatch:
        items = self._tasks_of_epochs(step)
        rated = self._demonstrations([item for item in items if isinstance(item, RatedCalls)])
        solved, others = self._solve([item for item in items if not isinstance(item, RatedCalls)])
        played = self.context.play(others, f"{self._seed}/{step}") if others else []
        self.context.count_tokens_of(played)
        episodes = [*solved, *(episode for episode in played if episode.is_worth_imitating)]
        replayed = [turns_to_imitate(self.policy, episode) for episode in episodes]
        demonstrations = rated + [OfflineExample(turns) for turns in replayed if turns]
        Random(f"{self._seed}/{step}").shuffle(demonstrations)
        return StepBatch(step, is_offline=True, demonstrations=demonstrations)

    def _draw_epoch(self, seed: str) -> list[RatedCalls | NamedTask]:
        """All fresh examples, and a new sample to replay."""
        fresh = [example for example in self.context.feedback if example.use == "fresh"]
        earlier = [example for example in self.context.feedback if example.use == "earlier"]
        earlier_count, task_count = replay_sizes(len(fresh), len(earlier))
        rng = Random(seed)
        tasks = self.context.mixture.draw("train", task_count, seed)
        items: list[RatedCalls | NamedTask] = [*fresh, *rng.sample(earlier, earlier_count), *tasks]
        rng.shuffle(items)
        return items

    def _solve(self, tasks: Sequence[NamedTask]) -> tuple[Sequence[Trajectory | EpisodeRecord], list[NamedTask]]:
        """The successes of the tasks' own solutions, and the tasks that the model has to play itself."""
        context = self.context
        mixture = context.mixture
        if mixture.logs:
            return [example.good for _, task in tasks for example in mixture.logs.examples(task) if example.good], []
        by_solutions = self.config.replay == "solutions"
        has_solution = context.ranks.on_all(lambda: [by_solutions and bool(mixture.solution(*task)) for task in tasks])
        scripted = [task for task, has in zip(tasks, has_solution, strict=True) if has]
        others = [task for task, has in zip(tasks, has_solution, strict=True) if not has]
        solved = context.ranks.on_all(lambda: mixture.solve(scripted)) if scripted else []
        return [episode for episode in solved if episode.is_worth_imitating], others

    def _demonstrations(self, examples: Sequence[RatedCalls]) -> list[Demonstration]:
        demonstrations: list[Demonstration] = []
        wrong_choices: list[tuple[Turn, float]] = []
        for example in examples:
            turns = self._turns(example)
            rating = example.rating
            if not turns:
                continue
            if self._is_wrong_choice(example, turns):
                wrong_choices.append((turns[0], rating))
            else:
                good = turns if rating > 0 else None
                bad = turns if rating < 1 else None
                demonstrations.append(OfflineExample(good, bad, rating))
        return demonstrations + self._with_next_choices(wrong_choices)

    def _is_wrong_choice(self, example: RatedCalls, turns: Sequence[Turn]) -> bool:
        """Among several calls it is not known which was wrong."""
        has_reasoned = example.calls[0].messages[-1].get("reasoning_content")
        if example.rating >= LOWEST_GOOD_RATING or len(turns) > 1 or has_reasoned or not self._known_replies:
            return False
        (turn,) = turns
        known = self._known_replies
        if len(turn.context) + known.max_length > (self.policy.context_limit or inf):
            return False
        if turn.sampled in known:
            return True
        if len(turn.sampled) > 2 * known.max_length:  # it may answer another kind of question
            return False
        # A known reply that was cut off, or is in other tokens, would be its own next choice.
        return is_whole(turn.sampled, self.policy.chat.stop_ids) and self._text(turn.sampled) not in self._known_texts

    def _with_next_choices(self, wrong_choices: Sequence[tuple[Turn, float]]) -> list[WrongChoice]:
        if not wrong_choices:
            return []
        known = self._known_replies
        assert known
        greedy = SamplingParams(0, known.max_length, frozenset(self.policy.chat.stop_ids))

        def choose_again(share: Sequence[tuple[Turn, float]]) -> list[list[int]]:
            turns = [Turn(bad.context, bad.rng, constraint=OtherReplies(known, tuple(bad.sampled))) for bad, _ in share]
            self.policy.engine.sample(turns, greedy, self.context.check_cancelled)
            self.policy.engine.release_memory()  # the update needs it
            return [turn.sampled for turn in turns]

        replies = self.context.ranks.split(wrong_choices, choose_again)
        return [
            WrongChoice(
                bad=[known.as_choice(bad)] if bad.sampled in known else [],
                rating=rating,
                next_choice=known.as_choice(Turn(bad.context, bad.rng, reply)),
            )
            for (bad, rating), reply in zip(wrong_choices, replies, strict=True)
        ]

    @cached_property
    def _known_replies(self) -> KnownReplies | None:
        """They don't depend on the weights, so a run that resumes finds the same."""
        solved, _ = self._solve(self.context.draw("train", _TASKS_FOR_KNOWN_REPLIES, "known replies"))
        trained = [example for example in self.context.feedback if example.use != "held_out"]
        return find_known_replies(
            (turn for episode in solved for turn in turns_to_imitate(self.policy, episode)),
            (turn for example in trained if example.rating >= LOWEST_GOOD_RATING for turn in self._turns(example)),
            self.policy.chat.stop_ids,
        )

    @cached_property
    def _known_texts(self) -> set[str]:
        assert self._known_replies
        return {self._text(reply) for reply in self._known_replies.replies}

    def _text(self, whole_reply: Sequence[int]) -> str:
        return str(self.policy.chat.tokenizer.decode(list(whole_reply[:-1]))).strip()

    def _turns(self, example: RatedCalls) -> list[Turn]:
        """Empty if the model can't read one of its calls."""
        try:
            turns = [self._turn(call) for call in example.calls]
        except (ChatRequestError, TemplateError, TypeError, ValueError, KeyError):
            self.context.mixture.warn("The model's chat template refuses some rated calls, which are left out.")
            return []
        if any(len(turn.inputs) > (self.policy.context_limit or len(turn.inputs)) for turn in turns):
            self.context.mixture.warn("Some rated calls don't fit in the model's context, and are left out.")
            return []
        return turns

    def _turn(self, call: Trajectory) -> Turn:
        """In the context that serving would give it."""
        request = ChatRequest(messages=call.messages[:-1]).with_system_prompt(self.config.system_prompt)
        earlier = [as_text(message) for message in request.messages]
        thinking = call.metadata.get("thinking")
        if call.sampled_ids and call.metadata.get("base_model") == self.policy.name:
            context = self.policy.chat.encode(earlier, call.tools, thinking=thinking)
            return Turn(context, _UNUSED_RNG, call.sampled_ids[0])
        return answer_turn(self.policy.chat, earlier, as_text(call.messages[-1]), call.tools, thinking)

    def test_metrics(self) -> Metrics:
        held_out = [(each, self._turns(each)) for each in self.context.feedback if each.use == "held_out"]
        readable = [(example, turns) for example, turns in held_out if turns]
        if not readable:
            raise Invalid("The model can read none of the held-out calls, so it can't be tested on them.")
        all_turns = [turns for _, turns in readable]
        with self.policy.reference_weights():
            before = self._mean_logprobs(all_turns)
        after = self._mean_logprobs(all_turns)
        episodes = [example.episode for example, _ in readable]
        ratings = [example.rating for example, _ in readable]
        return as_metrics(ranking_test(episodes, ratings, before, after))

    def _mean_logprobs(self, examples: Sequence[Sequence[Turn]]) -> list[float]:
        """For each token, or the length of a reply would decide its rank."""
        by_turn = iter(self.context.logprob_sums([turn for turns in examples for turn in turns]))
        return [sum(islice(by_turn, len(turns))) / reply_tokens(turns) for turns in examples]
