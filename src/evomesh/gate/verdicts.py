"""The gate, applied to the tests that runs have stored."""

from evomesh.events.payloads import Gate
from evomesh.gate.sign_test import judge
from evomesh.protocol.runs import BatchKind, Manifest, RunRecord
from evomesh.storage.artifacts import Artifacts
from evomesh.trajectories.shards import unpack


def verdict(artifacts: Artifacts, run: RunRecord, level: float, rival: RunRecord | None = None) -> Gate:
    """A completed run against the model that it started from, or against the one that `rival` tested."""
    before = _outcomes(artifacts, rival, "final") if rival else _outcomes(artifacts, run, "baseline")
    return judge(before, _outcomes(artifacts, run, "final"), level)


def _outcomes(artifacts: Artifacts, run: RunRecord, kind: BatchKind) -> dict[str, bool | None]:
    assert run.result
    outcomes: dict[str, bool | None] = {}
    for batch in Manifest.model_validate_json(artifacts.read(run.result["trajectories_key"])).batches:
        if batch.kind == kind:
            with artifacts.open(batch.key) as shard:
                outcomes |= {one.task_id: one.success for one in unpack(shard)}
    return outcomes
