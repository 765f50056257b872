"""Applies the gate, and builds repositories from trajectories and weights. Its methods block, and are idempotent."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, get_args
from uuid import UUID

from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.publications import (
    NOTHING_TO_PUBLISH,
    ChampionRepository,
    Part,
    PublishChampion,
    PublishedDataset,
    Selection,
)
from evomesh.contracts.runs import Batch, RunRecord
from evomesh.core.batching import batched
from evomesh.core.errors import Invalid
from evomesh.core.messages import SYSTEM_ROLES, text_message
from evomesh.core.redaction import Redactor
from evomesh.core.run_config import FREE_TEXT
from evomesh.core.tasks import Split
from evomesh.data.trajectories.export_forms import encode, rows_in
from evomesh.data.trajectories.redaction import redact, redact_and_count, without_tokens
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.episodes import episodes_in
from evomesh.infra.verdicts import batches_of, verdict
from evomesh.model.exports.modelfile import modelfiles
from hf_publisher.cards import picture
from hf_publisher.cards.error_analysis import redact_breakdown
from hf_publisher.cards.readme import (
    PROMPT,
    dataset_card,
    model_card,
    no_champion_card,
    prompt_card,
)
from hf_publisher.cards.trained_run import PICTURE, CardRepository, TrainedRun
from hf_publisher.destinations import repositories
from hf_publisher.destinations.base import Destination, File, RepoType, Upload, WrittenRepository
from hf_publisher.tables import JobResult

_MAX_EPISODES_PER_FILE = 50_000
_PROMPT_SETTINGS = {"system_prompt", "resources"}


class RepositoryBuilder:
    """Make a new builder for each job, since it counts the secrets that it removes."""

    def __init__(
        self,
        artifacts: Artifacts,
        destination: Destination,
        redactor: Redactor,
        mesh_id: str,
        is_our_job: Callable[[str], bool],
    ) -> None:
        self.destination = destination
        self._artifacts = artifacts
        self._redactor = redactor
        self._mesh_id = mesh_id
        self._is_our_job = is_our_job
        self._secrets_removed = 0

    def publish_run(self, run: RunRecord, *, override_gate: bool, overwrite: bool) -> JobResult:
        """Writes the dataset of a run of this mesh, and its model if that passes the gate."""
        assert run.result
        gate = verdict(self._artifacts, run, run.config.gate_level)
        wants_model = run.publish != "dataset"
        gate = gate.model_copy(update={"overridden": wants_model and override_gate and not gate.passed})
        has_model = wants_model and (gate.passed or gate.overridden)
        has_dataset = run.publish != "model"
        if not has_model and not has_dataset:
            raise Invalid(f"{NOTHING_TO_PUBLISH} {gate.reason}")

        trained = self._prepare_for_cards(run, gate)
        repository = repositories.repository_of_run(self.destination, run.run_id, run.id)
        card_repository = CardRepository(repository, self.destination.loads_by_id, has_dataset)
        if has_model and run.result.model_key:
            self._artifacts.verify(run.result.model_key)  # before anything is written

        result: JobResult = {
            "model_id": run.base_model,
            "mean_reward": run.result.mean_reward,
            "gate": gate.model_dump(),
            "trajectory_count": 0,
        }
        if has_dataset:
            files = chain([_picture(trained)], self._dataset_files(card_repository, trained.batches, trained))
            written = self._write_dataset(repository, Upload(run.id, self._mesh_id, files, overwrite=overwrite))
            result["dataset_id"] = repository
            result["repo_url"] = written.url
            result["trajectory_count"] = _count_episodes(trained.batches)
            result["secrets_removed"] = self._secrets_removed
        if has_model:
            upload = Upload(run.id, self._mesh_id, self._model_files(trained, card_repository), overwrite=overwrite)
            written = self.destination.write("model", repository, upload)
            result |= _model_location(repository, written)
        result["picture_url"] = self.destination.url_of(written, PICTURE)
        return result

    def publish_champion(self, request: PublishChampion, run: RunRecord | None) -> ChampionRepository:
        """Puts the champion into its agent's repository, or else a card that says that there is none."""
        repository = repositories.repository_of_agent(self.destination, request.environment, request.base_model)
        self.refuse_foreign("model", repository)
        files: Iterable[File] = [_readme(no_champion_card(request.environment))]
        if run and request.gate:
            trained = replace(self._prepare_for_cards(run, request.gate), is_champion=True)
            card_repository = CardRepository(repository, self.destination.loads_by_id, has_dataset=False)
            files = self._model_files(trained, card_repository)
        written = self.destination.write("model", repository, Upload(request.job, self._mesh_id, files))
        location = _model_location(repository, written)
        return ChampionRepository.model_validate({**location, "destination": self.destination.address})

    def publish_selection(
        self, repository: str, owner: UUID, selection: Selection, report: dict[str, Any], private: bool | None = None
    ) -> PublishedDataset:
        """`report` is what another trainer has said about its run, for the card."""
        card_repository = CardRepository(repository, self.destination.loads_by_id, has_dataset=True)
        files = self._dataset_files(card_repository, selection.parts, self._redactor.clean(report))
        written = self._write_dataset(repository, Upload(owner, self._mesh_id, files, private))
        return PublishedDataset(
            dataset_id=repository,
            repo_url=written.url,
            secrets_removed=self._secrets_removed,
            trajectory_count=_count_episodes(selection.parts),
            private=written.private,
        )

    def refuse_foreign(self, repo_type: RepoType, repository: str) -> None:
        repositories.refuse_foreign(self.destination, repo_type, repository, self._mesh_id, self._is_our_job)

    def find_damage(self, run: RunRecord, published: JobResult) -> str | None:
        """What is wrong with the repositories that `publish_run` wrote, if anything."""
        assert run.result
        repository = published.get("dataset_id") or repositories.repository_of_run(self.destination, run.run_id, run.id)
        required: dict[RepoType, list[str]] = {}
        if "repo_url" in published:
            batches = batches_of(self._artifacts, run)
            required["dataset"] = [_data_path(batch.split, 0) for batch in batches if batch.episodes]
        if "model_url" in published:
            required["model"] = self._artifacts.files_of(run.result.model_key) if run.result.model_key else []
        for repo_type, paths in required.items():
            damage = repositories.find_damage(self.destination, repo_type, repository, run.id, paths)
            if damage:
                return damage
        return None

    def _prepare_for_cards(self, run: RunRecord, gate: Gate) -> TrainedRun:
        """Reads the test episodes, and redacts the parts of the run that cards quote."""
        assert run.setup
        batches = batches_of(self._artifacts, run)
        test_episodes = list(self._episodes(batch for batch in batches if batch.kind == "final"))
        prompts = self._redactor.clean(run.config.model_dump(include=set(FREE_TEXT)))
        redacted = run.model_copy(update={"config": run.config.model_copy(update=prompts)})
        if run.breakdown:
            redacted.breakdown = redact_breakdown(run.breakdown, test_episodes, self._redactor)
        if redacted.breakdown and run.publish == "model":  # labels may be named, but no reply or answer
            if redacted.breakdown.labels:
                redacted.breakdown.labels.no_label_replies = []
            else:
                redacted.breakdown.trivial_guess = "…"
        if run.plan:
            redacted.plan = run.plan.model_validate(self._redactor.clean(run.plan.model_dump()))
        return TrainedRun(redacted, run.setup, gate, batches, test_episodes)

    def _model_files(self, trained: TrainedRun, repository: CardRepository) -> Iterable[File]:
        run = trained.run
        assert run.result
        weights = self._artifacts.contents(run.result.model_key) if run.result.model_key else ()
        stored_files = self._artifacts.files_of(run.result.model_key) if run.result.model_key else []
        files = [_picture(trained)]
        files += [(name, [text]) for name, text in modelfiles(trained.setup, stored_files, self._redactor).items()]
        if run.config.searches_prompts:
            files.append((PROMPT, [run.config.model_dump_json(include=_PROMPT_SETTINGS, indent=2).encode()]))
            card = prompt_card(trained, repository, has_weights=bool(run.result.model_key))
        else:
            card = model_card(trained, repository, self._usage_example(trained), stored_files)
        return chain(weights, files, [_readme(card)])

    def _usage_example(self, trained: TrainedRun) -> Trajectory:
        """The test episode whose prompt the card's snippet uses: a success if there is one."""
        best = max(trained.test_episodes, key=lambda episode: (bool(episode.success), not episode.error))
        example = redact(best, self._redactor)
        if trained.run.publish != "model":
            return example
        # The run keeps its data private, so only a system message that all tasks share is quoted.
        openings = [episode.messages[0] for episode in trained.test_episodes if episode.messages]
        is_shared = openings[0]["role"] in SYSTEM_ROLES and all(opening == openings[0] for opening in openings)
        system_messages = example.messages[:1] if is_shared else []
        prompt = [*system_messages, text_message("user", "YOUR INPUT")]
        return example.model_copy(update={"messages": prompt, "prompt_length": len(prompt)})

    def _dataset_files(
        self, repository: CardRepository, parts: Sequence[Part | Batch], source: TrainedRun | dict[str, Any]
    ) -> Iterator[File]:
        """Lazy, so that a large dataset is never in memory. The card comes last, once the secrets are counted."""

        def clean(trajectory: Trajectory) -> Trajectory:
            redacted, count = redact_and_count(trajectory, self._redactor)
            self._secrets_removed += count
            # We can't tell what the token ids of other trajectories spell, so they are not published.
            return redacted if isinstance(source, TrainedRun) else without_tokens(redacted)

        sizes: Counter[Split] = Counter()
        for split in get_args(Split):
            of_split = [part for part in parts if part.split == split and part.episodes]
            groups = batched(of_split, len(of_split), lambda part: part.episodes, _MAX_EPISODES_PER_FILE)
            for number, group in enumerate(groups):
                sizes[split] += _count_episodes(group)
                rows = rows_in("rows", map(clean, self._episodes(group)))
                yield _data_path(split, number), encode(rows, "rows", "parquet")
        yield _readme(dataset_card(repository, sizes, source, self._secrets_removed))

    def _write_dataset(self, repository: str, upload: Upload) -> WrittenRepository:
        written = self.destination.write("dataset", repository, upload)
        # If the dataset was written before a crash, its files were not built this time, nor its secrets counted.
        for _, chunks in upload.files:
            for _ in chunks:
                pass
        return written

    def _episodes(self, parts: Iterable[Part | Batch]) -> Iterator[Trajectory]:
        for part in parts:
            yield from episodes_in(self._artifacts, part.key)


def _picture(trained: TrainedRun) -> File:
    return PICTURE, [picture.draw(trained.batches, trained.gate, trained.run).encode()]


def _data_path(split: Split, number: int) -> str:
    return f"data/{split}-{number:05}.parquet"


def _model_location(repository: str, written: WrittenRepository) -> JobResult:
    if written.revision:
        return {"model_url": written.url, "hf_id": repository, "revision": written.revision}
    return {"model_url": written.url}


def _readme(card: str) -> File:
    return "README.md", [card.encode()]


def _count_episodes(parts: Iterable[Part | Batch]) -> int:
    return sum(part.episodes for part in parts)
