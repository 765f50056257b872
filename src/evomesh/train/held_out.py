"""The metrics that are no rewards: the loss, the preference accuracy and the judged win rate of held-out tasks."""

from collections.abc import Sequence
from itertools import islice
from statistics import fmean

from jinja2 import TemplateError
from pydantic import TypeAdapter

from evomesh.core.errors import Invalid
from evomesh.core.run_metrics import METRICS, TIE
from evomesh.core.tasks import Split
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.model.policy import Policy
from evomesh.model.sampling import Turn
from evomesh.rollout.judge.prompt import Transcript
from evomesh.rollout.mixture import NamedTask
from evomesh.rollout.record import EpisodeRecord
from evomesh.train.context import RunContext
from evomesh.train.imitation import reply_tokens, turns_to_imitate

_CACHED = "rivals"
_RIVALS = TypeAdapter(dict[str, Transcript | None])  # by the task's id


def add_scores(context: RunContext, episodes: Sequence[EpisodeRecord], split: Split, *, is_start: bool = False) -> None:
    """Note each episode's score in its metadata. `is_start` says that the starting model played them."""
    metric = context.metric
    if METRICS[metric].is_reward:
        return
    tasks = [(episode.environment, episode.task) for episode in episodes]
    scores: Sequence[float | None]
    if metric == "loss":
        scores = losses(context, tasks)
    elif metric == "preference_accuracy":
        scores = preference_accuracies(context, tasks, is_start=is_start)
    elif is_start:
        _store_rivals(context, episodes, split)
        scores = [TIE] * len(episodes)
    else:
        scores = wins(context, episodes, split)
    for episode, score in zip(episodes, scores, strict=True):
        episode.metadata[metric] = score


def losses(context: RunContext, tasks: Sequence[NamedTask]) -> list[float | None]:
    """For each task, the mean loss of the tokens of its solution or its logged replies. None if they don't fit."""
    if not isinstance(context.model, Policy):
        raise Invalid("metric: a model on an outside server gives no loss. Set metric to success_rate.")
    logs = context.mixture.logs
    if logs:
        turns_by_task = [
            [turn for example in logs.examples(task) for turn in _logged_turns(context, example.good)]
            for _, task in tasks
        ]
    else:
        solved = context.ranks.on_all(lambda: context.mixture.solve(tasks))
        turns_by_task = [turns_to_imitate(context.model, episode) for episode in solved]
    if not any(turns_by_task):
        raise Invalid("No held-out answer fits in the model's context, so there is no loss. Name another base_model.")
    by_turn = iter(context.turn_losses([turn for turns in turns_by_task for turn in turns]))
    return [sum(islice(by_turn, len(turns))) / reply_tokens(turns) if turns else None for turns in turns_by_task]


def preference_accuracies(
    context: RunContext, tasks: Sequence[NamedTask], *, is_start: bool = False
) -> list[float | None]:
    """For each task, the share of its pairs whose good side has gained more than the bad one since the start."""
    logs = context.mixture.logs
    assert logs
    pairs_by_task = []
    for _, task in tasks:
        pairs = [[_logged_turns(context, side) for side in pair.sides] for pair in logs.examples(task)]
        pairs_by_task.append([pair for pair in pairs if all(pair)])
    sides = [side for pairs in pairs_by_task for pair in pairs for side in pair]
    if not sides:
        raise Invalid("No held-out pair fits in the model's context. Name another base_model.")

    ratios = [0.0] * len(sides) if is_start else context.log_ratios(sides)
    outcomes = (TIE if good == bad else float(good > bad) for good, bad in zip(ratios[::2], ratios[1::2], strict=True))
    return [fmean(islice(outcomes, len(pairs))) if pairs else None for pairs in pairs_by_task]


def _logged_turns(context: RunContext, episode: Trajectory | None) -> list[Turn]:
    assert episode
    try:
        return turns_to_imitate(context.policy, episode)
    except (TemplateError, TypeError, ValueError, KeyError):
        context.mixture.warn("The model's chat template refuses some held-out episodes, which are left out.")
        return []


def wins(context: RunContext, episodes: Sequence[EpisodeRecord], split: Split) -> list[float]:
    """For each episode, its share of the judge's verdicts against the starting model's episode of that task."""
    assert context.judge
    stored = context.ranks.on_first(lambda: context.cache.get(_CACHED, split))
    assert stored, "play_rivals comes first"
    rivals = _RIVALS.validate_json(stored)
    unknown = [episode.task.id for episode in episodes if episode.task.id not in rivals]
    if unknown:
        raise Invalid(f"The held-out tasks have changed during the run: the starting model never played {unknown[0]}.")
    return context.judge.compare(episodes, [rivals[episode.task.id] for episode in episodes])


def play_rivals(context: RunContext) -> None:
    """Have the starting model play the tasks that later models are compared with it on, unless it has done so."""
    config = context.config
    if context.metric != "win_rate":
        return
    splits: dict[Split, None] = {config.eval_split: None}
    if config.validate_every and config.total_steps:
        splits["validation"] = None
    for split in splits:
        if context.ranks.on_first(lambda: context.cache.get(_CACHED, split)) is None:  # noqa: B023 (called at once)
            count = config.eval_tasks if split == config.eval_split else config.validation_tasks
            if context.draw(split, count, split):
                _store_rivals(context, context.evaluate(split, count), split)


def _store_rivals(context: RunContext, episodes: Sequence[EpisodeRecord], split: Split) -> None:
    rivals = {episode.task.id: None if episode.error else Transcript.of(episode) for episode in episodes}
    context.ranks.on_first(lambda: context.cache.put(_CACHED, split, _RIVALS.dump_json(rivals)))
