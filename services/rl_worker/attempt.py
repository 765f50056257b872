"""One attempt at a run: load what its lease names, and give it to the training loop. It blocks; every rank runs it."""

import gc
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from evomesh.contracts.exports import OllamaSetup
from evomesh.contracts.plan import Plan
from evomesh.contracts.runs import Batch, RunSetup
from evomesh.contracts.workers import PlanReport, ProgressReport, RunLease, attempt_folder, trajectory_id
from evomesh.core.errors import Damaged
from evomesh.core.run_config import WITHOUT_GRADIENTS
from evomesh.core.settings import Settings
from evomesh.data.task_files.ancestors import without_trained
from evomesh.data.task_files.task_set import TaskSet
from evomesh.data.trajectories.shards import as_line, pack
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.envs.agent_env import Runners
from evomesh.envs.catalog import Catalog
from evomesh.gate.breakdown import break_down
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.model import hardware
from evomesh.model.adapters import ADAPTER_CONFIG
from evomesh.model.exports.ollama import describe_for_ollama
from evomesh.model.loading import describe_model, load_base
from evomesh.model.policy import Policy
from evomesh.model.ranks import Ranks
from evomesh.model.vllm.sampler import VllmSampler, obstacle
from evomesh.rollout.judge.judge import Judge
from evomesh.rollout.judge.scoring import JudgeScorer
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.train.algorithms import make_algorithm
from evomesh.train.base import Algorithm
from evomesh.train.context import RunContext
from evomesh.train.loop import BatchReport, train
from evomesh.train.planning.planner import make_plan
from evomesh.train.teacher import Teacher
from rl_worker.cache import StoredCache
from rl_worker.demonstrations import read_demonstrations, read_feedback
from rl_worker.imports import logs_environment, without_imitated
from rl_worker.side_models import SideModels

log = logging.getLogger(__name__)


class CheckpointLost(Damaged):
    """The run's latest checkpoint is damaged or missing."""


class CoordinatorLink:
    """What the training thread sees of the coordinator. This base does nothing, for every rank but the first."""

    phase = "starting"
    runners: Runners | None = None

    def check_cancelled(self) -> None:
        """Raises when the attempt is over."""

    def report(self, report: PlanReport | ProgressReport) -> None:
        """Returns once the coordinator has recorded it."""


def run_as_leader(lease: RunLease, settings: Settings, ranks: Ranks, link: CoordinatorLink) -> None:
    _Attempt(ranks.broadcast(lease), settings, ranks, link).run()


def run_as_follower(settings: Settings, ranks: Ranks) -> NoReturn:
    """Every rank but the first takes part in whatever attempt the first broadcasts."""
    while True:
        lease: RunLease = ranks.broadcast()
        try:
            _Attempt(lease, settings, ranks, CoordinatorLink()).run()
        except Exception as error:  # noqa: BLE001 (the first rank has the same error, and reports it)
            log.info("Run %s: attempt %d is over: %r", lease.run_id, lease.attempt, error)
        gc.collect()
        hardware.return_freed_memory()


class _Attempt:
    def __init__(self, lease: RunLease, settings: Settings, ranks: Ranks, link: CoordinatorLink) -> None:
        self._lease = lease
        self._config = lease.config
        self._settings = settings
        self._ranks = ranks
        self._link = link
        self._artifacts = Artifacts.of(settings)
        self._cleanup = ExitStack()

    def run(self) -> None:
        """Loading goes through `ranks.each`, so that if one rank fails, all do."""
        lease = self._lease
        hardware.tune_process()
        with self._cleanup:
            self._ranks.each(self._open_environments)
            max_new_tokens = lease.max_new_tokens
            if lease.given is not None:
                plan = self._ranks.on_first(self._make_plan)
                self._config = self._config.model_copy(update=plan.settings)
                max_new_tokens = plan.max_new_tokens
            self._mixture.max_new_tokens = max_new_tokens or self._mixture.max_new_tokens
            self._ranks.each(self._load_algorithm)

            tasks = self._task_sets.get(lease.environment)
            recorder = _ArtifactRecorder(lease, self._link, self._artifacts, self._algorithm, self._setup, tasks)
            train(self._algorithm, recorder, steps_done=lease.step, tests_done=lease.tests_done)

    def _open_environments(self) -> None:
        lease = self._lease
        link = self._link
        link.phase = "opening the environment"
        self._task_sets = {name: self._read_task_set(key) for name, key in lease.task_sets.items()}
        warnings = self._leave_out_trained_tasks()
        logs = None
        if lease.logs:
            ancestors = map(self._read_task_set, lease.ancestors_task_sets)
            logs = logs_environment(
                lease.logs,
                self._settings,
                self._config,
                lease.given,
                warnings.append,
                ancestors,
                lease.ancestors_imports,
            )
        sources = Catalog(self._settings).load_all(lease.environment, self._config, self._task_sets, logs)
        mixture = EnvironmentMixture(sources, self._config, lease.geometry, link.check_cancelled, link.runners)
        self._mixture = self._cleanup.enter_context(closing(mixture))
        for warning in warnings:
            mixture.warn(warning)
        self._feedback = read_feedback(lease, self._artifacts, mixture, self._task_sets)

    def _read_task_set(self, key: str) -> TaskSet:
        return TaskSet.unpack(self._artifacts.read(key))

    def _leave_out_trained_tasks(self) -> list[str]:
        """Drop the held-out tasks that an ancestor of the run trained on. Returns warnings."""
        split = self._config.eval_split
        if split == "train" or not (self._lease.ancestors_task_sets or self._lease.ancestors_imports):
            return []
        warnings = []
        for name, tasks in self._task_sets.items():
            if not tasks.rows:
                continue
            earlier = map(self._read_task_set, self._lease.ancestors_task_sets)
            untrained, same, reworded = without_trained(tasks, split, earlier)
            self._task_sets[name], imitated = without_imitated(
                untrained, self._lease.ancestors_imports, self._artifacts
            )
            same += imitated
            if same:
                warnings.append(f"Held-out tasks that an ancestor of this run trained on are left out: {same:,}.")
            if reworded:
                warnings.append(
                    "The prompts have changed since an ancestor of this run. Held-out tasks that it trained on in "
                    f"other words are left out: {reworded:,}."
                )
        return warnings

    def _make_plan(self) -> Plan:
        lease = self._lease
        link = self._link
        link.phase = "planning"
        profile = describe_model(self._settings, lease.base_model, lease.revision, self._config, link.check_cancelled)
        plan = make_plan(self._config, lease.given or (), self._mixture, self._task_sets, profile, lease.feedback)
        link.report(PlanReport(run_id=lease.run_id, attempt=lease.attempt, plan=plan))
        return plan

    def _load_algorithm(self) -> None:
        lease = self._lease
        config = self._config
        demonstrations = read_demonstrations(lease, self._settings, self._mixture, self._task_sets)
        versions = {package: version(package) for package in ("evomesh", "torch", "transformers", "peft")}
        if config.load_in_4bit:
            versions["bitsandbytes"] = version("bitsandbytes")
        self._setup = RunSetup(revision=None, max_new_tokens=self._mixture.max_new_tokens, versions=versions)
        # The side models come first, so that the policy's ceiling on memory lies above them.
        self._link.phase = "loading the other models"
        others = SideModels(self._settings, config, self._mixture.loop, self._cleanup, self._link.check_cancelled)
        critic = others.model(config.critic_model) if config.critic_model else None
        teacher = others.teacher(config.teacher, lease.teacher_run) if config.teacher else None
        cache = StoredCache(self._artifacts, lease.run_uuid)
        scorer = None
        if config.judge and config.rubric:
            judge = Judge(others.judge(config.judge), config.rubric, config.judge_budget, cache, self._mixture.loop)
            scorer = JudgeScorer(judge, config, self._ranks, self._mixture.warn)
        server = others.connect(lease.base_model) if config.algorithm in WITHOUT_GRADIENTS else None
        context = RunContext(
            server or self._load_policy(),
            self._mixture,
            config,
            demonstrations=demonstrations,
            feedback=self._feedback,
            critic=critic,
            judge=scorer,
            cache=cache,
            ranks=self._ranks,
            check_cancelled=self._link.check_cancelled,
            has_scored_episodes=bool(lease.tests_done) or lease.step > 0,
            steps_before=lease.steps_before,
            reward_scale=lease.reward_scale.model_copy(deep=True),
        )
        if teacher:
            context.teacher = Teacher(teacher, context, cache)
        self._algorithm = make_algorithm(context)

    def _load_policy(self) -> Policy:
        lease = self._lease
        link = self._link
        link.phase = "downloading the model"
        base = load_base(self._settings, lease.base_model, lease.revision, self._config, link.check_cancelled)
        self._setup.revision = base.revision
        self._setup.licence = base.licence()
        link.phase = "loading the model"
        stored_adapter = self._read_stored_adapter()
        with self._artifacts.reading(lease.start) if lease.start else nullcontext() as start:
            policy = Policy(base, self._config, start, stored_adapter)
        self._choose_sampler(policy)
        self._setup.engine = policy.engine.name
        self._setup.precision = str(hardware.precision()).removeprefix("torch.")
        self._setup.stop_ids = sorted(policy.chat.stop_ids)
        self._setup.dequantized_from = policy.dequantized_from
        return policy

    def _choose_sampler(self, policy: Policy) -> None:
        self._setup.sampler = "local"
        server = self._settings.vllm_servers.get(self._lease.base_model)
        if server is None:
            return
        reason = obstacle(self._config)
        if reason:
            self._mixture.warn(f"The run samples on the worker and not on its vLLM server, because {reason}.")
            return
        self._link.phase = "checking the vLLM server"
        owner = f"{self._lease.run_uuid.hex}-{self._ranks.rank}"
        sampler = VllmSampler(server, policy, owner, self._link.check_cancelled)
        policy.sampler = self._cleanup.enter_context(closing(sampler))
        self._setup.sampler = "vllm"

    def _read_stored_adapter(self) -> bytes | None:
        """The config file of the adapter that this attempt resumes."""
        if not self._lease.checkpoint or self._config.tune != "lora" or self._config.searches_prompts:
            return None
        try:
            with self._artifacts.reading(self._lease.checkpoint) as folder:
                return (folder / ADAPTER_CONFIG).read_bytes()
        except (Damaged, FileNotFoundError) as error:
            raise CheckpointLost(str(error)) from error


@dataclass
class _ArtifactRecorder:
    """The training loop's `Recorder`: it writes to the artifact store, and only then tells the coordinator."""

    lease: RunLease
    link: CoordinatorLink
    artifacts: Artifacts
    algorithm: Algorithm
    setup: RunSetup
    uploaded_tasks: TaskSet | None

    def set_phase(self, phase: str) -> None:
        self.link.phase = phase

    @contextmanager
    def open_checkpoint(self) -> Iterator[Path | None]:
        with ExitStack() as cleanup:
            folder = None
            if self.lease.checkpoint:
                try:
                    folder = cleanup.enter_context(self.artifacts.reading(self.lease.checkpoint))
                except (Damaged, FileNotFoundError) as error:
                    raise CheckpointLost(str(error)) from error
            yield folder

    def record(self, report: BatchReport) -> None:
        context = self.algorithm.context
        folder = attempt_folder(self.lease.run_uuid, self.lease.attempt)
        key = f"{folder}/{report.kind}-{report.step}.jsonl.gz"
        batch = Batch(
            kind=report.kind, step=report.step, key=key, episodes=len(report.episodes), metrics=report.metrics
        )
        self.artifacts.write(key, pack(map(as_line, self._trajectories(report))))
        weights = None
        if report.save_weights:
            weights = f"{folder}/model" if report.kind == "final" else f"{folder}/checkpoint-{report.step}"
            with self.artifacts.writing(weights) as weights_folder:
                report.save_weights(weights_folder)
            if report.kind == "final":
                self.setup.ollama = self._describe_for_ollama(report)

        if isinstance(context.model, Policy) and any(episode.tools for episode in report.episodes):
            self.setup.plain_tools = not context.model.chat.knows_tools
        self.setup.prompting = self.algorithm.prompting
        self.setup.best_step = self.algorithm.best_step
        self.setup.metric = context.metric
        self.setup.reward_scale = context.reward_scale
        breakdown = None
        if self.uploaded_tasks and report.kind == "final" and context.metric == "success_rate":
            breakdown = break_down(self.uploaded_tasks, report.episodes)
        progress = ProgressReport(
            run_id=self.lease.run_id,
            attempt=self.lease.attempt,
            batch=batch,
            setup=self.setup,
            weights=weights,
            warnings=context.mixture.warnings,
            breakdown=breakdown,
        )
        self.link.report(progress)

    def _describe_for_ollama(self, test: BatchReport) -> OllamaSetup | None:
        context = self.algorithm.context
        if context.config.tune == "lora" and not context.config.merges_adapter:
            return None
        prompts = [episode.messages[: episode.prompt_length] for episode in test.episodes]
        longest_context = max((len(turn.context) for episode in test.episodes for turn in episode.turns), default=0)
        policy = context.policy
        return describe_for_ollama(policy.base_folder, policy.chat, prompts, longest_context, self.setup.max_new_tokens)

    def _trajectories(self, report: BatchReport) -> Iterator[Trajectory]:
        context = self.algorithm.context
        split = "train" if report.kind == "step" else context.config.eval_split
        for index, episode in enumerate(report.episodes):
            uuid = trajectory_id(self.lease.run_uuid, report.kind, report.step, index)
            yield episode.to_trajectory(
                uuid, self.lease.run_id, split, report.step, has_success=context.has_success_rate
            )
