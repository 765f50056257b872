"""`Client`: training and testing on a mesh, from Python."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, Unpack

from pydantic import SecretStr

from evomesh.contracts.comparison import MAX_COMPARED, Comparison
from evomesh.contracts.events.payloads import TrainRequested
from evomesh.contracts.runs import AcceptedRun, RunList, RunState, RunStatus
from evomesh.core.errors import EvomeshError, Invalid, NotFound
from evomesh.core.names import is_run_id
from evomesh.core.run_config import PROMPTING
from evomesh.core.secret_patterns import REDACTED
from evomesh.core.settings import load_settings
from evomesh.core.validation import refuse_unknown, validate, without_none
from evomesh.envs.python_env import as_plain
from evomesh.sdk.api import Api, Json, parse_reply
from evomesh.sdk.local_mesh import OwnMesh
from evomesh.sdk.options import TrainOptions
from evomesh.sdk.output import say
from evomesh.sdk.run import Run
from evomesh.sdk.task_files import TASK_SETTINGS, TaskFiles, is_registered_agent

_TIMED_TASKS = 10


class Client:
    """The mesh is at `url` or `EVOMESH_URL`, and its token is `token` or `EVOMESH_API_TOKEN`.

    Notes and progress go to standard error, unless it is `quiet`. Whatever goes wrong raises `EvomeshError`.
    """

    def __init__(self, url: str | None = None, *, token: str | None = None, quiet: bool = False) -> None:
        given = without_none({"url": url, "api_token": SecretStr(token.strip()) if token else None})
        self.api = Api(load_settings().model_copy(update=given))
        self.url = self.api.url
        self._quiet = quiet
        self._mesh: OwnMesh | None = None

    @classmethod
    def local(cls, home: str | os.PathLike[str] | None = None, *, quiet: bool = False) -> Self:
        """Start a mesh here, which lasts until `close` or the end of this process. `home` keeps its state."""
        mesh = OwnMesh.running_in(home)
        client = cls(mesh.url, quiet=quiet)
        client._mesh = mesh
        client._say(f"The mesh is up. Its dashboard is at {mesh.url}/")
        return client

    def close(self) -> None:
        self.api.close()
        if self._mesh:
            self._mesh.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def train(self, environment: str | None = None, **options: Unpack[TrainOptions]) -> Run:
        """Start a run, and return at once. The options are the flags of `evomesh train`, with underscores.

        `tasks` is a path, `hf:OWNER/NAME`, a list of dicts, a DataFrame or a dataset. `environment` then names them.
        """
        fields, files = self._read_request(environment, options)
        return self.start(self.upload(fields, files))[0]

    def eval(self, environment: str | None = None, **options: Unpack[TrainOptions]) -> Run:
        """Start a test of `base_model`, or of the model of `from_run`."""
        fields, files = self._read_request(environment, {"algorithm": "baseline", **options})
        return self.start(self.upload(fields, files))[0]

    def compare(
        self, models: Sequence[str], environment: str | None = None, **options: Unpack[TrainOptions]
    ) -> list[dict[str, Any]]:
        """Test runs and other models on the same tasks, and wait. Returns one dict for each, in order."""
        if environment is None and options.get("tasks") is None:
            environment = self.environment_of(models)
        fields, files = self._read_request(environment, {"algorithm": "baseline", **options})
        requests = self.comparison_requests(models, fields)
        comparison = parse_reply(Comparison, self.run_comparison(requests, self.upload(fields, files)))
        return [{**row.model_dump(), "tasks": comparison.tasks} for row in comparison.runs]

    def run(self, run_id: str) -> Run:
        """A run that exists."""
        run = self._run(run_id)
        run.status_document()
        return run

    def runs(self, status: RunState | None = None, limit: int = 50) -> list[Run]:
        """The newest first."""
        listing = parse_reply(RunList, self.api.get("/agentgym/train/jobs", status=status, limit=limit))
        return [self._run(summary.run_id) for summary in listing.jobs]

    # The steps of those methods, which the commands take one by one.

    def upload(self, fields: Json, files: TaskFiles | None) -> Json:
        """Returns the request with the version of its tasks, since others may upload under that name too."""
        if files is None:
            return fields
        # Check now, so that no stored tasks are replaced for a run that would be refused.
        validate(TrainRequested, fields)
        files.tasks.splits()
        stored = files.upload(self.api)
        for note in files.notes_on(stored):
            self._say(note)
        earlier = self._find(fields.get("resume_run") or fields.get("tasks_from") or "")
        if earlier and earlier.task_versions.get(files.name, stored.version) != stored.version:
            self._say(f"Warning: the run keeps the tasks of {earlier.run_id}. To train on these, use from_run.")
            return fields
        return fields | {"task_versions": fields.get("task_versions", {}) | {files.name: stored.version}}

    def start(self, fields: Json, *, announce: bool = True) -> tuple[Run, Json]:
        document = self.api.post("/agentgym/train/start", fields)
        accepted = parse_reply(AcceptedRun, document)
        run = self._run(accepted.run_id)
        for warning in accepted.warnings:
            self._say(f"Warning: {warning}")
        if announce:
            self._say(f"Run {run.id} is accepted. Watch it at {run.url}")
        return run, document

    def environment_of(self, models: Sequence[str]) -> str:
        """Of the first that is a run."""
        for run in filter(None, map(self._find, models)):
            return run.environment
        raise Invalid("None of the names to compare is a run. Check them, or give an environment or tasks.")

    def comparison_requests(self, models: Sequence[str], fields: Json) -> list[Json]:
        """A run's model keeps the prompt that it was trained with, so `system_prompt` is for the other models."""
        if isinstance(models, str) or not 1 <= len(set(models)) == len(models) <= MAX_COMPARED:
            raise Invalid(f"Compare a list of up to {MAX_COMPARED} different runs and models.")
        for name in ("from_run", "base_model", "base_revision", "training_run_id"):
            if name in fields:
                raise Invalid(f"{name}: not in a comparison, which has a test for each of its models")
        fields = {"algorithm": "baseline", "timed_tasks": _TIMED_TASKS} | fields
        requests = []
        for model in models:
            run = self._find(model)
            request = self._test_of(run, fields) if run else fields | {"base_model": model}
            validate(TrainRequested, request)
            requests.append(request)
        return requests

    def run_comparison(self, requests: list[Json], uploaded: Json) -> Json:
        """`uploaded` is what `upload` returned."""
        same_tasks = without_none({"task_versions": uploaded.get("task_versions")})
        runs: list[Run] = []
        try:
            for request in requests:
                runs.append(self.start(request | same_tasks)[0])
                same_tasks["tasks_from"] = runs[0].id
            for run in runs:
                run.wait()
        except (EvomeshError, KeyboardInterrupt):
            for run in runs:
                with suppress(EvomeshError):
                    run.cancel()
            raise
        return self.api.get("/agentgym/train/comparison", run_id=[run.id for run in runs])

    def _read_request(self, environment: str | None, options: Mapping[str, Any]) -> tuple[Json, TaskFiles | None]:
        refuse_unknown(options, [*TrainOptions.__annotations__, *TrainRequested.model_fields])
        given = without_none(options)
        of_tasks = {name: given.pop(name) for name in TASK_SETTINGS if name in given}
        if "run_id" in given:
            given["training_run_id"] = given.pop("run_id")
        fields: Json = as_plain(given, "A setting")
        files = None
        if "tasks" in of_tasks:
            for_agent = is_registered_agent(self.api, environment)
            files = TaskFiles(of_tasks, environment, for_agent=for_agent, has_judge="judge" in fields)
            environment = files.name
        elif of_tasks:
            raise Invalid(f"{next(iter(of_tasks))} goes with tasks.")
        if environment is None:
            raise Invalid("Name an environment, such as fetch, or give tasks.")
        return fields | {"environment": environment}, files

    def _test_of(self, run: RunStatus, fields: Json) -> Json:
        """A run that only tested stands for the model that it tested."""
        prompting = run.config | (run.best_prompt or {})
        if any(REDACTED in str(prompting.get(name)) for name in PROMPTING):
            prompting |= self._run(run.run_id).config(raw=True)
        request = fields | {name: prompting.get(name) for name in PROMPTING}
        request["max_new_tokens"] = request["max_new_tokens"] or fields.get("max_new_tokens")
        if run.config["algorithm"] == "baseline":
            request |= {"from_run": run.config["from_run"], "base_model": run.base_model}
        else:
            request["from_run"] = run.run_id
            if run.environment == fields["environment"]:  # it inherits them, with any secrets
                request |= {name: None for name in PROMPTING if name != "max_new_tokens"}
        return without_none(request)

    def _find(self, name: str) -> RunStatus | None:
        with suppress(NotFound):
            return self._run(name).status() if is_run_id(name) else None
        return None

    def _run(self, run_id: str) -> Run:
        return Run(self.api, run_id, quiet=self._quiet)

    def _say(self, text: str) -> None:
        if not self._quiet:
            say(text)
