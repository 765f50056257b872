"""Which subjects there are, and who sends and takes each."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from types import MappingProxyType
from typing import Literal

from evomesh.contracts.events import evolution, feedback, payloads
from evomesh.contracts.events.fields import Payload
from evomesh.core.errors import Invalid
from evomesh.core.text import shorten

ServiceName = Literal["evo-controller", "rl-coordinator", "hf-publisher"]
CONTROLLER: ServiceName = "evo-controller"
COORDINATOR: ServiceName = "rl-coordinator"
PUBLISHER: ServiceName = "hf-publisher"
WORKERS: Literal["rl-workers"] = "rl-workers"  # any one of them
INFERENCE = "inference-server"  # any one of them
SERVICES = (COORDINATOR, PUBLISHER, CONTROLLER)


@dataclass(frozen=True)
class Topic:
    model: type[Payload]
    senders: tuple[ServiceName, ...] = ()
    consumers: tuple[ServiceName, ...] = ()  # only the first rejects a bad message, so that it is rejected once


TOPICS: Mapping[str, Topic] = MappingProxyType(
    {
        topic.model.subject: topic
        for topic in (
            Topic(payloads.TrainRequested, (CONTROLLER,), (COORDINATOR,)),
            Topic(payloads.TrainStarted, (COORDINATOR,), (COORDINATOR,)),
            Topic(payloads.TrainProgress, (COORDINATOR,)),
            Topic(payloads.TrainCompleted, (COORDINATOR,), (PUBLISHER, CONTROLLER)),
            Topic(payloads.TrainFailed, (COORDINATOR,), (CONTROLLER,)),
            Topic(payloads.TrainCancelled, (COORDINATOR,), (CONTROLLER,)),
            Topic(payloads.PublishRequested, (), (PUBLISHER,)),
            Topic(payloads.PublishFailed, (PUBLISHER,)),
            Topic(payloads.ModelPublished, (PUBLISHER,)),
            Topic(payloads.BenchmarkRequested, (PUBLISHER,)),
            Topic(payloads.FitnessReported, (), (CONTROLLER,)),
            Topic(evolution.EvolutionRequested, (), (CONTROLLER,)),
            Topic(evolution.EvolutionGeneration, (CONTROLLER,)),
            Topic(evolution.EvolutionCompleted, (CONTROLLER,)),
            Topic(evolution.ChampionChanged, (CONTROLLER,)),
            Topic(feedback.FeedbackReported, (), (COORDINATOR,)),
            Topic(feedback.ChallengerChanged, (CONTROLLER,)),
            Topic(payloads.GeometryEvent, (), (COORDINATOR,)),
            Topic(payloads.TokenismGeometryEvent, (), (COORDINATOR,)),
            Topic(payloads.ModelDownloaded, (), (COORDINATOR,)),
            Topic(payloads.EventRejected, SERVICES),
        )
    }
)


def worker_at(address: str) -> str:
    """One worker in particular."""
    return f"rl-worker_{address}"


def inference_at(address: str) -> str:
    """One inference server in particular."""
    return f"{INFERENCE}_{address}"


def any_version(subject: str) -> str:
    return subject.rpartition(".")[0] + ".*"


def find_topic(subject: str) -> Topic:
    if subject in TOPICS:
        return TOPICS[subject]
    nearest = get_close_matches(subject[:100], TOPICS, n=1, cutoff=0)[0]
    if any_version(nearest) == any_version(subject):
        raise Invalid(f"subject: unknown version {shorten(subject.rpartition('.')[2], 60)!r}; use {nearest}")
    raise Invalid(f"subject: {shorten(subject, 100)!r} is unknown; the nearest known one is {nearest}")
