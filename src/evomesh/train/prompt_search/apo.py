"""Automatic prompt optimisation: a beam search over one prompt, in which a critic writes each round's candidates."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from evomesh.core.completions import ChatRequest, Completion
from evomesh.core.errors import Invalid
from evomesh.core.run_config import RunConfig
from evomesh.core.tasks import Split
from evomesh.core.text import shorten
from evomesh.core.validation import validate
from evomesh.model.policy import Policy
from evomesh.rollout.batcher import Manner
from evomesh.rollout.rollout import Rollout
from evomesh.train.baseline import Baseline
from evomesh.train.context import RunContext
from evomesh.train.prompt_search import critic
from evomesh.train.prompt_search.templates import flaw

log = logging.getLogger(__name__)

_FORMAT, _SYSTEM = 1, "system_prompt"
_CRITIQUE_TOKENS, _CRITIC_TEMPERATURE = 200, 0.7


class _Search(BaseModel):
    format: int = _FORMAT
    beam: list[str]
    best: str
    best_score: float | None = None  # on the whole validation set
    worst_reward: float = 0.0  # so far


class Apo(Baseline):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._name = _target(context)  # of a resource, or None for the system prompt
        self._seed = context.course.resources[self._name] if self._name else context.recipe.system_prompt or ""
        self._search = _Search(beam=[self._seed], best=self._seed)
        self.has_weights = isinstance(context.player, Policy) and context.player.inherits

    @property
    def prompting(self) -> dict[str, Any]:
        return self._settings(self._search.best)

    def step(self, number: int) -> tuple[list[Rollout], dict[str, float]]:
        recipe, search, started = self.context.recipe, self._search, time.monotonic()
        seed = f"{recipe.seed}/{number}"
        if search.best_score is None:
            search.best_score = self._scores([search.best], "validation", recipe.eval_tasks)[0]

        parents = [parent for parent in search.beam for _ in range(recipe.branches)]
        played = [self._play(parent, "train", f"{seed}/{n}", recipe.batch_size) for n, parent in enumerate(parents)]
        rollouts = self.context.checked([rollout for batch in played for rollout in batch])
        children = self._children(parents, played, seed)

        candidates = list(dict.fromkeys([*search.beam, *children]))
        scores = self._scores(candidates, "validation", recipe.validation_batch)
        ranked = sorted(range(len(candidates)), key=lambda index: -scores[index])  # in a tie, the older one stays
        search.beam = [candidates[index] for index in ranked[: recipe.beam_width]]
        if search.beam[0] != search.best:
            (score,) = self._scores(search.beam[:1], "validation", recipe.eval_tasks)
            if score > search.best_score:
                search.best, search.best_score = search.beam[0], score
                log.info("The best prompt so far, with a reward of %.3g: %r", score, shorten(search.best, 500))
        self._dress(search.best)
        counts = {"rewrites": len(parents), "rewrites_refused": len(parents) - len(children)}
        found = {"best_validation_reward": search.best_score, "seconds": time.monotonic() - started}
        return rollouts, self.context.summarize(rollouts) | counts | found

    def _children(self, parents: list[str], played: list[list[Rollout]], seed: str) -> list[str]:
        """The rewrites that can take their parents' place."""
        filled_in, warn = bool(self._name), self.context.course.warn
        critiques = self._consult(list(map(critic.for_critique, parents, played)), f"{seed}/critique", _CRITIQUE_TOKENS)
        pairs = [(parent, one.message["content"]) for parent, one in zip(parents, critiques, strict=True) if one]
        questions = [critic.for_rewrite(parent, critique, filled_in=filled_in) for parent, critique in pairs]
        children = []
        room = _CRITIQUE_TOKENS + max(len(parent.encode()) for parent in parents) // 2
        for answer in filter(None, self._consult(questions, f"{seed}/rewrite", room)):
            child = critic.rewrite_in(answer.message["content"])
            unfinished = answer.cut_off and "</prompt>" not in answer.message["content"]
            if (
                why := "it was cut off"
                if unfinished
                else flaw(child, self._seed, filled_in=filled_in) or self._misfit(child)
            ):
                log.info("A rewrite is refused, since %s: %r", why, shorten(child, 500))
                warn("Some of the critic's rewrites were refused. The first: ", f"{why}.")
            else:
                children.append(child)
        return children

    def _consult(self, questions: Sequence[ChatRequest], seed: str, tokens: int) -> list[Completion | None]:
        answers = self.context.consult(questions, seed, Manner(_CRITIC_TEMPERATURE, tokens, binds_outside=False))
        if failures := [answer for answer in answers if isinstance(answer, Exception)]:
            if len(failures) == len(answers):
                raise Invalid(f"The critic gave no answer. {failures[0]}")
            self.context.course.warn("The critic did not always answer. The first time: ", str(failures[0]))
        return [answer if isinstance(answer, Completion) else None for answer in answers]

    def _scores(self, prompts: Sequence[str], split: Split, tasks: int) -> list[float]:
        """An episode that fails counts as the worst, or a prompt could win by breaking the agent on hard tasks."""
        played = [self._play(prompt, split, split, tasks) for prompt in prompts]
        if not played[0]:
            raise Invalid("There are too few tasks to hold any out for validation, which apo ranks prompts on.")
        for prompt, batch in zip(prompts, played, strict=True):
            if prompt == self._seed:
                self.context.checked(batch)
            elif error := next((rollout.error for rollout in batch if rollout.error), None):
                self.context.course.warn("Episodes failed under a rewritten prompt. The first: ", shorten(error, 300))
        rewards = (rollout.reward or 0.0 for batch in played for rollout in batch)
        worst = self._search.worst_reward = min(self._search.worst_reward, *rewards)
        return [
            fmean(worst if rollout.reward is None else rollout.reward for rollout in batch)
            if any(not rollout.error for rollout in batch)
            else -1e300
            for batch in played
        ]

    def _play(self, prompt: str, split: Split, seed: str, tasks: int) -> list[Rollout]:
        self._dress(prompt)
        return self.context.play(split, seed, tasks)

    def _settings(self, prompt: str) -> dict[str, Any]:
        own = self.context.recipe.resources or {}
        return {"resources": own | {self._name: prompt}} if self._name else {_SYSTEM: prompt or None}

    def _misfit(self, prompt: str) -> str | None:
        try:
            validate(
                RunConfig,
                {"resources": self.context.course.resources | {self._name: prompt}}
                if self._name
                else {_SYSTEM: prompt},
            )
        except Invalid:
            return "it is too long"
        return None

    def _dress(self, prompt: str) -> None:
        recipe = self.context.recipe.model_copy(update=self._settings(prompt))
        self.context.course.dress(recipe.system_prompt, recipe.resources or {})

    def conclude(self, steps: int, *, inherited: bool) -> None:
        if self._search.best == self._seed:
            self.context.course.warn("No rewrite did better on the validation tasks, so the prompt is as it was.")

    def save(self, folder: Path) -> None:
        (folder / "search.json").write_text(self._search.model_dump_json(), "utf-8")

    def restore(self, folder: Path, *, inherited: bool = False) -> None:
        self._search = _Search.model_validate_json((folder / "search.json").read_bytes())
        if self._search.format > _FORMAT:
            raise Invalid(
                f"The checkpoint has format {self._search.format}, from a newer evomesh. Upgrade this worker."
            )
        self._dress(self._search.best)

    def export(self, folder: Path) -> None:
        assert isinstance(self.context.player, Policy)
        self.context.player.export(folder)


def _target(context: RunContext) -> str | None:
    wanted = context.recipe.apo_resource
    texts = [name for name, value in context.course.resources.items() if isinstance(value, str)]
    if wanted in texts or (wanted is None and len(texts) == 1):
        return wanted or texts[0]
    if wanted == _SYSTEM or not (wanted or texts):
        return None
    raise Invalid(f"apo_resource: name the prompt to improve, which is one of {', '.join([*texts, _SYSTEM])}.")
