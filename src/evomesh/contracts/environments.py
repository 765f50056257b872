"""Which environments and scorers there are, and the replies to uploads of tasks."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from evomesh.contracts.events.topics import WORKERS
from evomesh.contracts.method import Method
from evomesh.contracts.omitted import OmittedIfNone
from evomesh.core.tasks import Split
from evomesh.core.validation import StrictModel


class CatalogEntry(BaseModel):
    name: str
    kind: Literal["built-in", "plug-in", "server", "tasks", "agent", "import"]
    description: str


class CatalogListing(BaseModel):
    """The environments and scorers that one machine has."""

    environments: list[CatalogEntry]
    scorers: list[str]


class EnvironmentList(CatalogListing):
    """A worker's environments and scorers, followed by the uploaded tasks, the agents and the imports."""

    worker_answered: bool


class StoredTasks(BaseModel):
    """The tasks that a name now stands for."""

    name: str
    version: str = Field(description="A digest of the tasks, for `task_versions`.")
    scorer: str
    sizes: dict[Split, int]
    documents: int
    replaced: bool = Field(description="Whether the name stood for other tasks before.")


class UploadedTasks(StoredTasks):
    notes: list[str] = Field(description="How the files were read.")


class PromptForm(BaseModel):
    """How the tasks' prompts were made from their file, so that a file without answers can get the same."""

    columns: list[str]
    question: str
    are_named: bool  # by the user, and not found by their names
    choices_column: list[str]
    labels_choices: bool
    schema_column: OmittedIfNone[str] = None
    system_column: str | None
    system_message: str | None  # if all tasks have the same


class TaskForm(BaseModel):
    prompt_form: PromptForm | None = None  # None for an agent's own tasks, and for those of an earlier version
    json_schema: dict[str, Any] | None = None
    is_single_turn: bool = False  # the model got each prompt as it is, and not through an agent or a search


class UploadedCorpus(BaseModel):
    corpus: str = Field(description="Pass it as `corpus` when uploading tasks.")
    documents: int
    notes: list[str] = Field(description="How the file was read.")


GET_CATALOG = Method[StrictModel, CatalogListing](WORKERS, "catalog")
