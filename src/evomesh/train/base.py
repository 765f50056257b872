"""What the training loop needs from an algorithm."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evomesh.contracts.events.fields import Metrics
from evomesh.core.errors import Invalid
from evomesh.data.trajectories.offline import OfflineExample
from evomesh.model.sampling import Turn
from evomesh.rollout.record import EpisodeRecord
from evomesh.train.context import RunContext
from evomesh.train.learner import Example

Group = list[EpisodeRecord]  # episodes that are compared with one another


@dataclass
class StepBatch:
    """What one step learns from. `collect` makes it, and `assign_advantages` adds the examples."""

    step: int  # from 1, counting those of the runs that this run continues
    episodes: list[EpisodeRecord] = field(default_factory=list)  # all that were played, which are recorded
    groups: list[Group] = field(default_factory=list)  # those to learn from
    is_offline: bool = False  # then it learns from `demonstrations`, and its episodes are a teacher's
    demonstrations: list[OfflineExample[list[Turn]]] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    sampling_lag: int = 0  # the updates since the weights that played it


class Algorithm:
    """By itself this is `baseline`, which takes no steps: its run only plays tasks and reports their rewards."""

    has_weights = False  # whether the context's policy is to be published

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.config = context.config

    def collect(self, step: int) -> StepBatch:
        raise NotImplementedError

    def assign_advantages(self, batch: StepBatch) -> None:
        """Turn the batch's rewards into what the update needs."""

    def update(self, batch: StepBatch) -> Metrics:
        raise NotImplementedError

    def load_weights(self, step: int) -> None:
        """Hand the weights of this step to the sampler."""

    def measure(self, episodes: list[EpisodeRecord]) -> Metrics:
        """Further metrics of the step that played these, which cost too much for every step."""
        return {}

    def validate(self, step: int) -> Metrics:
        """Play the validation tasks, and remember the weights if they are the best so far."""
        return {}

    @property
    def should_stop(self) -> bool:
        """Whether more steps are pointless."""
        return False

    def close(self) -> None:
        """Stop what goes on beside the steps, once there will be no more."""

    def finish(self, steps: int) -> None:
        """After the run's last step: go back to the best weights, and raise if nothing was learnt."""

    def test_metrics(self) -> Metrics:
        """Of a test of its own, beside the final one."""
        return {}

    @property
    def best_step(self) -> int | None:
        """The step whose weights validation prefers so far. 0 for the weights of the run that this run continues."""
        return None

    @property
    def prompting(self) -> dict[str, Any]:
        """The settings of the run config that it has found better values for."""
        return {}

    def save(self, folder: Path) -> None:
        """Write a checkpoint."""
        raise NotImplementedError

    def restore(self, folder: Path, *, inherited: bool = False) -> None:
        """An `inherited` checkpoint is another run's."""
        raise NotImplementedError


def check_format(found: int, known: int) -> None:
    if found > known:
        raise Invalid(f"The checkpoint has format {found}, from a newer evomesh. Upgrade this worker.")
