"""All that an algorithm gets: the model, the tasks and resources, a way to play them, and the signal to stop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from evomesh.completions.forms import Answer, Model, Question
from evomesh.environments.base import Split
from evomesh.environments.course import Course
from evomesh.environments.outsourced import Runners
from evomesh.errors import Invalid, Unavailable
from evomesh.recipe import Recipe
from evomesh.text import shorten
from evomesh.training.policy import Policy
from evomesh.training.ranks import ALONE, Ranks
from evomesh.training.reports import summarize
from evomesh.training.rollout import Rollout
from evomesh.training.table import Job, Manner, Player, converse
from evomesh.trajectories.record import Trajectory


@dataclass
class RunContext:
    player: Player
    course: Course
    recipe: Recipe
    demonstrations: Sequence[Trajectory] = ()
    critic: Player | None = None
    runners: Runners | None = None
    ranks: Ranks = ALONE
    pulse: Callable[[], None] = lambda: None  # raises once the run is to stop
    proven: bool = False  # some episodes of this run have been scored

    def play(
        self, split: Split, seed: str, tasks: int, *, samples: int = 1, horizon: int = 0, temperature: float = 0
    ) -> list[Rollout]:
        """By default greedily, and up to the run's horizon."""
        course, ranks = self.course, self.ranks
        manner = Manner(temperature, course.max_new_tokens, binds_outside=bool(self.recipe.max_new_tokens))

        def play(share: Sequence[Rollout]) -> Sequence[Rollout]:
            local, remote = list[Job](), list[Job]()
            for one in share:
                job = partial(one.play, course.referees[one.environment], self.runners, horizon or self.recipe.horizon)
                (remote if one.environment in course.agents else local).append(job)
            course.begin_round()
            converse(self.player, manner, course.stage, self.pulse, local, remote)
            return share

        planned = [
            Rollout(name, task, sample=sample, seed=f"{seed}/{task.id}/{sample}")
            for name, task in ranks.each(lambda: course.draw(split, tasks, seed))[0]
            for sample in range(samples)
        ]
        # Only the first rank reaches the runners.
        return list(ranks.alone(lambda: play(planned))) if course.agents else ranks.split(planned, play)

    def evaluate(self, split: Split = "test") -> list[Rollout]:
        """Play held-out tasks greedily. They are the same for every run, so scores can be compared."""
        seed = f"{split}/{self.recipe.seed}" if split == "train" else split
        rollouts = self.play(split, seed, self.recipe.eval_tasks)
        for name in self.course.referees:  # or a mix would be scored without one of its parts
            self.checked([rollout for rollout in rollouts if rollout.environment == name])
        return rollouts

    def consult(self, questions: Sequence[Question], seed: str, manner: Manner) -> list[Answer | Exception]:
        """The critic's answer to each question, or why there is none."""
        answers: dict[int, Answer | Exception] = {}

        async def ask(index: int, model: Model) -> None:
            try:
                with self.course.stage.interruptible():
                    answers[index] = await model(questions[index], f"{seed}/{index}")
            except Exception as error:  # noqa: BLE001 (the caller decides)
                answers[index] = error

        def consult() -> list[Answer | Exception]:
            jobs = [partial(ask, index) for index in range(len(questions))]
            converse(self.critic or self.player, manner, self.course.stage, self.pulse, jobs)
            return [answers[index] for index in range(len(questions))]

        return self.ranks.alone(consult)

    def summarize(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        return summarize(rollouts, each=len(self.course.referees) > 1)

    def checked(self, rollouts: list[Rollout]) -> list[Rollout]:
        """Raises if none of them can be scored."""
        first, agents = rollouts[0], self.course.agents
        if all(rollout.error for rollout in rollouts):
            # An agent that fails from the start, on every attempt, has a fault that won't pass.
            kind = Invalid if first.environment in agents and not self.proven else Unavailable
            raise kind(f"Every episode failed, the first in the environment {first.environment}: {first.error}")
        self.proven = True
        if not any(rollout.replies for rollout in rollouts):
            if any(rollout.ending == "context_full" for rollout in rollouts):
                size = f" of {self.player.context_limit} tokens" if isinstance(self.player, Policy) else ""
                raise Invalid(
                    f"The prompts and max_new_tokens ({self.course.max_new_tokens}) don't fit in the model's context"
                    f"{size}. Lower max_new_tokens, or name another base_model."
                )
            words = f"{first.environment} never called the run's model. Give its client the attempt's base URL and key."
            if self.recipe.algorithm != "baseline":
                raise Invalid(words)
            self.course.warn(words)
        for failed in [rollout for rollout in rollouts if rollout.error and rollout.environment in agents][:1]:
            self.course.warn(
                f"Some rollouts of {failed.environment} failed, and are neither scored nor trained on. If the model is "
                "to blame, have the agent catch the error and give a reward. The first: ",
                shorten(failed.error or "", 300),
            )
        return rollouts
