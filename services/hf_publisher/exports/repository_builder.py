"""From trajectories and weights to repositories. It blocks, and doing it twice is harmless."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, get_args
from uuid import UUID

from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.publications import NOTHING_TO_PUBLISH, Part, PublishChampion, Selection
from evomesh.contracts.runs import Batch, RunRecord
from evomesh.core.batching import batched
from evomesh.core.errors import Invalid
from evomesh.core.messages import SYSTEM_ROLES, text_message
from evomesh.core.redaction import Redactor
from evomesh.core.tasks import Split
from evomesh.data.trajectories.export_forms import encode, rows_in
from evomesh.data.trajectories.redaction import redact, redact_and_count, without_tokens
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.episodes import batches_in, episodes_in
from evomesh.infra.verdicts import verdict
from hf_publisher.cards import picture
from hf_publisher.cards.errors import redact_breakdown
from hf_publisher.cards.readme import PICTURE, PROMPT, Trained, dataset_card, model_card, prompt_card, vacant_card
from hf_publisher.destinations.base import (
    Destination,
    Files,
    Kind,
    Stored,
    Upload,
    address,
    find_damage,
    repository_of_run,
)

_EPISODES_A_FILE = 50_000
_PROMPTS = {"system_prompt", "resources"}


class RepositoryBuilder:
    def __init__(self, artifacts: Artifacts, destination: Destination, redactor: Redactor, mesh: str) -> None:
        """Make one for each job, since it counts the secrets that it removes."""
        self._artifacts = artifacts
        self._destination = destination
        self._redactor = redactor
        self._mesh = mesh
        self._secrets_removed = 0
        self._on_hub = destination.kind == "hub"

    def run(self, run: RunRecord, *, override_gate: bool, again: bool = False) -> dict[str, Any]:
        """A run of this mesh. Returns fields of `model.published`, and the picture's URL."""
        destination, gate = self._destination, verdict(self._artifacts, run, run.recipe.gate_level)
        gate = gate.model_copy(update={"overridden": override_gate and not gate.passed and run.publish != "dataset"})
        has_dataset, has_model = run.publish != "model", run.publish != "dataset" and (gate.passed or gate.overridden)
        if not (has_dataset or has_model):
            raise Invalid(f"{NOTHING_TO_PUBLISH} {gate.reason}")

        trained, repository = self._trained(run, gate), repository_of_run(destination, run.run_id, run.id)
        facts: dict[str, Any] = {"gate": gate.model_dump(), "trajectory_count": 0}
        if has_model and run.result and run.result.get("model_key"):
            self._artifacts.verify(run.result["model_key"])  # before anything is written
        if has_dataset:
            parts = [Part(split=batch.split, key=batch.key, episodes=batch.episodes) for batch in self._batches(run)]
            files = chain([self._picture(trained)], self._dataset(repository, parts, trained, keep_tokens=True))
            stored = self._write_dataset(repository, Upload(run.id, self._mesh, files, again=again))
            facts |= {"dataset_id": repository, "repo_url": stored.url, "trajectory_count": _count(parts)}
            facts["secrets_removed"] = self._secrets_removed
        if has_model:
            upload = Upload(run.id, self._mesh, self._model(trained, repository, has_dataset), again=again)
            stored = destination.write("model", repository, upload)
            facts |= _whereabouts(repository, stored)
        return facts | {"picture_url": destination.url_of(stored, PICTURE)}

    def damage_in(self, run: RunRecord, published: dict[str, Any]) -> str | None:
        """What is wrong with the repositories that `run` wrote, if anything."""
        assert run.result
        repository = published.get("dataset_id") or repository_of_run(self._destination, run.run_id, run.id)
        needed: dict[Kind, list[str]] = {}
        if "repo_url" in published:
            needed["dataset"] = [_data_file(batch.split, 0) for batch in self._batches(run) if batch.episodes]
        if "model_url" in published:
            needed["model"] = self._artifacts.files_of(run.result["model_key"]) if run.result.get("model_key") else []
        problems = (find_damage(self._destination, kind, repository, run.id, names) for kind, names in needed.items())
        return next(filter(None, problems), None)

    def champion(self, repository: str, order: PublishChampion, run: RunRecord | None) -> dict[str, Any]:
        """Put a champion, or word that there is none, into its agent's repository."""
        files: Files = [_readme(vacant_card(order.environment))]
        if run and order.gate:
            files = self._model(replace(self._trained(run, order.gate), champion=True), repository, False)
        stored = self._destination.write("model", repository, Upload(order.job, self._mesh, files))
        return _whereabouts(repository, stored) | {"destination": address(self._destination)}

    def selection(
        self, repository: str, owner: UUID, selection: Selection, report: dict[str, Any], private: bool | None = None
    ) -> dict[str, Any]:
        """Trajectories from anywhere. We can't tell what their token ids spell, so those stay behind."""
        files = self._dataset(repository, selection.parts, self._redactor.clean(report), keep_tokens=False)
        stored = self._write_dataset(repository, Upload(owner, self._mesh, files, private))
        counted = {"trajectory_count": _count(selection.parts), "private": stored.private}
        return {"dataset_id": repository, "repo_url": stored.url, "secrets_removed": self._secrets_removed} | counted

    def _write_dataset(self, repository: str, upload: Upload) -> Stored:
        stored = self._destination.write("dataset", repository, upload)
        for _, chunks in upload.files:  # if it was written before a crash, its secrets are still to be counted
            for _ in chunks:
                pass
        return stored

    def _trained(self, run: RunRecord, gate: Gate) -> Trained:
        assert run.setup
        recipe = run.recipe.model_copy(update=self._redactor.clean(run.recipe.model_dump(include=_PROMPTS)))
        tested = list(self._read(batch.key for batch in self._batches(run) if batch.kind == "final"))
        cleaned = run.model_copy(update={"recipe": recipe})
        if run.breakdown:
            cleaned.breakdown = redact_breakdown(run.breakdown, tested, self._redactor)
        if cleaned.breakdown and run.publish == "model":  # only labels may be named, and no reply or answer
            if cleaned.breakdown.labels:
                cleaned.breakdown.labels.no_label_replies = []
            else:
                cleaned.breakdown.trivial_guess = "…"
        if run.plan:
            cleaned.plan = run.plan.model_validate(self._redactor.clean(run.plan.model_dump()))
        return Trained(cleaned, run.setup, gate, tested)

    def _batches(self, run: RunRecord) -> list[Batch]:
        assert run.result
        return batches_in(self._artifacts, run.result["trajectories_key"])

    def _picture(self, trained: Trained) -> tuple[str, list[bytes]]:
        steps = [batch for batch in self._batches(trained.run) if batch.kind == "step"]
        return PICTURE, [picture.draw(steps, trained.gate, trained.run).encode()]

    def _model(self, trained: Trained, repository: str, has_dataset: bool) -> Files:
        assert trained.run.result
        example = redact(max(trained.tested, key=lambda one: (bool(one.success), not one.error)), self._redactor)
        if trained.run.publish == "model":
            example = _without_rows(example, trained.tested)
        key, recipe = trained.run.result.get("model_key"), trained.run.recipe
        files = [self._picture(trained)]
        if recipe.algorithm == "apo":
            files.append((PROMPT, [recipe.model_dump_json(include=_PROMPTS, indent=2).encode()]))
            card = prompt_card(trained, repository, self._on_hub, has_dataset, has_weights=bool(key))
        else:
            card = model_card(trained, repository, self._on_hub, has_dataset, example)
        return chain(self._artifacts.contents(key) if key else (), files, [_readme(card)])

    def _dataset(
        self,
        repository: str,
        parts: Sequence[Part],
        source: Trained | dict[str, Any],
        *,
        keep_tokens: bool,
    ) -> Files:
        def clean(trajectory: Trajectory) -> Trajectory:
            cleaned, count = redact_and_count(trajectory, self._redactor)
            self._secrets_removed += count
            return cleaned if keep_tokens else without_tokens(cleaned)

        sizes = Counter[Split]()
        for split in get_args(Split):
            chosen = [part for part in parts if part.split == split and part.episodes]
            for number, group in enumerate(batched(chosen, len(chosen), lambda part: part.episodes, _EPISODES_A_FILE)):
                sizes[split] += _count(group)
                rows = rows_in("rows", map(clean, self._read(part.key for part in group)))
                yield _data_file(split, number), encode(rows, "rows", "parquet")
        yield _readme(dataset_card(repository, self._on_hub, sizes, source, self._secrets_removed))

    def _read(self, keys: Iterable[str]) -> Iterator[Trajectory]:
        for key in keys:
            yield from episodes_in(self._artifacts, key)


def _data_file(split: Split, number: int) -> str:
    return f"data/{split}-{number:05}.parquet"


def _without_rows(example: Trajectory, tested: Sequence[Trajectory]) -> Trajectory:
    """For the card of a run that keeps its data private. A system message that all tasks share stays."""
    openings = [episode.messages[0] for episode in tested if episode.messages]
    is_shared = openings[0]["role"] in SYSTEM_ROLES and all(opening == openings[0] for opening in openings)
    prompt = [*example.messages[: 1 if is_shared else 0], text_message("user", "YOUR INPUT")]
    return example.model_copy(update={"messages": prompt, "prompt_length": len(prompt)})


def _whereabouts(repository: str, stored: Stored) -> dict[str, Any]:
    return {"model_url": stored.url} | ({"hf_id": repository, "revision": stored.revision} if stored.revision else {})


def _readme(card: str) -> tuple[str, list[bytes]]:
    return "README.md", [card.encode()]


def _count(parts: Iterable[Part]) -> int:
    return sum(part.episodes for part in parts)
