"""One attempt at a run, from where its record stands to its end. It blocks, so it runs in a thread."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Protocol

from evomesh.environments import load_environment
from evomesh.runs import Batch, BatchKind, Setup
from evomesh.settings import Settings
from evomesh.storage.artifacts import Artifacts
from evomesh.training.base_models import obtain
from evomesh.training.policy import Policy
from evomesh.training.rollout import Rollout
from evomesh.training.trainer import Trainer, summarize
from evomesh.trajectory import Trajectory, pack
from rl_coordinator.protocol import Grant, Progress, attempt_folder, trajectory_id


class Link(Protocol):
    phase: str

    def pulse(self) -> None:
        """Raises when the attempt is over."""

    def report(self, progress: Progress) -> None:
        """Returns once the coordinator has recorded it."""


def train(grant: Grant, settings: Settings, link: Link) -> None:
    recipe, artifacts = grant.recipe, Artifacts(settings.home)
    folder = attempt_folder(grant.run_uuid, grant.attempt)
    environment = load_environment(grant.environment)

    link.phase = "downloading the model"
    token = settings.hf_token.get_secret_value() if settings.hf_token else None
    base = obtain(
        grant.base_model, grant.setup.revision if grant.setup else None, settings.model_aliases, token, link.pulse
    )
    link.phase = "loading the model"
    trainer = Trainer(Policy(base, recipe.lora_rank, recipe.seed), environment, recipe, link.pulse)
    if grant.checkpoint:
        trainer.restore(artifacts.read_folder(grant.checkpoint))
    versions = {package: version(package) for package in ("evomesh", "torch", "transformers", "peft")}
    setup = Setup(revision=base.revision, max_new_tokens=trainer.max_new_tokens, versions=versions)

    def store(
        kind: BatchKind, step: int, rollouts: list[Rollout], metrics: dict[str, float], weights: str | None
    ) -> None:
        key = f"{folder}/{kind}-{step}.jsonl.gz"
        batch = Batch(kind=kind, step=step, key=key, episodes=len(rollouts), metrics=metrics)
        artifacts.write(key, pack(_trajectories(grant, batch, rollouts)))
        link.report(Progress(run_id=grant.run_id, attempt=grant.attempt, batch=batch, setup=setup, weights=weights))

    if grant.setup is None:
        link.phase = "testing the base model"
        rollouts = trainer.evaluate()
        store("baseline", 0, rollouts, summarize(rollouts), None)

    link.phase = "training"
    for step in range(grant.step + 1, recipe.steps + 1):
        rollouts, metrics = trainer.step(step)
        artifacts.write_folder(checkpoint := f"{folder}/checkpoint-{step}", trainer.checkpoint())
        store("step", step, rollouts, metrics, checkpoint)

    link.phase = "testing the trained model"
    rollouts = trainer.evaluate()
    artifacts.write_folder(model := f"{folder}/model", trainer.policy.export())
    store("final", recipe.steps, rollouts, summarize(rollouts), model)


def _trajectories(grant: Grant, batch: Batch, rollouts: Sequence[Rollout]) -> list[Trajectory]:
    return [
        Trajectory(
            id=trajectory_id(grant.run_uuid, batch.kind, batch.step, index),
            run_id=grant.run_id,
            environment=grant.environment,
            split=batch.split,
            step=batch.step,
            task_id=rollout.task.id,
            task=rollout.task.data,
            sample=rollout.sample,
            messages=rollout.messages,
            final_output=rollout.replies[-1] if rollout.replies else None,
            reward=rollout.reward,
            turn_rewards=rollout.turn_rewards,
            success=None if rollout.error else rollout.success,
            ending=rollout.ending,
            error=rollout.error,
            sampled_ids=[turn.sampled for turn in rollout.turns],
            logprobs=[turn.logprobs for turn in rollout.turns],
            started_at=rollout.started_at,
            elapsed=rollout.elapsed,
        )
        for index, rollout in enumerate(rollouts)
    ]
