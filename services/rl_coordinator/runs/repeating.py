"""The request that repeats a run, whatever has become of the defaults, the model's branch and the uploaded tasks."""

from pydantic import JsonValue

from evomesh.contracts.events.payloads import TrainRequested
from evomesh.core.errors import Conflict
from evomesh.core.run_config import USAGE, WITHOUT_GRADIENTS
from evomesh.core.validation import without_none
from rl_coordinator.runs import configs, views
from rl_coordinator.tables import Run

_LABELS = ("population_id", "trigger_reason")
_FIRST = ("environment", "task_versions", "base_model", "base_revision")


def request_like(run: Run) -> dict[str, JsonValue]:
    """A run that has no plan yet, or failed before it had one, gives the request as it came."""
    config = configs.stored_config(run)
    if config.learns_from_feedback:
        raise Conflict(f"Run {run.run_id} has learnt from the feedback of its day, so it can't be repeated.")
    derived = run.plan.settings if run.plan else {}
    request = {name: value for name, value in derived.items() if _is_kept(name, run)}
    request |= {name: value for name, value in run.request.items() if name not in _LABELS}
    request |= {
        "base_model": config.base_model,
        "base_revision": run.revision,
        "task_versions": views.task_versions(run) or None,
    }
    if configs.trains_on_logs(run) and not config.resume_run:  # the import may have grown since
        request["tasks_from"] = run.run_id
    return without_none({name: request.get(name) for name in (*_FIRST, *TrainRequested.model_fields)})


def _is_kept(name: str, run: Run) -> bool:
    """A length that follows from another is left out, or a flag for that other would change nothing."""
    config = configs.stored_config(run)
    if name == "steps":
        return not (config.budget or (config.epochs and not config.warm_start)) and config.algorithm != "baseline"
    if name == "epochs" and not config.warm_start and (config.budget or "steps" in run.request):
        return False
    if name in ("learning_rate", "lora_rank") and config.algorithm in WITHOUT_GRADIENTS:
        return False
    return config.algorithm in USAGE[name].read_by
