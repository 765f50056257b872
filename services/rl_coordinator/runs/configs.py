"""Reading a run's stored config. An earlier version may have stored it, without the settings added since."""

from pydantic import JsonValue

from evomesh.contracts.events.payloads import RunSettings
from evomesh.core.run_config import DERIVED, RunConfig
from rl_coordinator.tables import Run

LOGS_UP_TO = "logs-up-to:"  # begins the `demonstrations` of a run whose environment is an import


def stored_config(run: Run) -> RunSettings:
    """The accepted request, for reading its fields. It is not validated again."""
    return RunSettings.model_construct(**run.config)


def training_config(run: Run) -> RunConfig:
    """The settings that a worker gets."""
    settings = {name: value for name, value in run.config.items() if name in RunConfig.model_fields}
    settings.setdefault("early_stopping", 0)  # a run that was stored without it takes all its steps
    return RunConfig.model_validate(settings)


def best_prompt(run: Run) -> dict[str, JsonValue]:
    """The settings that a prompt search has found. Other runs have none."""
    return run.setup.prompting if run.setup else {}


def config_with_best_prompt(run: Run) -> RunConfig:
    return training_config(run).model_copy(update=best_prompt(run))


def trains_on_logs(run: Run) -> bool:
    return (run.demonstrations or "").startswith(LOGS_UP_TO)


def awaits_plan(run: Run) -> bool:
    """Whether a plan may still change the run's settings. For plain RL in an environment they are known at once."""
    if run.given is None:
        return False
    config = stored_config(run)
    is_task_file = config.environment in (run.task_sets or {}) and not run.agents and not config.mix
    is_dataset = is_task_file or trains_on_logs(run) or config.learns_from_feedback
    return is_dataset or bool(config.epochs or config.teacher or config.judge or config.budget)


def shown_config(run: Run) -> dict[str, JsonValue]:
    """The stored config, with None for each setting that is still to be derived."""
    if run.given is None or not awaits_plan(run):
        return run.config
    return run.config | {name: None for name in DERIVED if name not in run.given}


def total_steps(run: Run) -> int | None:
    """None until it is known. A run with a budget knows it only at its end."""
    if awaits_plan(run):
        return None
    planned = training_config(run).planned_steps
    return run.step if planned is None and run.status == "completed" else planned
