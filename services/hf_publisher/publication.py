"""From trajectories and weights to repositories. It blocks, and doing it twice is harmless."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, get_args
from uuid import UUID

from evomesh.batching import batched
from evomesh.environments.base import Split
from evomesh.errors import Invalid
from evomesh.events.payloads import Gate
from evomesh.gate.verdicts import verdict
from evomesh.protocol.publications import NOTHING_TO_PUBLISH, ChampionOrder, Part, Selection
from evomesh.protocol.runs import Batch, Manifest, RunRecord
from evomesh.redaction import Redactor, without_tokens
from evomesh.storage.artifacts import Artifacts
from evomesh.trajectories.forms import encode, rows_in
from evomesh.trajectories.record import Trajectory
from evomesh.trajectories.shards import unpack
from hf_publisher import picture
from hf_publisher.card_errors import redact
from hf_publisher.cards import PICTURE, PROMPT, Trained, dataset_card, model_card, prompt_card, vacant_card
from hf_publisher.destination import (
    Destination,
    Files,
    Stored,
    address,
    refuse_foreign,
    repository_of_agent,
    repository_of_run,
)

_EPISODES_A_FILE = 50_000
_PROMPTS = {"system_prompt", "resources"}


class Press:
    def __init__(self, artifacts: Artifacts, destination: Destination, redactor: Redactor) -> None:
        self._artifacts, self._destination, self._redactor = artifacts, destination, redactor
        self._on_hub = destination.kind == "hub"

    def run(self, run: RunRecord, *, override_gate: bool) -> dict[str, Any]:
        """A run of this mesh. Returns fields of `model.published`, and the picture's URL."""
        destination, gate = self._destination, verdict(self._artifacts, run, run.recipe.gate_level)
        gate = gate.model_copy(update={"overridden": override_gate and not gate.passed and run.publish != "dataset"})
        has_dataset, has_model = run.publish != "model", run.publish != "dataset" and (gate.passed or gate.overridden)
        if not (has_dataset or has_model):
            raise Invalid(f"{NOTHING_TO_PUBLISH} {gate.reason}")

        trained, repository = self._trained(run, gate), repository_of_run(destination, run.run_id, run.id)
        facts: dict[str, Any] = {"gate": gate.model_dump(), "trajectory_count": 0}
        if has_dataset:
            parts = [Part(split=batch.split, key=batch.key, episodes=batch.episodes) for batch in self._batches(run)]
            rows = self._dataset(repository, parts, trained, self._redactor.trajectory)
            stored = destination.write("dataset", repository, run.id, chain([self._picture(trained)], rows))
            facts |= {"dataset_id": repository, "repo_url": stored.url, "trajectory_count": _count(parts)}
        if has_model:
            stored = destination.write("model", repository, run.id, self._model(trained, repository, has_dataset))
            facts |= _whereabouts(repository, stored)
        return facts | {"picture_url": destination.url_of(stored, PICTURE)}

    def champion(self, order: ChampionOrder, run: RunRecord | None) -> dict[str, Any]:
        """Put a champion, or word that there is none, into its agent's repository."""
        repository = repository_of_agent(self._destination, order.environment, order.base_model)
        refuse_foreign(self._destination, repository, "model")
        files: Files = [_readme(vacant_card(order.environment))]
        if run and order.gate:
            files = self._model(replace(self._trained(run, order.gate), champion=True), repository, False)
        stored = self._destination.write("model", repository, order.job, files)
        return _whereabouts(repository, stored) | {"destination": address(self._destination)}

    def selection(
        self, repository: str, owner: UUID, selection: Selection, said: dict[str, Any], private: bool | None = None
    ) -> dict[str, Any]:
        """Trajectories from anywhere. We can't tell what their token ids spell, so those stay behind."""

        def clean(trajectory: Trajectory) -> Trajectory:
            return without_tokens(self._redactor.trajectory(trajectory))

        files = self._dataset(repository, selection.parts, self._redactor.clean(said), clean)
        stored = self._destination.write("dataset", repository, owner, files, private)
        counted = {"trajectory_count": _count(selection.parts), "private": stored.private}
        return {"dataset_id": repository, "repo_url": stored.url} | counted

    def _trained(self, run: RunRecord, gate: Gate) -> Trained:
        assert run.setup
        recipe = run.recipe.model_copy(update=self._redactor.clean(run.recipe.model_dump(include=_PROMPTS)))
        tested = list(self._read(batch.key for batch in self._batches(run) if batch.kind == "final"))
        cleaned = run.model_copy(update={"recipe": recipe})
        if run.breakdown:
            cleaned.breakdown = redact(run.breakdown, tested, self._redactor)
        if run.plan:
            cleaned.plan = run.plan.model_validate(self._redactor.clean(run.plan.model_dump()))
        return Trained(cleaned, run.setup, gate, tested)

    def _batches(self, run: RunRecord) -> list[Batch]:
        assert run.result
        return Manifest.model_validate_json(self._artifacts.read(run.result["trajectories_key"])).batches

    def _picture(self, trained: Trained) -> tuple[str, list[bytes]]:
        steps = [batch for batch in self._batches(trained.run) if batch.kind == "step"]
        return PICTURE, [picture.draw(steps, trained.gate, trained.run).encode()]

    def _model(self, trained: Trained, repository: str, has_dataset: bool) -> Files:
        assert trained.run.result
        # An episode that met a fault may have no prompt.
        example = self._redactor.trajectory(max(trained.tested, key=lambda one: (bool(one.success), not one.error)))
        key, recipe = trained.run.result.get("model_key"), trained.run.recipe
        files = [self._picture(trained)]
        if recipe.algorithm == "apo":
            files.append((PROMPT, [recipe.model_dump_json(include=_PROMPTS, indent=2).encode()]))
            card = prompt_card(trained, repository, self._on_hub, has_dataset, has_weights=bool(key))
        else:
            card = model_card(trained, repository, self._on_hub, has_dataset, example)
        return chain(self._weights(key) if key else (), files, [_readme(card)])

    def _dataset(
        self,
        repository: str,
        parts: Sequence[Part],
        source: Trained | dict[str, Any],
        clean: Callable[[Trajectory], Trajectory],
    ) -> Files:
        sizes = Counter[Split]()
        for split in get_args(Split):
            chosen = [part for part in parts if part.split == split and part.episodes]
            for number, group in enumerate(batched(chosen, len(chosen), lambda part: part.episodes, _EPISODES_A_FILE)):
                sizes[split] += _count(group)
                rows = rows_in("rows", map(clean, self._read(part.key for part in group)))
                yield f"data/{split}-{number:05}.parquet", encode(rows, "rows", "parquet")
        yield _readme(dataset_card(repository, self._on_hub, sizes, source))

    def _weights(self, key: str) -> Files:
        if not (names := self._artifacts.names(key)):
            raise FileNotFoundError(f"{key} is not in the artifact store")
        for name in names:
            with self._artifacts.open(f"{key}/{name}") as file:
                yield name, iter(partial(file.read, 2**20), b"")

    def _read(self, keys: Iterable[str]) -> Iterator[Trajectory]:
        for key in keys:
            with self._artifacts.open(key) as shard:
                yield from unpack(shard)


def _whereabouts(repository: str, stored: Stored) -> dict[str, Any]:
    return {"model_url": stored.url} | ({"hf_id": repository, "revision": stored.revision} if stored.revision else {})


def _readme(card: str) -> tuple[str, list[bytes]]:
    return "README.md", [card.encode()]


def _count(parts: Iterable[Part]) -> int:
    return sum(part.episodes for part in parts)
