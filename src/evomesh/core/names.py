"""Patterns for the names in a request. No name can be a file path."""

import re
from types import MappingProxyType
from typing import Annotated

from pydantic import Field, StringConstraints

_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
_NAME = f"^{_WORD}$"
_RUN_ID = r"^[A-Za-z0-9_-]{1,100}$"
_POPULATION_ID = r"^[A-Za-z0-9_-]{1,80}$"  # its runs' ids begin with it
_MODEL = f"^{_WORD}(/{_WORD})?$"
_KEY = f"^{_WORD}(/{_WORD})*$"
_COMMIT = r"^[0-9a-f]{40}$"
_TASK_VERSION = r"^[0-9a-f]{32}$"
_CALL_ID = r"^(chatcmpl-|resp_)[0-9a-f]{32}$"

PATTERN_DESCRIPTIONS = MappingProxyType(
    {
        _NAME: "up to 96 ASCII letters, digits, `_`, `.` and `-`",
        _RUN_ID: "1 to 100 ASCII letters, digits, `_` and `-`",
        _POPULATION_ID: "1 to 80 ASCII letters, digits, `_` and `-`",
        _MODEL: "a name on the Hugging Face Hub, such as org/model, or a folder's alias in EVOMESH_MODEL_ALIASES",
        _KEY: "a key inside the artifact store",
        _COMMIT: "a commit on the Hub, of 40 hexadecimal digits",
        _TASK_VERSION: "a version of uploaded tasks, of 32 hexadecimal digits",
        _CALL_ID: "the `id` of one of this mesh's replies, which begins with `chatcmpl-` or `resp_`",
    }
)

Name = Annotated[str, StringConstraints(pattern=_NAME)]
RunId = Annotated[str, StringConstraints(pattern=_RUN_ID), Field(description=f"{PATTERN_DESCRIPTIONS[_RUN_ID]}.")]
PopulationId = Annotated[str, StringConstraints(pattern=_POPULATION_ID)]
Commit = Annotated[str, StringConstraints(pattern=_COMMIT)]
TaskVersion = Annotated[str, StringConstraints(pattern=_TASK_VERSION)]
CallId = Annotated[str, StringConstraints(pattern=_CALL_ID)]
EnvironmentName = Annotated[Name, Field(description="An environment that the workers have, or uploaded tasks.")]
ModelName = Annotated[
    str,
    StringConstraints(pattern=_MODEL),
    Field(description="A model on the Hugging Face Hub, or the operator's alias for a local one. Never a path."),
]
ArtifactKey = Annotated[
    str, StringConstraints(pattern=_KEY, max_length=500), Field(description="A key inside the artifact store.")
]


def is_name(text: str) -> bool:
    return bool(re.fullmatch(_WORD, text))


def is_run_id(text: str) -> bool:
    return bool(re.fullmatch(_RUN_ID, text))
