"""Learning from rated calls, with a replay of what the model has learnt before. No call is stored with the run."""

from collections.abc import Sequence
from itertools import islice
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
from evomesh.model.sampling import Turn
from evomesh.rollout.mixture import NamedTask
from evomesh.rollout.record import EpisodeRecord
from evomesh.train.base import StepBatch
from evomesh.train.context import RunContext
from evomesh.train.epochs import replay_sizes
from evomesh.train.imitation import answer_turn, reply_tokens, turns_to_imitate
from evomesh.train.objectives import Demonstration, rated_likelihood
from evomesh.train.trainer import Trainer

_UNUSED_RNG = Random(0)  # nothing is sampled


class FeedbackTrainer(Trainer):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context, objective=rated_likelihood)

    def collect(self, step: int) -> StepBatch:
        self._latest_step = step
        items = self._tasks_of_epochs(step)
        rated = [self._as_demonstration(item) for item in items if isinstance(item, RatedCalls)]
        tasks = [item for item in items if not isinstance(item, RatedCalls)]
        replayed = [turns_to_imitate(self.policy, episode) for episode in self._solved(tasks, step)]
        demonstrations = [each for each in rated if each] + [OfflineExample(turns) for turns in replayed if turns]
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

    def _solved(self, tasks: Sequence[NamedTask], step: int) -> Sequence[Trajectory | EpisodeRecord]:
        """By the tasks' own solutions. Where there is none, by the model itself, if it succeeds."""
        context = self.context
        mixture = context.mixture
        if mixture.logs:
            return [example.good for _, task in tasks for example in mixture.logs.examples(task) if example.good]
        by_solutions = self.config.replay == "solutions"
        has_solution = context.ranks.on_all(lambda: [by_solutions and bool(mixture.solution(*task)) for task in tasks])
        scripted = [task for task, has in zip(tasks, has_solution, strict=True) if has]
        others = [task for task, has in zip(tasks, has_solution, strict=True) if not has]
        solved = context.ranks.on_all(lambda: mixture.solve(scripted)) if scripted else []
        played = context.play(others, f"{self._seed}/{step}") if others else []
        return [episode for episode in (*solved, *played) if episode.is_worth_imitating]

    def _as_demonstration(self, example: RatedCalls) -> Demonstration | None:
        turns = self._turns(example)
        if not turns:
            return None
        rating = example.rating
        return OfflineExample(good=turns if rating > 0 else None, bad=turns if rating < 1 else None, rating=rating)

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
