"""Making a plan for a dry run."""

from evomesh.contracts.events.payloads import TrainRequested
from evomesh.contracts.plan import Plan
from evomesh.core.errors import EvomeshError, NotFound, Unavailable
from evomesh.core.extras import require_extra
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings
from evomesh.core.validation import validate
from evomesh.data.task_files.task_set import TaskSet
from evomesh.envs.catalog import Catalog
from evomesh.model.profile import ModelProfile
from evomesh.sdk.api import Api, Json, parse_reply
from evomesh.sdk.output import say
from evomesh.sdk.progress import print_plan
from evomesh.train.planning.preview import preview_plan


def print_dry_run_plan(fields: Json, tasks: TaskSet | None, settings: Settings) -> None:
    """`tasks` were read here and are not uploaded, so they are planned here. Otherwise a running mesh knows best."""
    request = validate(TrainRequested, fields)
    if tasks is None:
        try:
            document = Api(settings).post("/agentgym/train/plan", fields, slow=True)
        except Unavailable:
            say("No worker answers, so the plan is made here.")
        else:
            print_plan(parse_reply(Plan, document))
            return

    if request.from_run or request.resume_run:
        say("The run also inherits its parent's model and prompt settings, which this plan leaves out.")
    config = RunConfig(**request.model_dump(include=set(RunConfig.model_fields)))
    uploaded = {request.environment: tasks} if tasks else {}
    try:
        model = _profile_model(request.base_model or settings.base_model, config, settings)
        plan = preview_plan(Catalog(settings), request.environment, config, list(fields), uploaded, model)
    except NotFound as error:
        if tasks is None:
            raise
        say(f"The plan can't be made here, though a worker may have what it needs. {error}")
    else:
        print_plan(plan)


def _profile_model(name: str | None, config: RunConfig, settings: Settings) -> ModelProfile | None:
    try:
        require_extra("torch", "transformers", "peft", "psutil", extra="train", purpose="That part")
        # These take seconds to import, which no other command should pay.
        from evomesh.model.base_models import default_model
        from evomesh.model.loading import describe_model

        return describe_model(settings, name or default_model(), None, config)
    except EvomeshError as error:
        say(f"The plan leaves out what depends on the model. {error}")
        return None
