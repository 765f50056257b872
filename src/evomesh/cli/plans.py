"""Printing a run's plan, and making one for a dry run."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from evomesh.cli.client import Client
from evomesh.cli.output import say
from evomesh.contracts.events.payloads import TrainRequested
from evomesh.core.errors import EvomeshError, NotFound, Unavailable
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings
from evomesh.core.validation import validate
from evomesh.data.task_files.task_set import TaskSet
from evomesh.envs.catalog import Catalog
from evomesh.model.profile import ModelProfile
from evomesh.train.planning.preview import preview


def print_plan(plan: Mapping[str, Any]) -> None:
    width = max(len(line["topic"]) for line in plan["lines"])
    say("The plan:")
    for line in plan["lines"]:
        say(f"  {line['topic']:<{width}}  {line['choice']}. {line['reason']}")


def print_dry_plan(fields: dict[str, Any], tasks: TaskSet | None, settings: Settings) -> None:
    """`tasks` have been read here and are not uploaded. Any others are known best to the mesh, if it runs."""
    request = validate(TrainRequested, fields)
    if tasks is None:
        try:
            return print_plan(Client(settings).post("/agentgym/train/plan", fields, patient=True))
        except Unavailable:
            say("No worker answers, so the plan is made here.")
    if request.from_run or request.resume_run:
        say("The run also inherits its parent's model and prompt settings, which this plan leaves out.")
    recipe = RunConfig(**request.model_dump(include=set(RunConfig.model_fields)))
    uploaded = {request.environment: tasks} if tasks else {}
    try:
        model = _describe_model(request.base_model or settings.base_model, recipe, settings)
        plan = preview(Catalog(settings), request.environment, recipe, list(fields), uploaded, model)
    except NotFound as error:
        if tasks is None:
            raise
        return say(f"The plan can't be made here, though a worker may have what it needs. {error}")
    return print_plan(plan.model_dump())


def _describe_model(name: str | None, recipe: RunConfig, settings: Settings) -> ModelProfile | None:
    if not (find_spec("torch") and find_spec("transformers")):
        say("The plan leaves out what depends on the model, which needs the `train` extra.")
        return None
    # These take seconds to import, which no other command should pay.
    from evomesh.model.base_models import default_model
    from evomesh.model.loading import describe_model

    try:
        return describe_model(settings, name or default_model(), None, recipe)
    except EvomeshError as error:
        say(f"The plan leaves out what depends on the model. {error}")
        return None
