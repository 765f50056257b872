"""What every algorithm works with: a `Collector` of the run's episodes that also evaluates on held-out tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from math import ceil

from evomesh.contracts.events.fields import Metrics
from evomesh.core.errors import Invalid, Unavailable
from evomesh.core.run_config import ALGORITHMS, RL, RunConfig
from evomesh.core.run_metrics import Metric
from evomesh.core.tasks import Split
from evomesh.core.text import shorten
from evomesh.data.feedback import RatedCalls
from evomesh.data.trajectories.offline import OfflineExample
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.model.policy import Policy
from evomesh.model.sampling import Turn
from evomesh.model.token_meter import TokenMeter
from evomesh.rollout.cache import RunCache
from evomesh.rollout.collector import Collector, Model
from evomesh.rollout.judge.prompt import MAX_EPISODES
from evomesh.rollout.judge.scoring import JudgeScorer
from evomesh.rollout.metrics import summarize
from evomesh.rollout.mixture import NamedTask
from evomesh.rollout.record import EpisodeRecord
from evomesh.train.teacher import Teacher


@dataclass(kw_only=True)
class RunContext(Collector):
    # Another run's or an import's episodes, to learn from in place of the tasks' solutions.
    demonstrations: Sequence[OfflineExample[Trajectory]] = ()
    feedback: Sequence[RatedCalls] = ()
    critic: Model | None = None  # rewrites prompts
    judge: JudgeScorer | None = None
    teacher: Teacher | None = None
    cache: RunCache = field(default_factory=RunCache)
    meter: TokenMeter = field(default_factory=TokenMeter)
    has_scored_episodes: bool = False
    steps_before: int = 0  # those of the runs that this run continues

    @property
    def policy(self) -> Policy:
        """The model, for those who need its weights."""
        assert isinstance(self.model, Policy)
        return self.model

    @property
    def only_evaluates(self) -> bool:
        return ALGORITHMS[self.config.algorithm] == "evaluation"

    @property
    def metric(self) -> Metric:
        return self.config.metric or self.reward_scale.metric

    @property
    def has_success_rate(self) -> bool:
        may_have = self.metric in ("mean_reward", "win_rate")
        return self.metric == "success_rate" or (may_have and self.reward_scale.defines_success)

    @cached_property
    def rating_weights(self) -> tuple[float, float]:
        """For KTO: the weights of a good and of a bad episode, with which both kinds weigh the same in all."""
        logs = self.mixture.logs
        examples = self.demonstrations
        if logs:
            examples = [logs.examples(task)[0] for _, task in self.mixture.every_training_task("")]
        good = sum(example.good is not None for example in examples)
        bad = len(examples) - good
        if not (good and bad):
            return 1.0, 1.0
        return max(bad / good, 1.0), max(good / bad, 1.0)

    def judge_budget_is_low(self, steps_done: int) -> bool:
        """What is left may not pay for another step, a validation and the tests that are still to come."""
        if not self.judge:
            return False
        config = self.config
        groups = 0
        if config.algorithm in RL:
            groups = config.batch_size * (config.resample_rounds + 1) * ceil(config.group_size / MAX_EPISODES)
        tests = 2 if config.teacher and steps_done <= config.warm_start else 1
        tasks = tests * config.eval_tasks + (config.validation_tasks if config.validate_every else 0)
        if config.searches_prompts:
            tasks += config.beam_width * (config.branches + 1) * (config.batch_size + config.validation_batch)
        questions_per_task = 2 if config.metric == "win_rate" else int(self._rates_episodes)
        return not self.judge.has_budget_for(groups, questions_per_task * tasks)

    @property
    def _rates_episodes(self) -> bool:
        """Without a metric, the mean reward may yet turn out to be it."""
        return self.config.metric in (None, "mean_reward")

    def enter_stage(self, config: RunConfig) -> None:
        self.config = config
        self.mixture.set_reward_weights(config.reward_weights or {})
        if self.judge:
            self.judge.set_weight(config.reward_weights or {})

    def count_tokens_of(self, episodes: Sequence[EpisodeRecord]) -> None:
        self.meter.add(turn for episode in episodes for turn in episode.turns)

    def draw(self, split: Split, count: int, seed: str) -> list[NamedTask]:
        return self.ranks.on_all(lambda: self.mixture.draw(split, count, seed))

    def play_greedily(self, split: Split, count: int, seed: str) -> list[EpisodeRecord]:
        episodes = self.play(self.draw(split, count, seed), seed, held_out=split != "train")
        self.count_tokens_of(episodes)
        self.add_ratings(episodes)
        return episodes

    def add_ratings(self, episodes: Sequence[EpisodeRecord]) -> None:
        """Where the mean reward counts, the judge's part of it must be a score of each episode by itself."""
        if self.judge and self._rates_episodes:
            self.judge.rate(episodes)

    def evaluate(self, split: Split = "test", count: int | None = None) -> list[EpisodeRecord]:
        """Play held-out tasks greedily. They are the same for every run, so scores can be compared."""
        seed = f"{split}/{self.config.seed}" if split == "train" else split
        episodes = self.play_greedily(split, count or self.config.eval_tasks, seed)
        for name in self.mixture.sources:  # or a mix would be scored without one of its parts
            self.check_scorable([episode for episode in episodes if episode.environment == name])
        lost = [episode for episode in episodes if episode.is_lost]
        if lost and split != "train":
            first = lost[0]
            raise Unavailable(
                f"The test is not complete: {len(lost):,} of {len(episodes):,} episodes failed on every try, and not "
                f"through the model's reply. The first, in the environment {first.environment}: {first.error}. "
                f"Its task: {shorten(str(first.task.data), 200)}"
            )
        return episodes

    def log_ratios(self, episodes: Sequence[Sequence[Turn]]) -> list[float]:
        """For each episode, the log-probability of its replies now, less that under the starting model."""
        turns = [turn for episode in episodes for turn in episode]
        now = self.logprob_sums(turns)
        with self.policy.reference_weights():
            before = self.logprob_sums(turns)
        by_turn = (after - earlier for after, earlier in zip(now, before, strict=True))
        return [sum(islice(by_turn, len(episode))) for episode in episodes]

    def logprob_sums(self, turns: Sequence[Turn]) -> list[float]:
        """For each turn, the log-probability of its reply under the weights that the learner has now."""

        def sums(share: Sequence[Turn]) -> list[float]:
            return [logprobs_T.sum().item() for logprobs_T in self.policy.engine.logprobs(share, self.check_cancelled)]

        self.meter.add(turns)
        return self.ranks.split(turns, sums) if turns else []

    def turn_losses(self, turns: Sequence[Turn]) -> list[float]:
        """For each turn, the negative log-probability of its reply."""

        def losses(share: Sequence[Turn]) -> list[float]:
            return [
                -logprobs_T.sum().item() for logprobs_T in self.policy.sampler.logprobs(share, self.check_cancelled)
            ]

        self.meter.add(turns)
        return self.ranks.split(turns, losses)

    def summarize(self, episodes: Sequence[EpisodeRecord]) -> Metrics:
        metrics = summarize(episodes, per_environment=len(self.mixture.sources) > 1)
        if self.has_success_rate:
            return metrics
        return {name: value for name, value in metrics.items() if not name.startswith("success_rate")}

    def check_scorable(self, episodes: list[EpisodeRecord]) -> None:
        """Raises if none of the episodes can be scored, and warns of replies that caused errors."""
        first = episodes[0]
        if all(episode.is_lost for episode in episodes):
            reason = f"Every episode failed, the first in the environment {first.environment}: {first.error}"
            # An agent that fails from the start, on every attempt, has a bug that no retry will fix.
            if first.environment in self.mixture.agents and not self.has_scored_episodes:
                raise Invalid(reason)
            raise Unavailable(reason)
        self.has_scored_episodes = True
        if not any(episode.replies for episode in episodes):
            if any(episode.ending == "context_full" for episode in episodes):
                raise Invalid(self._why_context_is_full(episodes))
            reason = (
                f"{first.environment} never called the run's model. Give its client the attempt's base URL and key."
            )
            if not self.only_evaluates:
                raise Invalid(reason)
            self.mixture.warn(reason)
        for episode in episodes:
            if episode.cause == "reply":
                self.mixture.warn(
                    f"Some replies caused an error in {episode.environment}. Those episodes count as failures, and are "
                    "penalised in training. The first: ",
                    shorten(episode.error or "", 300),
                )

    def _why_context_is_full(self, episodes: Sequence[EpisodeRecord]) -> str:
        limit = None
        shortest = 0
        if isinstance(self.model, Policy):
            limit = self.model.context_limit
            prompts = [
                self.model.chat.encode(episode.messages, episode.tools) for episode in episodes if episode.messages
            ]
            shortest = min(map(len, prompts), default=0)

        remedies = []
        if self.config.worked_examples:
            remedies.append(f"shorten worked_examples ({self.config.worked_examples})")
        if self.config.system_prompt:
            remedies.append("shorten system_prompt")
        if limit and shortest >= limit:
            cause = f"The shortest prompt takes {shortest:,} tokens, and the model's context has {limit:,}."
        else:
            size = f" of {limit:,} tokens" if limit else ""
            max_new_tokens = self.mixture.max_new_tokens
            cause = f"The prompts and max_new_tokens ({max_new_tokens}) don't fit in the model's context{size}."
            remedies.append("lower max_new_tokens")
        advice = ", or ".join([*remedies, "name another base_model"])
        return f"{cause} {advice[0].upper()}{advice[1:]}."
