"""Playing environments without a model."""

from contextlib import closing

from evomesh.core.messages import text_message, tool_call_message
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
from evomesh.envs.catalog import Catalog
from evomesh.rollout.mixture import EnvironmentMixture


def served(name, server, geometry=None, **recipe):
    """The course of an environment that the operator has mapped to a server."""
    gym = Catalog(Settings(EVOMESH_ENV_SERVERS={name: server})).load(name)
    return closing(EnvironmentMixture({name: gym}, RunConfig(**recipe), geometry))


def uploaded(text, corpus=(), plugins=None, **options):
    reading = read_tasks(text.encode(), TaskFileOptions(**options), searched=bool(corpus))
    return Catalog(Settings(EVOMESH_PLUGINS=plugins)).load("mine", reading.task_set(corpus)[0])


def reply(action):
    """A text, or a tool's name with its arguments."""
    return (
        text_message("assistant", action)
        if isinstance(action, str)
        else tool_call_message([{"name": action[0], "arguments": action[1]}])
    )


def play(course, *actions, task=None):
    name, drawn = course.draw("train", 1, "seed")[0]
    return course.perform([(name, task or drawn, list(map(reply, actions)))])[0]


def heard(transcript):
    """What the environment said after its prompt."""
    return [one["content"] for one in transcript.messages[transcript.prompt_length :] if one["role"] != "assistant"]
