"""All that an algorithm gets: the model, the tasks and resources, a way to play them, and the signal to stop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from evomesh.core.completions import ChatModel, ChatRequest, Completion
from evomesh.core.errors import Invalid, Unavailable
from evomesh.core.run_config import RunConfig
from evomesh.core.run_metrics import Metric, RewardScale
from evomesh.core.tasks import SUCCESS, Split, Task
from evomesh.core.text import shorten
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.envs.agent_env import Runners
from evomesh.model.policy import Policy
from evomesh.model.sampling import Turn
from evomesh.rollout import failures
from evomesh.rollout.batcher import Job, Manner, Player, converse
from evomesh.rollout.metrics import summarize
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.rollout.rollout import Rollout
from evomesh.train.imitation import reply_tokens, summed_losses, turns_to_imitate
from evomesh.train.ranks import ALONE, Ranks


@dataclass
class RunContext:
    player: Player
    course: EnvironmentMixture
    recipe: RunConfig
    demonstrations: Sequence[Trajectory] = ()
    critic: Player | None = None
    runners: Runners | None = None
    ranks: Ranks = ALONE
    pulse: Callable[[], None] = lambda: None  # raises once the run is to stop
    proven: bool = False  # some episodes of this run have been scored
    steps_before: int = 0  # those of the runs that it goes on from
    reward_scale: RewardScale = field(default_factory=RewardScale)

    @property
    def metric(self) -> Metric:
        return self.recipe.metric or self.reward_scale.metric

    @property
    def has_success_rate(self) -> bool:
        return self.metric == "success_rate" or (self.metric == "mean_reward" and self.reward_scale.defines_success)

    def draw(self, split: Split, seed: str, count: int) -> list[tuple[str, Task]]:
        return self.ranks.each(lambda: self.course.draw(split, count, seed))[0]

    def play(self, split: Split, seed: str, tasks: int) -> list[Rollout]:
        """Greedily, and up to the run's horizon."""
        return self.play_tasks(self.draw(split, seed, tasks), seed, held_out=split != "train")

    def play_tasks(
        self,
        tasks: Sequence[tuple[str, Task]],
        seed: str,
        *,
        samples: int = 1,
        horizon: int = 0,
        temperature: float = 0,
        held_out: bool = False,
    ) -> list[Rollout]:
        course, ranks = self.course, self.ranks
        manner = Manner(temperature, course.max_new_tokens, binds_outside=bool(self.recipe.max_new_tokens))

        def play(share: Sequence[Rollout]) -> Sequence[Rollout]:
            local, remote = list[Job](), list[Job]()
            for one in share:
                job = partial(one.play, course.referees[one.environment], self.runners, horizon or self.recipe.horizon)
                (remote if one.environment in course.agents else local).append(job)
            course.begin_round()
            instant = all(referee.gym.is_instant for referee in course.referees.values())
            converse(self.player, manner, course.stage, self.pulse, local, remote, instant=instant)
            return share

        def play_all(planned: list[Rollout]) -> list[Rollout]:
            # Only the first rank reaches the runners.
            return list(ranks.alone(lambda: play(planned))) if course.agents else ranks.split(planned, play)

        planned = [
            Rollout(name, task, sample=sample, seed=f"{seed}/{task.id}/{sample}")
            for name, task in tasks
            for sample in range(samples)
        ]
        rollouts = play_all(planned)
        if held_out:
            rollouts = failures.retried(rollouts, play_all)
        else:
            failures.attribute(rollouts, play_all)
            self._warn_of_lost(rollouts)
        self._note_rewards(rollouts)
        failures.give_lowest_reward(rollouts, self.reward_scale.lowest)
        return rollouts

    def _warn_of_lost(self, rollouts: Sequence[Rollout]) -> None:
        for rollout in rollouts:
            if rollout.is_lost:
                self.course.warn(
                    f"Some training episodes of {rollout.environment} met an outage, and are neither scored nor "
                    "trained on. The first: ",
                    shorten(rollout.error or "", 300),
                )

    def _note_rewards(self, rollouts: Sequence[Rollout]) -> None:
        for rollout in rollouts:
            if rollout.error:
                continue
            has_grade = SUCCESS in self.course.referees[rollout.environment].gym.reward_weights
            grade = rollout.reward_parts.get(SUCCESS, 0.0) if has_grade else None
            reward = sum(rollout.turn_rewards)
            self.reward_scale.note(rollout.environment, reward, grade, states_success=rollout.states_success)
        self.reward_scale.lacked_success = not self.reward_scale.defines_success

    def evaluate(self, split: Split = "test") -> list[Rollout]:
        """Play held-out tasks greedily. They are the same for every run, so scores can be compared."""
        seed = f"{split}/{self.recipe.seed}" if split == "train" else split
        rollouts = self.play(split, seed, self.recipe.eval_tasks)
        for name in self.course.referees:  # or a mix would be scored without one of its parts
            self.checked([rollout for rollout in rollouts if rollout.environment == name])
        lost = [rollout for rollout in rollouts if rollout.is_lost]
        if lost and split != "train":
            first = lost[0]
            raise Unavailable(
                f"The test is not complete: {len(lost):,} of {len(rollouts):,} episodes failed on every try, and not "
                f"through the model's reply. The first, in the environment {first.environment}: {first.error}. "
                f"Its task: {shorten(str(first.task.data), 200)}"
            )
        if self.metric == "loss":
            losses = self.solution_losses([(rollout.environment, rollout.task) for rollout in rollouts])
            for rollout, loss in zip(rollouts, losses, strict=True):
                rollout.metadata["loss"] = loss
        return rollouts

    def solution_losses(self, tasks: Sequence[tuple[str, Task]]) -> list[float | None]:
        """For each task, the mean loss of its solution's tokens. None if that does not fit in the model's context."""
        policy = self.player
        if not isinstance(policy, Policy):
            raise Invalid("metric: a model on an outside server gives no loss. Set metric to success_rate.")
        solved = self.ranks.each(lambda: self.course.solve(tasks))[0]
        episodes = [turns_to_imitate(policy, transcript) for transcript in solved]
        if not any(episodes):
            raise Invalid(
                "No held-out answer fits in the model's context, so there is no loss. Name another base_model."
            )
        sums = iter(self.turn_losses([turn for turns in episodes for turn in turns]))
        policy.engine.forget()
        return [sum(next(sums) for _ in turns) / reply_tokens(turns) if turns else None for turns in episodes]

    def turn_losses(self, turns: Sequence[Turn]) -> list[float]:
        assert isinstance(self.player, Policy)
        return self.ranks.split(turns, partial(summed_losses, self.player, self.pulse))

    def consult(self, questions: Sequence[ChatRequest], seed: str, manner: Manner) -> list[Completion | Exception]:
        """The critic's answer to each question, or why there is none."""
        answers: dict[int, Completion | Exception] = {}

        async def ask(index: int, model: ChatModel) -> None:
            try:
                with self.course.stage.interruptible():
                    answers[index] = await model(questions[index], f"{seed}/{index}")
            except Exception as error:  # noqa: BLE001 (the caller decides)
                answers[index] = error

        def consult() -> list[Completion | Exception]:
            jobs = [partial(ask, index) for index in range(len(questions))]
            converse(self.critic or self.player, manner, self.course.stage, self.pulse, jobs)
            return [answers[index] for index in range(len(questions))]

        return self.ranks.alone(consult)

    def summarize(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        metrics = summarize(rollouts, each=len(self.course.referees) > 1)
        if self.has_success_rate:
            return metrics
        return {name: value for name, value in metrics.items() if not name.startswith("success_rate")}

    def checked(self, rollouts: list[Rollout]) -> list[Rollout]:
        """Raises if none of them can be scored."""
        first, agents = rollouts[0], self.course.agents
        if all(rollout.is_lost for rollout in rollouts):
            # An agent that fails from the start, on every attempt, has a fault that won't pass.
            kind = Invalid if first.environment in agents and not self.proven else Unavailable
            raise kind(f"Every episode failed, the first in the environment {first.environment}: {first.error}")
        self.proven = True
        if not any(rollout.replies for rollout in rollouts):
            if any(rollout.ending == "context_full" for rollout in rollouts):
                raise Invalid(self._why_context_is_full(rollouts))
            words = f"{first.environment} never called the run's model. Give its client the attempt's base URL and key."
            if self.recipe.algorithm != "baseline":
                raise Invalid(words)
            self.course.warn(words)
        for rollout in rollouts:
            if rollout.cause == "reply":
                self.course.warn(
                    f"Some replies caused an error in {rollout.environment}. Those episodes count as failures, and are "
                    "penalised in training. The first: ",
                    shorten(rollout.error or "", 300),
                )
        return rollouts

    def _why_context_is_full(self, rollouts: Sequence[Rollout]) -> str:
        recipe, room = self.recipe, self.course.max_new_tokens
        limit = self.player.context_limit if isinstance(self.player, Policy) else None
        prompts = [one for one in rollouts if one.messages]
        shortest = 0
        if isinstance(self.player, Policy) and prompts:
            shortest = min(len(self.player.chat.encode(one.messages, one.tools)) for one in prompts)
        additions = [f"worked_examples ({recipe.worked_examples})"] if recipe.worked_examples else []
        additions += ["system_prompt"] if recipe.system_prompt else []
        cures = [f"shorten {addition}" for addition in additions]
        if limit and shortest >= limit:
            cause = f"The shortest prompt takes {shortest:,} tokens, and the model's context has {limit:,}."
        else:
            size = f" of {limit:,} tokens" if limit else ""
            cause = f"The prompts and max_new_tokens ({room}) don't fit in the model's context{size}."
            cures.append("lower max_new_tokens")
        cure = ", or ".join([*cures, "name another base_model"])
        return f"{cause} {cure[0].upper()}{cure[1:]}."
