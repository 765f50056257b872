"""Taking secrets out of a trajectory."""

from evomesh.core.redaction import Redactor
from evomesh.data.trajectories.trajectory import Branch, Trajectory

_TEXT_FIELDS = [name for name in Trajectory.model_fields if name not in ("split", "ending", "sampled_ids", "logprobs")]


def redact(trajectory: Trajectory, redactor: Redactor) -> Trajectory:
    return redact_and_count(trajectory, redactor)[0]


def redact_and_count(trajectory: Trajectory, redactor: Redactor) -> tuple[Trajectory, int]:
    """Also returns the number of places that were changed. Token ids would spell a secret out, so they go too."""
    fields = trajectory.model_dump(include=set(_TEXT_FIELDS))
    cleaned, count = redactor.clean_and_count([fields[name] for name in _TEXT_FIELDS])
    if not count:
        return trajectory, 0
    changed = dict(zip(_TEXT_FIELDS, cleaned, strict=True))
    changed["branches"] = [Branch.model_construct(**branch) for branch in changed["branches"]]
    return without_tokens(trajectory.model_copy(update=changed)), count


def without_tokens(trajectory: Trajectory) -> Trajectory:
    return trajectory.model_copy(update={"sampled_ids": [], "logprobs": []})
