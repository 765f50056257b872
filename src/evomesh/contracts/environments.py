"""Which environments and scorers there are, and the replies to uploads of tasks."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from evomesh.contracts.events.topics import WORKERS
from evomesh.contracts.method import Method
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
    """What a file without answers does not show of how the tasks' prompts were made."""

    prompt_column: list[str] | None = None  # as the user gave them
    choices_column: list[str] | None = None
    labels_choices: bool = True
    schema_column: str | None = None
    other_columns: list[str] = []  # that went into the prompts, beside the question


class TaskForm(BaseModel):
    prompt_form: PromptForm | None = None
    json_schema: dict[str, Any] | None = None


class UploadedCorpus(BaseModel):
    corpus: str = Field(description="Pass it as `corpus` when uploading tasks.")
    documents: int
    notes: list[str] = Field(description="How the file was read.")


GET_CATALOG = Method[StrictModel, CatalogListing](WORKERS, "offer")
