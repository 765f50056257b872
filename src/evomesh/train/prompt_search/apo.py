"""Automatic prompt optimisation: a beam search over one prompt, in which a critic writes each step's candidates."""

import logging
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from evomesh.contracts.events.fields import Metrics
from evomesh.core.completions import ChatRequest, Completion
from evomesh.core.errors import Invalid
from evomesh.core.run_config import RunConfig
from evomesh.core.tasks import Split
from evomesh.core.text import shorten
from evomesh.core.validation import validate
from evomesh.model.policy import Policy
from evomesh.rollout.collector import Model
from evomesh.rollout.record import EpisodeRecord
from evomesh.train.base import Algorithm, Group, StepBatch, check_format
from evomesh.train.context import RunContext
from evomesh.train.prompt_search import critic
from evomesh.train.prompt_search.templates import flaw

log = logging.getLogger(__name__)

_CHECKPOINT_FORMAT = 1
_SYSTEM_PROMPT = "system_prompt"
_CRITIQUE_TOKENS = 200
_CRITIC_TEMPERATURE = 0.7
_WORST_SCORE = -1e300  # JSON has no infinity


class _SearchState(BaseModel):
    format: int = _CHECKPOINT_FORMAT
    beam: list[str]
    best: str
    best_score: float | None = None  # on the whole validation set
    worst_reward: float = 0.0  # so far


class PromptSearch(Algorithm):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self.has_weights = isinstance(context.model, Policy) and context.model.inherits_weights
        self._resource = _resource_to_improve(context)
        if self._resource:
            self._original: str = context.mixture.resources[self._resource]
        else:
            self._original = self.config.system_prompt or ""
        self._state = _SearchState(beam=[self._original], best=self._original)

    def collect(self, step: int) -> StepBatch:
        """One group of training episodes under each parent prompt."""
        if self._state.best_score is None:
            self._state.best_score = self._full_score(self._state.best)
        batch = StepBatch(step)
        for index, parent in enumerate(self._parents):
            group = self._play(parent, "train", self.config.batch_size, f"{self.config.seed}/{step}/{index}")
            batch.groups.append(group)
            batch.episodes += group
        self.context.check_scorable(batch.episodes)
        return batch

    def update(self, batch: StepBatch) -> Metrics:
        """Have the parents rewritten, and keep the prompts that do best on validation tasks."""
        state = self._state
        assert state.best_score is not None
        parents = self._parents
        children = self._rewrite(parents, batch.groups, f"{self.config.seed}/{batch.step}")

        candidates = list(dict.fromkeys([*state.beam, *children]))
        scores = dict(zip(candidates, self._scores(candidates, self.config.validation_batch), strict=True))
        ranked = sorted(candidates, key=lambda prompt: -scores[prompt])  # in a tie, the older prompt stays
        state.beam = ranked[: self.config.beam_width]
        if ranked[0] != state.best:
            score = self._full_score(ranked[0])
            if score > state.best_score:
                state.best = ranked[0]
                state.best_score = score
                log.info("The best prompt so far, with a reward of %.3g: %r", score, shorten(state.best, 500))
        self._use(state.best)
        return self.context.summarize(batch.episodes) | {
            "rewrites": len(parents),
            "rewrites_refused": len(parents) - len(children),
            "best_validation_reward": state.best_score,
        }

    def finish(self, steps: int) -> None:
        if self._state.best == self._original:
            self.context.mixture.warn("No rewrite did better on the validation tasks, so the prompt is as it was.")

    @property
    def prompting(self) -> dict[str, Any]:
        return self._settings(self._state.best)

    def save(self, folder: Path) -> None:
        (folder / "search.json").write_text(self._state.model_dump_json(), "utf-8")

    def restore(self, folder: Path, *, inherited: bool = False) -> None:
        self._state = _SearchState.model_validate_json((folder / "search.json").read_bytes())
        check_format(self._state.format, _CHECKPOINT_FORMAT)
        self._use(self._state.best)

    @property
    def _parents(self) -> list[str]:
        return [prompt for prompt in self._state.beam for _ in range(self.config.branches)]

    def _rewrite(self, parents: list[str], groups: list[Group], seed: str) -> list[str]:
        """The critic's rewrites that can take their parents' place."""
        requests = [critic.critique_request(parent, group) for parent, group in zip(parents, groups, strict=True)]
        critiques = self._ask_critic(requests, f"{seed}/critique", _CRITIQUE_TOKENS)
        requests = [
            critic.rewrite_request(parent, critique.message["content"], is_template=bool(self._resource))
            for parent, critique in zip(parents, critiques, strict=True)
            if critique
        ]
        max_new_tokens = _CRITIQUE_TOKENS + max(len(parent.encode()) for parent in parents) // 2
        children = []
        for answer in filter(None, self._ask_critic(requests, f"{seed}/rewrite", max_new_tokens)):
            child = critic.rewrite_in(answer.message["content"])
            reason = self._why_refused(child, answer)
            if reason:
                log.info("A rewrite is refused, since %s: %r", reason, shorten(child, 500))
                self.context.mixture.warn("Some of the critic's rewrites were refused. The first: ", f"{reason}.")
            else:
                children.append(child)
        return children

    def _why_refused(self, rewrite: str, answer: Completion) -> str | None:
        if answer.cut_off and "</prompt>" not in answer.message["content"]:
            return "it was cut off"
        reason = flaw(rewrite, self._original, is_template=bool(self._resource))
        if reason:
            return reason
        try:
            if self._resource:
                validate(RunConfig, {"resources": self.context.mixture.resources | {self._resource: rewrite}})
            else:
                validate(RunConfig, {_SYSTEM_PROMPT: rewrite})
        except Invalid:
            return "it is too long"
        return None

    def _ask_critic(self, requests: Sequence[ChatRequest], seed: str, max_new_tokens: int) -> list[Completion | None]:
        context = self.context
        model = context.critic or context.model
        assert isinstance(model, Model)
        answers = context.complete(model, requests, seed, _CRITIC_TEMPERATURE, max_new_tokens)
        errors = [answer for answer in answers if isinstance(answer, Exception)]
        if errors:
            if len(errors) == len(answers):
                raise Invalid(f"The critic gave no answer. {errors[0]}")
            context.mixture.warn("The critic did not always answer. The first time: ", str(errors[0]))
        return [answer if isinstance(answer, Completion) else None for answer in answers]

    def _full_score(self, prompt: str) -> float:
        return self._scores([prompt], self.config.eval_tasks)[0]

    def _scores(self, prompts: Sequence[str], tasks: int) -> list[float]:
        """Each prompt's mean reward on so many validation tasks."""
        groups = [self._play(prompt, "validation", tasks, "validation") for prompt in prompts]
        if not groups[0]:
            raise Invalid("There are too few tasks to hold any out for validation, which apo ranks prompts on.")
        for prompt, group in zip(prompts, groups, strict=True):
            errors = [episode.error for episode in group if episode.error]
            if prompt == self._original:
                self.context.check_scorable(group)
            elif errors:
                warning = "Episodes failed under a rewritten prompt. The first: "
                self.context.mixture.warn(warning, shorten(errors[0], 300))
        rewards = [episode.reward or 0.0 for group in groups for episode in group]
        self._state.worst_reward = min(self._state.worst_reward, *rewards)
        return [self._mean_reward(group) for group in groups]

    def _mean_reward(self, group: Group) -> float:
        """A lost episode counts as the worst, or a prompt could win by breaking the agent on hard tasks."""
        if all(episode.error for episode in group):
            return _WORST_SCORE
        return fmean(self._state.worst_reward if episode.reward is None else episode.reward for episode in group)

    def _play(self, prompt: str, split: Split, tasks: int, seed: str) -> list[EpisodeRecord]:
        self._use(prompt)
        return self.context.play_greedily(split, tasks, seed)

    def _use(self, prompt: str) -> None:
        config = self.config.model_copy(update=self._settings(prompt))
        self.context.mixture.set_prompts(config.system_prompt, config.resources or {})

    def _settings(self, prompt: str) -> dict[str, Any]:
        """The settings of the run config that put the prompt in place."""
        if self._resource:
            return {"resources": (self.config.resources or {}) | {self._resource: prompt}}
        return {_SYSTEM_PROMPT: prompt or None}


def _resource_to_improve(context: RunContext) -> str | None:
    """None for the system prompt."""
    wanted = context.config.apo_resource
    texts = [name for name, value in context.mixture.resources.items() if isinstance(value, str)]
    if wanted in texts:
        return wanted
    if wanted is None and len(texts) == 1:
        return texts[0]
    if wanted == _SYSTEM_PROMPT or not (wanted or texts):
        return None
    raise Invalid(f"apo_resource: name the prompt to improve, which is one of {', '.join([*texts, _SYSTEM_PROMPT])}.")
