"""Playing environments without a model."""

from contextlib import closing

from evomesh.core.messages import text_message, tool_call_message
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
from evomesh.envs.catalog import Catalog
from evomesh.rollout.mixture import EnvironmentMixture


def served(name, server, geometry=None, **settings):
    """A mixture of one environment that the operator has mapped to a server."""
    source = Catalog(Settings(EVOMESH_ENV_SERVERS={name: server})).load(name)
    return closing(EnvironmentMixture({name: source}, RunConfig(**settings), geometry))


def uploaded(text, corpus=(), plugins=None, **options):
    reading = read_tasks(text.encode(), TaskFileOptions(**options), searched=bool(corpus))
    return Catalog(Settings(EVOMESH_PLUGINS=plugins)).load("mine", reading.task_set(corpus)[0])


def reply(action):
    """A text, or a tool's name with its arguments."""
    if isinstance(action, str):
        return text_message("assistant", action)
    name, arguments = action
    return tool_call_message([{"name": name, "arguments": arguments}])


def play(mixture, *actions, task=None):
    name, drawn = mixture.draw("train", 1, "seed")[0]
    return mixture.replay([(name, task or drawn, list(map(reply, actions)))])[0]


def heard(episode):
    """What the environment said after its prompt."""
    played = episode.messages[episode.prompt_length :]
    return [message["content"] for message in played if message["role"] != "assistant"]
