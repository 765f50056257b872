"""Uploaded tasks, as the artifact store holds them. A file is named by its content, and never changes."""

import gzip
import hashlib
import json
import re
import unicodedata
import zlib
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from evomesh.contracts.environments import PromptForm
from evomesh.contracts.rollouts import AgentSpec
from evomesh.core.errors import Damaged, Invalid
from evomesh.core.hashing import digest
from evomesh.core.messages import SYSTEM_ROLES, Message, text_message
from evomesh.core.tasks import Split, Task
from evomesh.data.splits import TaskSplits

_FORMAT_VERSION = 1

JsonSchema = dict[str, Any]
JSON_SCHEMA = "json_schema"  # a task's schema is under this key


def _is_none(value: object) -> bool:
    return value is None


class TaskRow(BaseModel):
    prompt: str | list[Message]
    answer: Any  # a text, a list of texts of which any is right, or an object
    split: Split | None = None
    sources: list[str] = []  # the titles of the documents that it takes to answer
    more: dict[str, Any] = {}  # the other columns, for a plug-in scorer
    json_schema: JsonSchema | None = Field(default=None, exclude_if=_is_none)  # that a reply must fit

    @property
    def id(self) -> str:
        """One prompt with two schemas is two tasks."""
        return digest(self.prompt, self.json_schema) if self.json_schema else digest(self.prompt)

    @property
    def messages(self) -> list[Message]:
        return [text_message("user", self.prompt)] if isinstance(self.prompt, str) else self.prompt

    @staticmethod
    def messages_of(task: dict[str, Any]) -> list[Message]:
        return TaskRow(prompt=task["prompt"], answer=None).messages

    def task(self) -> Task:
        data = self.more | {"prompt": self.prompt, "answer": self.answer}
        if self.sources:
            data["sources"] = self.sources
        return Task(self.id, data)

    def texts(self) -> list[str]:
        """The texts of its messages, without the system message."""
        return [str(message["content"]) for message in self.messages if message["role"] not in SYSTEM_ROLES]

    def content(self) -> str:
        """What copies of a question share, whatever their case, spacing, closing mark and system message."""
        text = unicodedata.normalize("NFKC", "\0".join(self.texts())).casefold()
        return re.sub(r"\s+", "", text).rstrip(".?!:。")


class Document(BaseModel):
    title: str
    text: str


class _Stored(BaseModel):
    format: Literal[1] = 1

    def pack(self) -> tuple[str, bytes]:
        """The content's digest, and the bytes to store."""
        data = self.model_dump_json().encode()
        return hashlib.sha256(data).hexdigest()[:32], gzip.compress(data, compresslevel=4, mtime=0)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        try:
            document = json.loads(gzip.decompress(data))
        except (gzip.BadGzipFile, EOFError, zlib.error, ValueError) as error:
            raise Damaged("The stored file of the uploaded tasks is damaged. Upload them again.") from error
        if document["format"] > _FORMAT_VERSION:
            raise Invalid(f"These tasks have format {document['format']}, from a newer evomesh. Upgrade to read them.")
        return cls.model_validate(document)


class Corpus(_Stored):
    documents: list[Document]


class TaskSet(_Stored):
    scorer: str
    rows: list[TaskRow]  # no two with one id
    corpus: list[Document] = []
    agent: AgentSpec | None = None  # the agent whose runners play these tasks
    verbatim: bool = False  # each row has its task under `more`, and that task's JSON for a prompt
    free_text: bool = False  # no scorer was named, and none suits the answers
    json_schema: JsonSchema | None = Field(default=None, exclude_if=_is_none)  # for all rows
    prompt_form: PromptForm | None = Field(default=None, exclude_if=_is_none)

    @cached_property
    def has_schemas(self) -> bool:
        return bool(self.json_schema) or any(row.json_schema for row in self.rows)

    def task(self, index: int) -> Task:
        row = self.rows[index]
        task = row.task()
        if self.has_schemas:
            task.data[JSON_SCHEMA] = row.json_schema or self.json_schema
        return task

    def splits(self) -> TaskSplits[int]:
        tasks = ((index, row.content(), row.split) for index, row in enumerate(self.rows))
        return TaskSplits(tasks, answer_of=lambda index: repr(self.rows[index].answer))
