"""The algorithms by name.

To add one, give it a line here and a line in `ALGORITHMS` of `evomesh.core.run_config`. An RL algorithm that compares
episodes needs only a function from their returns to their advantages, like `normalized`, and that can stand here too.
Its kind in `ALGORITHMS` says which episodes are compared: those of one task (`group_rl`), or of a whole step (`rl`).
"""

from collections.abc import Callable, Mapping
from functools import partial

from evomesh.train.advantages import Distillation, Gae, Relative, leave_one_out, normalized
from evomesh.train.base import Algorithm
from evomesh.train.context import RunContext
from evomesh.train.feedback import FeedbackTrainer
from evomesh.train.objectives import dpo, kto
from evomesh.train.prompt_search.apo import PromptSearch
from evomesh.train.trainer import Trainer


def _distillation(context: RunContext) -> Algorithm:
    assert context.teacher
    return Trainer(context, estimator=Distillation(context.teacher))


REGISTRY: Mapping[str, Callable[[RunContext], Algorithm]] = {
    "grpo": partial(Trainer, estimator=Relative(normalized)),
    "rloo": partial(Trainer, estimator=Relative(leave_one_out)),
    "reinforce++": partial(Trainer, estimator=Relative(normalized)),
    "ppo": partial(Trainer, estimator=Gae()),
    "distill": _distillation,
    "sft": Trainer,
    "dpo": partial(Trainer, objective=dpo),
    "kto": partial(Trainer, objective=kto),
    "feedback": FeedbackTrainer,
    "baseline": Algorithm,
    "apo": PromptSearch,
}


def make_algorithm(context: RunContext) -> Algorithm:
    return REGISTRY[context.config.algorithm](context)
