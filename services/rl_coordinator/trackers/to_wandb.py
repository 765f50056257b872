"""Weights & Biases. A resumed run says at which step it goes on."""

from typing import TYPE_CHECKING

from evomesh.core.settings import Settings
from rl_coordinator.trackers.base import Point, TrackedRun, export_variables

if TYPE_CHECKING:
    from wandb import Run

_DEFAULTS = {"WANDB_ERROR_REPORTING": "false"}


class Wandb:
    def __init__(self, settings: Settings) -> None:
        export_variables("WANDB_", _DEFAULTS)
        self._project = settings.tracker_project
        self._folder = settings.home / "trackers"
        self._open: dict[str, Run] = {}  # by the run's uuid

    def open(self, run: TrackedRun) -> "_Log":
        import wandb  # it is optional, and slow to import

        if run.uuid not in self._open:
            self._folder.mkdir(parents=True, exist_ok=True)
            # The coordinator's own log, machine and folder are no part of the run.
            only_the_run = wandb.Settings(
                console="off",
                silent=True,
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
                init_timeout=30,
            )
            self._open[run.uuid] = wandb.init(
                project=self._project,
                dir=self._folder,
                id=run.uuid,
                name=run.run_id,
                group=run.population_id,
                job_type=run.environment[:64],
                notes=run.link,
                config=run.settings,
                resume="allow",
                reinit="create_new",
                settings=only_the_run,
            )
        return _Log(self._open, run.uuid)


class _Log:
    def __init__(self, open_runs: dict[str, "Run"], uuid: str) -> None:
        self._open_runs = open_runs
        self._copy = open_runs[uuid]

    def add(self, points: list[Point]) -> None:
        next_step = self._copy.step
        for point in points:
            if point.step >= next_step:
                self._copy.log(dict(point.metrics), step=point.step, commit=True)

    def end(self, run: TrackedRun, scores: Point) -> None:
        self._copy.summary.update({**scores.metrics, "status": run.status, "error": run.error})
        del self._open_runs[run.uuid]
        self._copy.finish(exit_code=0 if run.status == "completed" else 1)
