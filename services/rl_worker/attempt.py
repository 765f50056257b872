"""One attempt at a run, from where its record stands to its end. It blocks, and every rank runs it."""

import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from evomesh.chat.openai_client import OpenAIClient
from evomesh.contracts.plan import Plan
from evomesh.contracts.runs import Batch, BatchKind, RunSetup
from evomesh.contracts.workers import Planned, Progress, RunLease, attempt_folder, trajectory_id
from evomesh.core.errors import Damaged, Invalid
from evomesh.core.run_config import WITHOUT_GRADIENTS, RunConfig
from evomesh.core.settings import Settings
from evomesh.core.text import storable
from evomesh.data.task_files.ancestors import without_trained
from evomesh.data.task_files.task_set import TaskSet
from evomesh.data.trajectories.shards import as_line, pack
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.envs.agent_env import Runners
from evomesh.envs.catalog import Catalog
from evomesh.gate.breakdown import break_down
from evomesh.gate.paired import fewest_tasks
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.episodes import batches_in, episodes_in
from evomesh.model import hardware
from evomesh.model.loading import describe_model, load_base, outside_model
from evomesh.model.policy import Policy
from evomesh.rollout.batcher import Player
from evomesh.rollout.metrics import held_out_metrics, unfinished_warning
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.rollout.rollout import Rollout
from evomesh.train.baseline import Baseline
from evomesh.train.context import RunContext
from evomesh.train.planning.planner import make_plan
from evomesh.train.prompt_search.apo import Apo
from evomesh.train.ranks import Ranks
from evomesh.train.trainer import Trainer

log = logging.getLogger(__name__)

_ALGORITHMS: Mapping[str, type[Baseline]] = {"baseline": Baseline, "apo": Apo}


class CheckpointLost(Damaged):
    """The run's latest checkpoint is damaged or missing."""


class Link:
    """What an attempt sees of the mesh. Only the first rank's leads anywhere."""

    phase = "starting"
    runners: Runners | None = None

    def pulse(self) -> None:
        """Raises when the attempt is over."""

    def report(self, report: Planned | Progress) -> None:
        """Returns once the coordinator has recorded it."""


def lead(grant: RunLease, settings: Settings, ranks: Ranks, link: Link) -> None:
    _Attempt(ranks.tell(grant), settings, ranks, link).run()


def follow(settings: Settings, ranks: Ranks) -> NoReturn:
    """The life of every rank but the first."""
    while True:
        grant: RunLease = ranks.tell()
        try:
            _Attempt(grant, settings, ranks, Link()).run()
        except Exception as error:  # noqa: BLE001 (the first rank has the same error, and reports it)
            log.info("Run %s: attempt %d is over: %r", grant.run_id, grant.attempt, error)
        gc.collect()
        hardware.return_freed_memory()


class _Attempt:
    def __init__(self, grant: RunLease, settings: Settings, ranks: Ranks, link: Link) -> None:
        self._grant, self._settings, self._ranks, self._link = grant, settings, ranks, link
        self._artifacts = Artifacts.of(settings)
        self._folder = attempt_folder(grant.run_uuid, grant.attempt)

    def run(self) -> None:
        hardware.tune_process()
        with ExitStack() as held:
            self._ranks.each(lambda: self._open_environments(held))
            if self._grant.given is not None:
                plan = self._ranks.alone(self._plan)
                recipe = self._grant.recipe.model_copy(update=plan.settings)
                self._grant = self._grant.model_copy(update={"recipe": recipe, "max_new_tokens": plan.max_new_tokens})
            self._ranks.each(lambda: self._prepare(held))
            self._train()

    def _train(self) -> None:
        grant, recipe, link = self._grant, self._grant.recipe, self._link
        context, algorithm, step = self._context, self._algorithm, grant.step

        gated = recipe.algorithm != "baseline" and recipe.eval_split == "test"
        if gated and not grant.has_baseline:
            link.phase = "testing the starting model"
            self._record("baseline", 0, context.evaluate())
        self._ranks.each(self._restore)

        while step < recipe.total_steps and not algorithm.exhausted:
            step += 1
            link.phase = "warming up on solutions" if step <= recipe.warm_start else "training"
            rollouts, metrics = algorithm.step(grant.steps_before + step)
            last = step == recipe.total_steps or algorithm.exhausted
            if recipe.validate_every and (last or step == recipe.warm_start or step % recipe.validate_every == 0):
                has_choice = not last or algorithm.best_step is not None
                metrics |= algorithm.measure(rollouts, validate=has_choice)
            self._record("step", step, rollouts, metrics, save=algorithm.save)

        algorithm.conclude(step, inherited=bool(grant.steps_before))
        link.phase = "collecting episodes" if recipe.eval_split == "train" else "testing"
        export = algorithm.export if gated and algorithm.has_weights else None
        self._record("final", step, context.evaluate(recipe.eval_split), save=export)

    def _open_environments(self, held: ExitStack) -> None:
        grant, recipe, link = self._grant, self._grant.recipe, self._link
        link.phase = "opening the environment"
        self._uploaded = {name: TaskSet.unpack(self._artifacts.read(key)) for name, key in grant.task_sets.items()}
        warnings = self._leave_out_trained_tasks()
        gyms = Catalog(self._settings).load_all(grant.environment, recipe.mix, self._uploaded)
        self._course = held.enter_context(closing(EnvironmentMixture(gyms, recipe, grant.geometry, link.pulse)))
        for warning in warnings:
            self._course.warn(warning)

    def _leave_out_trained_tasks(self) -> list[str]:
        """Returns warnings."""
        split = self._grant.recipe.eval_split
        if split == "train" or not self._grant.ancestors_task_sets:
            return []
        warnings = []
        for name, tasks in self._uploaded.items():
            if not tasks.rows:
                continue
            earlier = (TaskSet.unpack(self._artifacts.read(key)) for key in self._grant.ancestors_task_sets)
            self._uploaded[name], same, reworded = without_trained(tasks, split, earlier)
            if same:
                warnings.append(f"Held-out tasks that an ancestor of this run trained on are left out: {same:,}.")
            if reworded:
                warnings.append(
                    "The prompts have changed since an ancestor of this run. Held-out tasks that it trained on in "
                    f"other words are left out: {reworded:,}."
                )
        return warnings

    def _plan(self) -> Plan:
        grant, link = self._grant, self._link
        link.phase = "planning"
        model = describe_model(self._settings, grant.base_model, grant.revision, grant.recipe, link.pulse)
        plan = make_plan(grant.recipe, grant.given or (), self._course, self._uploaded, model)
        link.report(Planned(run_id=grant.run_id, attempt=grant.attempt, plan=plan))
        return plan

    def _prepare(self, held: ExitStack) -> None:
        grant, recipe, link, course = self._grant, self._grant.recipe, self._link, self._course
        course.max_new_tokens = grant.max_new_tokens or course.max_new_tokens
        fewest = fewest_tasks(recipe.gate_level)
        held_out = len(course.draw("test", fewest, "test"))
        if held_out < fewest and held_out <= recipe.eval_tasks:
            course.warn(
                f"Only {held_out} of the tasks are held out. With fewer than {fewest} no model can pass the gate."
            )
        demonstrations = self._demonstrations(grant.demonstrations) if grant.demonstrations else []

        versions = {package: version(package) for package in ("evomesh", "torch", "transformers", "peft")}
        self._setup = RunSetup(revision=None, max_new_tokens=course.max_new_tokens, versions=versions)
        outside = outside_model(self._settings, grant.base_model) if recipe.algorithm in WITHOUT_GRADIENTS else None
        player = outside or self._policy()
        critic = self._critic(recipe.critic_model) if recipe.critic_model else None
        for model in (model for model in (player, critic) if isinstance(model, OpenAIClient)):
            held.callback(_hang_up, course, model)
        proven = grant.has_baseline or bool(grant.step)
        self._context = RunContext(
            player,
            course,
            recipe,
            demonstrations,
            critic,
            link.runners,
            self._ranks,
            link.pulse,
            proven,
            grant.steps_before,
            grant.reward_scale.model_copy(deep=True),
        )
        self._algorithm = _ALGORITHMS.get(recipe.algorithm, Trainer)(self._context)

    def _policy(self) -> Policy:
        grant, link = self._grant, self._link
        link.phase = "downloading the model"
        base = load_base(self._settings, grant.base_model, grant.revision, grant.recipe, link.pulse)
        self._setup.revision, self._setup.licence = base.revision, base.licence()
        link.phase = "loading the model"
        with self._artifacts.reading(grant.start) if grant.start else nullcontext() as start:
            return Policy(base, grant.recipe, start)

    def _critic(self, name: str) -> Player:
        self._link.phase, recipe = "loading the critic", RunConfig(memory_budget_gb=self._grant.recipe.memory_budget_gb)
        return outside_model(self._settings, name) or Policy(
            load_base(self._settings, name, None, recipe, self._link.pulse), recipe
        )

    def _restore(self) -> None:
        if not self._grant.checkpoint:
            return
        with ExitStack() as held:
            try:
                checkpoint = held.enter_context(self._artifacts.reading(self._grant.checkpoint))
            except (Damaged, FileNotFoundError) as error:
                raise CheckpointLost(str(error)) from error
            self._algorithm.restore(checkpoint, inherited=not self._grant.step)

    def _demonstrations(self, manifest: str) -> list[Trajectory]:
        """Another run's successes in training. Its held-out episodes stay held out."""
        found: list[Trajectory] = []
        for batch in batches_in(self._artifacts, manifest):
            found += [one for one in episodes_in(self._artifacts, batch.key) if one.split == "train" and _is_good(one)]
        if not found:
            raise Invalid(
                f"Run {self._grant.recipe.trajectories_from} has no successful training episode to imitate. "
                "A baseline run collects some with eval_split train."
            )
        return found

    def _record(
        self,
        kind: BatchKind,
        step: int,
        rollouts: list[Rollout],
        metrics: dict[str, float] | None = None,
        save: Callable[[Path], None] | None = None,
    ) -> None:
        """Store the episodes and the weights, and only then tell the coordinator."""

        def record() -> None:
            grant, key, weights = self._grant, f"{self._folder}/{kind}-{step}.jsonl.gz", None
            context = self._context
            batch = Batch(
                kind=kind,
                step=step,
                key=key,
                episodes=len(rollouts),
                metrics=metrics or context.summarize(rollouts) | held_out_metrics(rollouts),
            )
            self._artifacts.write(
                key, pack(map(as_line, _trajectories(grant, batch, rollouts, context.has_success_rate)))
            )
            if save:
                weights = f"{self._folder}/{'model' if kind == 'final' else f'checkpoint-{step}'}"
                with self._artifacts.writing(weights) as folder:
                    save(folder)
            if isinstance(player := context.player, Policy) and any(rollout.tools for rollout in rollouts):
                self._setup.plain_tools = not player.chat.knows_tools
            self._setup.prompting = self._algorithm.prompting
            self._setup.best_step = self._algorithm.best_step
            self._setup.metric = context.metric
            self._setup.reward_scale = context.reward_scale
            if warning := unfinished_warning(rollouts, kind, self._course.max_new_tokens):
                self._course.warn(*warning)
            tasks = self._uploaded.get(grant.environment) if context.metric == "success_rate" else None
            progress = Progress(
                run_id=grant.run_id,
                attempt=grant.attempt,
                batch=batch,
                setup=self._setup,
                weights=weights,
                warnings=self._course.warnings,
                breakdown=break_down(tasks, rollouts) if tasks and kind == "final" else None,
            )
            self._link.report(progress)

        self._ranks.alone(record)


def _is_good(episode: Trajectory) -> bool:
    """Where nothing says what a success is, any reward will do."""
    return (episode.reward or 0) > 0 if episode.success is None else episode.success


def _hang_up(course: EnvironmentMixture, model: OpenAIClient) -> None:
    if not course.stage.stuck:
        course.stage.run(model.close())


def _trajectories(grant: RunLease, batch: Batch, rollouts: Sequence[Rollout], has_success: bool) -> list[Trajectory]:
    return [
        Trajectory(
            id=trajectory_id(grant.run_uuid, batch.kind, batch.step, index),
            run_id=grant.run_id,
            environment=rollout.environment,
            split="train" if batch.kind == "step" else grant.recipe.eval_split,
            step=batch.step,
            task_id=rollout.task.id,
            task=storable(rollout.task.data),
            sample=rollout.sample,
            tools=storable(rollout.tools),
            messages=storable(rollout.messages),
            prompt_length=rollout.prompt_length,
            branches=rollout.branches,
            final_output=rollout.final_output,
            reward=rollout.reward,
            turn_rewards=rollout.turn_rewards,
            reward_parts=rollout.reward_parts,
            success=rollout.success if has_success and not rollout.is_lost else None,
            ending=rollout.ending,
            error=storable(rollout.error),
            sampled_ids=[turn.sampled for turn in rollout.turns],
            logprobs=[turn.logprobs for turn in rollout.turns],
            started_at=rollout.started_at,
            elapsed=rollout.elapsed,
            metadata=rollout.metadata,
        )
        for index, rollout in enumerate(rollouts)
    ]
