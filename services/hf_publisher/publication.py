"""From a completed run's files to its repositories. It blocks, and doing it twice is harmless."""

from collections.abc import Iterable, Iterator
from functools import partial

from evomesh.clock import now
from evomesh.errors import Invalid
from evomesh.events.payloads import ModelPublished
from evomesh.events.topics import PUBLISHER
from evomesh.gate import judge
from evomesh.runs import Batch, Manifest, RunRecord
from evomesh.storage.artifacts import Artifacts
from evomesh.trajectory import Trajectory, unpack
from hf_publisher.cards import dataset_card, model_card
from hf_publisher.folder import LocalFolder


def publish(run: RunRecord, artifacts: Artifacts, destination: LocalFolder) -> ModelPublished:
    assert run.result
    assert run.setup
    manifest = Manifest.model_validate_json(artifacts.read(run.result["trajectories_key"]))

    def trajectories(batches: Iterable[Batch]) -> Iterator[Trajectory]:
        for batch in batches:
            with artifacts.open(batch.key) as shard:
                yield from unpack(shard)

    def contents(key: str) -> Iterator[bytes]:
        with artifacts.open(key) as file:
            yield from iter(partial(file.read, 2**20), b"")

    def lines(split: str) -> Iterator[bytes]:
        for trajectory in trajectories(batch for batch in manifest.batches if batch.split == split):
            yield trajectory.model_dump_json().encode() + b"\n"

    before, after = (
        list(trajectories(b for b in manifest.batches if b.kind == kind)) for kind in ("baseline", "final")
    )
    gate = judge({one.task_id: one.success for one in before}, {one.task_id: one.success for one in after})
    if run.publish == "model" and not gate.passed:
        raise Invalid(f"The model did not pass the gate, and its dataset was not asked for. {gate.reason}")

    name = destination.name_for(run.run_id, run.id)
    written: dict[str, str] = {}
    if run.publish in ("both", "dataset"):
        card = dataset_card(run, run.setup, gate, manifest)
        files = {"README.md": [card.encode()], **{f"data/{split}.jsonl": lines(split) for split in manifest.sizes()}}
        written |= {"dataset_id": name, "repo_url": destination.write("datasets", name, run.id, files)}
    if run.publish in ("both", "model") and gate.passed:
        example, key = next(one for one in after if one.success), run.result["model_key"]
        prompt = example.messages[: example.reply_indices()[0]]
        card = model_card(run, run.setup, gate, written.get("dataset_id"), prompt)
        if not (names := artifacts.names(key)):
            raise FileNotFoundError(f"{key} is not in the artifact store")
        files = {file: contents(f"{key}/{file}") for file in names} | {"README.md": [card.encode()]}
        written["model_url"] = destination.write("models", name, run.id, files)

    return ModelPublished(
        training_run_id=run.run_id,
        run_id=run.run_id,
        model_id=run.base_model,
        trajectory_count=run.result["trajectory_count"] if "dataset_id" in written else 0,
        mean_reward=run.result["mean_reward"],
        gate=gate,
        source=PUBLISHER,
        timestamp=now(),
    ).model_copy(update=written)
