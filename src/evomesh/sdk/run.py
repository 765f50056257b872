"""A run on a mesh, as Python sees it."""

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Unpack

from evomesh.contracts.exports import ModelForm
from evomesh.contracts.runs import RepeatedRun, RunStatus, StepList
from evomesh.core.errors import EvomeshError, NotFound, Unavailable
from evomesh.core.messages import text_message
from evomesh.core.tasks import Split
from evomesh.sdk import downloads, predictions
from evomesh.sdk.api import Api, Json, parse_reply, path_segment
from evomesh.sdk.options import PromptOptions
from evomesh.sdk.output import say
from evomesh.sdk.progress import RunProgress, has_ended, progress_bar, succeeded

_POLL_SECONDS = 0.25

Messages = str | Sequence[Mapping[str, Any]]


class RunFailed(EvomeshError):
    """The run or its publication has failed, or the run was cancelled."""

    def __init__(self, run: RunStatus) -> None:
        if run.status == "completed" and run.publication:
            super().__init__(f"Run {run.run_id} is trained, and not published. {run.publication.reason}")
        elif run.status == "failed":
            super().__init__(f"Run {run.run_id} has failed. {run.error_message}")
        else:
            super().__init__(f"Run {run.run_id} was cancelled.")


class Run:
    """`Client.train`, `Client.eval` and `Client.run` give one. It holds only its id, and asks the mesh for the rest."""

    def __init__(self, api: Api, run_id: str, *, quiet: bool = False) -> None:
        self.id = run_id
        self.url = api.dashboard_url("runs", run_id)
        self._api = api
        self._quiet = quiet

    def __repr__(self) -> str:
        return f"<Run {self.id} at {self.url}>"

    def status(self) -> RunStatus:
        """Its state, progress and scores, such as `status`, `score` and `baseline_score`."""
        return parse_reply(RunStatus, self.status_document())

    def wait(self, timeout: float | None = None) -> RunStatus:
        """Show a progress bar until the run and its publication have ended. A restart of the mesh only delays that.

        It raises `RunFailed` unless both succeeded, and `TimeoutError` after `timeout` seconds. The run then goes on.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        return outcome_of(self.follow(lambda: check_deadline(self.id, deadline)))

    def metrics(self) -> list[dict[str, float]]:
        """One dict for each step so far, with its `step` and its metrics."""
        steps: list[dict[str, float]] = []
        while True:
            after = steps[-1]["step"] if steps else 0
            page = parse_reply(StepList, self._api.get(self._path("metrics"), after=after)).steps
            if not page:
                return steps
            steps += page

    def episodes(self, split: Split | None = None) -> list[dict[str, Any]]:
        """Its trajectories so far, the oldest first. Those of the test before training have the `step` 0."""
        self.status_document()  # an export can't tell an unknown run from one without episodes
        try:
            lines = b"".join(self._api.download("/agentgym/trajectories/export", run_id=self.id, split=split))
        except NotFound:
            return []
        return [json.loads(line) for line in lines.splitlines()]

    def config(self, *, raw: bool = False) -> dict[str, Any]:
        """The settings that repeat it, for `Client.train(**config)`. Without `raw`, a secret in them is refused."""
        return parse_reply(RepeatedRun, self._api.get(self._path("config"), raw=raw)).request

    def chat(self, messages: Messages, *, temperature: float = 0, max_new_tokens: int | None = None) -> str:
        """The model's reply to a text, or to a conversation in OpenAI's form."""
        choice = complete(self._api, self.id, messages, temperature, max_new_tokens)["choices"][0]
        if choice["finish_reason"] == "length":
            self._say("The reply was cut off. See max_new_tokens.")
        return choice["message"]["content"] or ""

    def predict(self, prompts: Any, **options: Unpack[PromptOptions]) -> list[str | None]:
        """A reply for each text of a list, or row of a table or file. A row that is empty or refused gets None."""
        return predictions.predict_rows(self._api, self.status(), prompts, dict(options), None if self._quiet else say)

    def download(
        self, folder: str | os.PathLike[str] | None = None, *, form: ModelForm | None = None, overwrite: bool = False
    ) -> Path:
        """Fetch the model into a folder, by default one with the run's id, and return that."""
        return downloads.download(self._api, self.id, folder, form, overwrite=overwrite, say=self._say).folder

    def cancel(self) -> None:
        self.cancel_document()

    # For the commands, whose `--json` prints a reply as it came, and for `AsyncRun`.

    def status_document(self) -> Json:
        return self._api.get(self._path("status"))

    def cancel_document(self) -> Json:
        return self._api.post(self._path("cancel"), {})

    def follow(self, on_poll: Callable[[], None] = lambda: None) -> Json:
        """The status at the run's end, whatever that is. To stop waiting, `on_poll` raises."""
        document = self.status_document()
        is_current = True
        with nullcontext() if self._quiet else progress_bar() as bar:
            progress = RunProgress(bar)
            while True:
                run = parse_reply(RunStatus, document)
                if not self._quiet:
                    progress.show(run, is_current=is_current)
                if has_ended(run):
                    return document
                time.sleep(_POLL_SECONDS)
                on_poll()
                try:
                    document = self.status_document()
                    is_current = True
                except Unavailable:
                    is_current = False

    def _path(self, route: str) -> str:
        return f"/agentgym/train/{route}/{path_segment(self.id)}"

    def _say(self, text: str) -> None:
        if not self._quiet:
            say(text)


def complete(api: Api, model: str, messages: Messages, temperature: float, max_new_tokens: int | None) -> Json:
    """In OpenAI's format. `model` is a run's id, or an environment's name for its champion."""
    request = {
        "model": model,
        "messages": [text_message("user", messages)] if isinstance(messages, str) else list(messages),
        "temperature": temperature,
        "max_tokens": max_new_tokens,
    }
    return api.post("/v1/chat/completions", request, slow=True)


def outcome_of(document: Json) -> RunStatus:
    run = parse_reply(RunStatus, document)
    if not succeeded(run):
        raise RunFailed(run)
    return run


def check_deadline(run_id: str, deadline: float | None) -> None:
    if deadline is not None and time.monotonic() >= deadline:
        raise TimeoutError(f"Run {run_id} has not ended yet. It goes on.")
