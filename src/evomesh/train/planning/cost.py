"""What a run costs, counted in forward passes of one token, and how long that takes."""

from dataclasses import dataclass

from evomesh.core.run_config import RunConfig
from evomesh.model.profile import ModelProfile
from evomesh.train.planning.profiles import EpisodeSize

# Relative to a token of a prompt. Measured on two CPU cores, with the default model.
_SAMPLED_TOKEN = 2.2
_TRAINED_TOKEN = {"lora": 2.4, "all": 3.6}
_SHARE_OF_PEAK = 0.45
_START_SECONDS = 10
_SIDE_BY_SIDE = 64


@dataclass(frozen=True)
class Costs:
    episode: EpisodeSize
    max_new_tokens: int
    reasons: bool
    tune: str

    def imitating(self, episodes: float, batch_size: int) -> float:
        tokens = self.episode.shared / batch_size + self.episode.prompt + self._reply(imitated=True)
        return episodes * tokens * _TRAINED_TOKEN[self.tune]

    def playing(self, tasks: float, *, imitated: bool, samples: int = 1) -> float:
        prompt = self.episode.shared / min(max(tasks, 1), _SIDE_BY_SIDE) + self.episode.prompt
        return tasks * (prompt + samples * self._reply(imitated) * _SAMPLED_TOKEN)

    def rl_step(self, recipe: RunConfig) -> float:
        imitated = bool(recipe.warm_start)
        sampling = self.playing(recipe.batch_size, imitated=imitated, samples=recipe.group_size)
        tokens = self.episode.shared + recipe.batch_size * (
            self.episode.prompt + recipe.group_size * self._reply(imitated)
        )
        # The update reuses the sampler's forward pass, and skips episodes without an advantage.
        return sampling + recipe.passes * tokens * _TRAINED_TOKEN[self.tune] / 2

    def _reply(self, imitated: bool) -> float:
        """A model that has imitated the solutions is as brief as they are. Any other is taken to talk more."""
        known = self.episode.reply
        if known and imitated and not self.reasons:
            return known
        room = self.max_new_tokens * self.episode.turns
        return max(known or 0, room if self.max_new_tokens <= _SIDE_BY_SIDE and self.episode.turns == 1 else room / 3)


def seconds_for(cost: float, model: ModelProfile) -> float:
    return _START_SECONDS + cost * 2 * model.parameters / (model.flops * _SHARE_OF_PEAK)


def in_words(seconds: float) -> str:
    if seconds < 90:
        return "about a minute"
    minutes = seconds / 60
    if minutes < 100:
        return f"about {round(minutes) if minutes < 15 else 5 * round(minutes / 5)} minutes"
    hours = minutes / 60
    return f"about {hours:.0f} hours" if hours < 48 else f"about {hours / 24:,.0f} days"
