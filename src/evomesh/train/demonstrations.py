"""The episodes that an offline step learns from: a teacher's, an import's, another run's, or the tasks' solutions."""

from collections.abc import Sequence
from random import Random

from jinja2 import TemplateError

from evomesh.core.errors import Invalid
from evomesh.core.run_config import PREFERENCE
from evomesh.core.tasks import IMITATED
from evomesh.core.text import shorten
from evomesh.data.trajectories.offline import OfflineExample
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.model.sampling import Turn
from evomesh.rollout.mixture import NamedTask
from evomesh.rollout.record import EpisodeRecord
from evomesh.train.base import StepBatch
from evomesh.train.context import RunContext
from evomesh.train.imitation import turns_to_imitate

_Example = OfflineExample[Trajectory] | OfflineExample[EpisodeRecord]


def offline_batch(context: RunContext, step: int, tasks: Sequence[NamedTask] | None, seed: str) -> StepBatch:
    """`tasks` are the step's share of the epochs. Without epochs, a step takes a sample."""
    config = context.config
    mixture = context.mixture
    batch = StepBatch(step, is_offline=True)
    examples: Sequence[_Example]
    if context.demonstrations:
        count = min(config.batch_size * config.group_size, len(context.demonstrations))
        sample = Random(seed).sample(context.demonstrations, count)
        examples = sorted(sample, key=lambda example: example.sides[0].task_id)
    elif context.teacher:
        tasks = tasks or context.draw("train", config.imitation_batch_size, seed)
        batch.episodes = context.teacher.demonstrate(tasks, seed)
        examples = [OfflineExample(episode) for episode in batch.episodes if episode.metadata[IMITATED]]
    elif mixture.logs:
        tasks = tasks or context.draw("train", config.imitation_batch_size, seed)
        examples = [example for _, task in tasks for example in mixture.logs.examples(task)]
        examples = [example for example in examples if example.good or config.algorithm in PREFERENCE]
    else:
        examples = [OfflineExample(episode) for episode in context.ranks.on_all(lambda: _solved(context, tasks, seed))]
    if examples:
        batch.demonstrations = _as_turns(context, examples)
    return batch


def _solved(context: RunContext, tasks: Sequence[NamedTask] | None, seed: str) -> list[EpisodeRecord]:
    if tasks:
        return context.mixture.successful_solutions(tasks)
    return context.mixture.demonstrations(context.config.imitation_batch_size, seed)


def _as_turns(context: RunContext, examples: Sequence[_Example]) -> list[OfflineExample[list[Turn]]]:
    """Those that the model's chat template takes, and that fit in its context."""
    mixture = context.mixture
    is_from_elsewhere = bool(context.demonstrations or context.teacher or mixture.logs)
    fitting = []
    refused = 0
    for example in examples:
        try:
            good = turns_to_imitate(context.policy, example.good) if example.good else None
            bad = turns_to_imitate(context.policy, example.bad) if example.bad else None
        except (TemplateError, TypeError, ValueError, KeyError) as error:
            if not is_from_elsewhere:
                raise
            refused += 1
            warning = "The model's chat template refuses some episodes, which are not imitated. The first: "
            mixture.warn(warning, shorten(str(error), 200))
            continue
        if [] not in (good, bad):
            fitting.append(OfflineExample(good, bad))

    if refused == len(examples):
        raise Invalid("The model's chat template refuses the episodes to imitate. Name another base_model.")
    if not fitting:
        raise Invalid("The episodes to imitate don't fit in the model's context. Name another base_model.")
    if len(fitting) + refused < len(examples):
        mixture.warn("Some episodes don't fit in the model's context, and are not imitated.")
    longest_reply = max((len(turn.sampled) for example in fitting for turn in example.good or ()), default=0)
    if context.teacher and longest_reply > mixture.max_new_tokens:
        mixture.warn(
            "Some of the teacher's replies are longer than the model's may be. Raise max_new_tokens. ",
            f"It is {mixture.max_new_tokens:,}, and one has {longest_reply:,} tokens.",
        )
    return fitting
