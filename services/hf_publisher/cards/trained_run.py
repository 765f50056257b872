"""What a card is about: a run, and the repository that it is published in."""

from collections.abc import Sequence
from dataclasses import dataclass

from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.runs import Batch, RunRecord, RunSetup
from evomesh.core.run_config import RunConfig
from evomesh.data.trajectories.trajectory import Trajectory

PICTURE = "results.svg"


@dataclass(frozen=True)
class TrainedRun:
    """What a card tells about a run of this mesh."""

    run: RunRecord
    setup: RunSetup
    gate: Gate
    batches: Sequence[Batch]
    test_episodes: Sequence[Trajectory]  # of the test after training; not redacted
    is_champion: bool = False  # then the gate compared it with the previous champion

    @property
    def is_model_judged(self) -> bool:
        """The gate's score is, or holds, a judge's."""
        return bool(self.run.config.judge) and self.gate.metric in ("win_rate", "mean_reward")

    @property
    def single_turn(self) -> bool:
        return all(
            len(episode.reply_indices()) <= 1 and not episode.tools and not episode.branches
            for episode in self.test_episodes
        )


@dataclass(frozen=True)
class CardRepository:
    """The repository that a card is written for."""

    id: str  # ORG/NAME
    loads_by_id: bool  # otherwise the card's snippets load it from a folder
    has_dataset: bool  # a dataset with this id is published

    @property
    def name(self) -> str:
        return self.id.partition("/")[2]


def has_adapter(config: RunConfig) -> bool:
    return config.tune == "lora" and not config.merge


def steps_taken(run: RunRecord) -> int:
    return (run.result.epoch or 0) if run.result else 0
