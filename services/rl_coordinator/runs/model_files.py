"""The files of a completed run's model, for downloading. They are those of its repository, without the card."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import IO

from evomesh.contracts.exports import ModelFile, ModelListing, files_by_form
from evomesh.contracts.runs import RunRecord
from evomesh.core.errors import Conflict, Damaged, Invalid, NotFound
from evomesh.core.redaction import Redactor
from evomesh.core.text import shorten
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.verdicts import verdict
from evomesh.model.exports.modelfile import modelfiles

_CHUNK_BYTES = 2**20


class ModelFiles:
    """It blocks, and raises on construction if the run has no model."""

    def __init__(self, run: RunRecord, artifacts: Artifacts, redactor: Redactor) -> None:
        self._run = run
        self._artifacts = artifacts
        self._key = _model_key(run)
        try:
            self._stored = artifacts.checksums(self._key)
        except FileNotFoundError as error:
            raise Damaged(f"The model of run {run.run_id} is missing from the artifact store.") from error
        self._modelfiles = modelfiles(run.setup, self._stored, redactor)

    def listing(self) -> ModelListing:
        checksums = dict(self._stored)
        checksums |= {name: hashlib.sha256(text).hexdigest() for name, text in self._modelfiles.items()}
        forms = {
            form: [ModelFile(name=name, sha256=checksums[name]) for name in names]
            for form, names in files_by_form(checksums).items()
        }
        return ModelListing(run_id=self._run.run_id, forms=forms, passed_gate=self._passed_gate())

    def open(self, name: str) -> Iterator[bytes]:
        """A file's chunks, unchecked: the client compares them with the listing's checksum."""
        if name in self._modelfiles:
            return iter([self._modelfiles[name]])
        if name not in self._stored:
            raise NotFound(f"The model of run {self._run.run_id} has no file {shorten(name, 100)!r}.")
        return _chunks(self._artifacts.open(f"{self._key}/{name}"))

    def _passed_gate(self) -> bool | None:
        with suppress(FileNotFoundError, Invalid):  # the weights are of use without the test's episodes
            return verdict(self._artifacts, self._run, self._run.config.gate_level).passed
        return None


def _model_key(run: RunRecord) -> str:
    if run.status != "completed" or run.result is None:
        raise Conflict(f"Run {run.run_id} is {run.status}. Only a completed run has a model to download.")
    if run.result.model_key is None:
        raise Conflict(f"Run {run.run_id} stored no model: it trained no weights, or was not tested on the test split.")
    if run.files_left == "none":
        raise Conflict(f"The model of run {run.run_id} was deleted, to make room.")
    return run.result.model_key


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")
