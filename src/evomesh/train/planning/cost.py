"""What a run costs, counted in forward passes of one token, and how long that takes."""

from dataclasses import dataclass

from evomesh.core.run_config import RunConfig
from evomesh.model.profile import ModelProfile
from evomesh.train.planning.profiles import EpisodeSize

# Relative to a token of a prompt. Measured on two CPU cores, with the default model.
_SAMPLED_TOKEN_COST = 2.2
_TRAINED_TOKEN_COST = {"lora": 2.4, "all": 3.6}
_SHARE_OF_PEAK_FLOPS = 0.45
_STARTUP_SECONDS = 10
_CONCURRENT_EPISODES = 64  # which compute their shared prefix once
_SHORT_REPLY_TOKENS = 64  # a model is expected to use up a limit as low as this


@dataclass(frozen=True)
class Costs:
    episode: EpisodeSize
    max_new_tokens: int
    reasons: bool  # the model reasons before it replies
    tune: str

    def imitating(self, episodes: float, batch_size: int) -> float:
        tokens = self.episode.shared / batch_size + self.episode.prompt + self._reply_tokens(imitated=True)
        return episodes * tokens * _TRAINED_TOKEN_COST[self.tune]

    def playing(self, tasks: float, *, imitated: bool, samples: int = 1) -> float:
        """`imitated` says whether the model has imitated the tasks' solutions by then."""
        concurrent = min(max(tasks, 1), _CONCURRENT_EPISODES)
        prompt_tokens = self.episode.shared / concurrent + self.episode.prompt
        return tasks * (prompt_tokens + samples * self._reply_tokens(imitated) * _SAMPLED_TOKEN_COST)

    def rl_step(self, config: RunConfig) -> float:
        imitated = bool(config.warm_start)
        sampling = self.playing(config.batch_size, imitated=imitated, samples=config.group_size)
        tokens_per_task = self.episode.prompt + config.group_size * self._reply_tokens(imitated)
        tokens = self.episode.shared + config.batch_size * tokens_per_task
        # Halved, because the update reuses the sampler's forward pass, and skips episodes without an advantage.
        return sampling + config.passes * tokens * _TRAINED_TOKEN_COST[self.tune] / 2

    def _reply_tokens(self, imitated: bool) -> float:
        """A model that has imitated the solutions is as brief as they are. Any other is assumed to write more."""
        solution_tokens = self.episode.reply
        if solution_tokens and imitated and not self.reasons:
            return solution_tokens
        limit = self.max_new_tokens * self.episode.turns
        uses_whole_limit = self.max_new_tokens <= _SHORT_REPLY_TOKENS and self.episode.turns == 1
        expected = limit if uses_whole_limit else limit / 3
        return max(solution_tokens or 0, expected)


def seconds_for(cost: float, model: ModelProfile) -> float:
    operations = cost * 2 * model.parameters
    return _STARTUP_SECONDS + operations / (model.flops * _SHARE_OF_PEAK_FLOPS)


def duration_text(seconds: float) -> str:
    minutes = seconds / 60
    hours = minutes / 60
    if seconds < 90:
        return "about a minute"
    if minutes < 15:
        return f"about {round(minutes)} minutes"
    if minutes < 100:
        return f"about {5 * round(minutes / 5)} minutes"
    if hours < 48:
        return f"about {hours:.0f} hours"
    return f"about {hours / 24:,.0f} days"
