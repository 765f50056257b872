"""An environment that follows a script, and a model with a vocabulary of a few pieces."""

from itertools import count

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from evomesh.core.run_config import RunConfig
from evomesh.core.tasks import Task
from evomesh.envs.base import Episode, Feedback, TaskSource
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.train.algorithms import make_algorithm
from evomesh.train.context import RunContext
from evomesh.train.loop import train_step
from tests.support.models import load_policy, random_model

PIECES = ["<|unk|>", "<|start|>", "<|end|>", "\n", "hel", "lo", "hello", "</think>", "user", "assistant", "system"]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m['role'] }}\n{{ m['content'] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def piece_tokenizer(template=TEMPLATE):
    """It writes "hello" as one piece, and reads "hel" and "lo" as the same text."""
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], unk_id=0))
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )


def piece_model(folder):
    """It has room for long prompts."""
    random_model(folder, "llama", piece_tokenizer(), max_position_embeddings=4096)


class Scripted(TaskSource):
    """Episodes take the scripts in turn. A script has a reward, or an async function, for each turn."""

    max_new_tokens = 6

    def __init__(self, *scripts, observation="lo"):
        self.reward_weights = {"score": 1.0, "style": 0.0}
        self._scripts = scripts
        self._observation = observation
        self._numbers = count()

    def tasks(self, split, count, rng):
        return [Task(f"{split}-{rng.random()}", {}) for _ in range(count)]

    def episode(self, task):
        return _Episode(list(self._scripts[next(self._numbers) % len(self._scripts)]), self._observation)


class _Episode(Episode):
    def __init__(self, script, observation):
        self._script = script
        self._observation = observation

    async def reset(self):
        return [{"role": "system", "content": "hello"}, {"role": "user", "content": "lo"}]

    async def step(self, reply):
        reward = self._script.pop(0)
        reward = await reward() if callable(reward) else reward
        rewards = reward if isinstance(reward, dict) else {"score": reward}
        done = not self._script
        return Feedback(self._observation, reward=rewards, done=done, success=done and reward == 1)


class WatchedTrainer:
    """A trainer that takes one step at a time, and keeps the examples of its latest update."""

    def __init__(self, folder, environment, start=None, check_cancelled=lambda: None, **settings):
        config = RunConfig(**settings)
        sources = environment if isinstance(environment, dict) else {"toy": environment}
        policy = load_policy(folder, start, **settings)
        context = RunContext(policy, EnvironmentMixture(sources, config), config, check_cancelled=check_cancelled)
        self._trainer = make_algorithm(context)
        self.examples = []
        update = self.learner.update

        def watch(examples, *arguments):
            self.examples = examples
            return update(examples, *arguments)

        self.learner.update = watch

    def __getattr__(self, name):
        return getattr(self._trainer, name)

    def step(self, number):
        return train_step(self._trainer, number)

    def credits(self, episodes):
        """For each episode, the advantage that each of its turns was trained with."""
        given = {id(example.turn): example.advantage for example in self.examples}
        return [[given.get(id(turn)) for turn in episode.turns] for episode in episodes]

    def weights(self):
        return {name: parameter.detach().clone() for name, parameter in self.policy.parameters.items()}
