"""Uploaded tasks, corpora and agents. A name points to its latest file; a run keeps the file it was accepted with."""

from collections.abc import Collection, Mapping, Sequence
from typing import get_args

from sqlalchemy import Connection, delete, func, insert, select

from evomesh.contracts.environments import CatalogEntry, StoredTasks, TaskForm, UploadedCorpus, UploadedTasks
from evomesh.core.clock import now
from evomesh.core.errors import Conflict, Invalid, NotFound
from evomesh.core.names import is_name
from evomesh.core.tasks import Split
from evomesh.data.task_files.documents import check_sources, read_documents
from evomesh.data.task_files.for_agents import read_agent_tasks
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
from evomesh.data.task_files.sources import Source
from evomesh.data.task_files.task_set import Corpus, TaskSet
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.database import Database
from evomesh.infra.storage.rows import all_rows, first_row
from evomesh.scorers import NO_SCORER
from rl_coordinator.tables import TaskSetRow, task_sets, trajectories


def latest_files(sql: Connection, names: Collection[str]) -> dict[str, str]:
    """The file of each of these environments that is a set of uploaded tasks."""
    query = select(task_sets.c.name, task_sets.c.key).where(task_sets.c.name.in_(names))
    return dict(sql.execute(query).all())


def key_of(version: str) -> str:
    return f"tasks/{version}.json.gz"


def version_of(key: str) -> str:
    return key.removeprefix("tasks/").partition(".")[0]


def require_versions(sql: Connection, artifacts: Artifacts, versions: Mapping[str, str]) -> None:
    latest = latest_files(sql, versions)
    for name, version in versions.items():
        if latest.get(name) != key_of(version) and not artifacts.exists(key_of(version)):
            raise Invalid(f"task_versions: this mesh lacks that version of {name}. Give its file with --tasks")


def agents_among(sql: Connection, names: Collection[str]) -> list[str]:
    query = select(task_sets.c.name).where(task_sets.c.name.in_(names), task_sets.c.agent.is_not(None))
    return list(sql.scalars(query))


class TaskSets:
    """Every method blocks, so call it in a thread."""

    def __init__(self, database: Database, artifacts: Artifacts) -> None:
        self._database = database
        self._artifacts = artifacts

    def add_corpus(self, data: bytes, encoding: str | None) -> UploadedCorpus:
        documents, notes = read_documents(data, encoding)
        digest, packed = Corpus(documents=documents).pack()
        self._artifacts.write(_corpus_key(digest), packed)
        return UploadedCorpus(corpus=digest, documents=len(documents), notes=notes)

    def upload(self, name: str, files: Sequence[Source], options: TaskFileOptions, corpus: str | None) -> UploadedTasks:
        """Tasks that are uploaded under an agent's name become that agent's tasks."""
        previous = self._find(name)
        agent = previous.agent if previous else None
        if agent and corpus:
            raise Invalid(f"corpus: {name} is an agent, which brings its own tools")
        if options.scorer == NO_SCORER and not agent:
            raise Invalid(f"scorer: none is for agents, and no runner of {name} has started yet")

        reading = read_agent_tasks(files, options) if agent else read_tasks(files, options, searched=bool(corpus))
        documents = []
        if corpus:
            documents = self._read_corpus(corpus).documents
            check_sources(reading.rows, documents)
        tasks, notes = reading.task_set(documents)
        tasks.agent = agent
        stored = self._store(name, tasks, previous)
        return UploadedTasks(**dict(stored), notes=notes)

    def register_agent(self, name: str, tasks: TaskSet) -> StoredTasks:
        """If the runner brings no tasks, the agent keeps the tasks that it has."""
        previous = self._find(name)
        if previous and not previous.agent:
            raise Conflict(f"Uploaded tasks are named {name!r}. Give the agent another name, with --name.")
        if previous and not tasks.rows:
            previous_tasks = TaskSet.unpack(self._artifacts.read(previous.key))
            tasks = previous_tasks.model_copy(update={"agent": tasks.agent})
        return self._store(name, tasks, previous)

    def file(self, name: str) -> bytes:
        row = self._find(name)
        if row is None:
            raise NotFound(f"No tasks were uploaded as {name!r}.")
        return self._artifacts.read(row.key)

    def form(self, version: str) -> TaskForm:
        if not self._artifacts.exists(key_of(version)):
            raise NotFound("The file of these tasks was deleted.")
        tasks = TaskSet.unpack(self._artifacts.read(key_of(version)))
        return TaskForm(
            prompt_form=tasks.prompt_form,
            json_schema=tasks.json_schema,
            is_single_turn=not (tasks.agent or tasks.corpus),
        )

    def entries(self) -> list[CatalogEntry]:
        rows = self._database.wait(lambda sql: all_rows(sql, TaskSetRow, select(task_sets).order_by(task_sets.c.name)))
        return [
            CatalogEntry(name=row.name, kind="agent" if row.agent else "tasks", description=_describe(row))
            for row in rows
        ]

    def imports(self) -> list[CatalogEntry]:
        """Those that have a run id, by which a run can name them."""
        is_imported = (trajectories.c.shard > "imports/") & (trajectories.c.shard < "imports0")  # "0" follows "/"
        run_id = trajectories.c.run_id
        query = select(run_id, func.count()).where(is_imported, run_id.is_not(None)).group_by(run_id).order_by(run_id)
        return [
            CatalogEntry(name=name, kind="import", description=f"{episodes:,} imported episodes")
            for name, episodes in self._database.wait(lambda sql: sql.execute(query).all())
            if is_name(name)
        ]

    def _find(self, name: str) -> TaskSetRow | None:
        return self._database.wait(lambda sql: first_row(sql, TaskSetRow, select(task_sets).filter_by(name=name)))

    def _read_corpus(self, digest: str) -> Corpus:
        key = _corpus_key(digest[:32])
        if not (digest.isalnum() and digest.isascii() and self._artifacts.exists(key)):
            raise Invalid("corpus: must be what POST /agentgym/corpora answered")
        return Corpus.unpack(self._artifacts.read(key))

    def _store(self, name: str, tasks: TaskSet, previous: TaskSetRow | None) -> StoredTasks:
        sizes = tasks.splits().sizes() if tasks.rows else dict.fromkeys(get_args(Split), 0)
        documents = len(tasks.corpus)
        digest, packed = tasks.pack()
        key = key_of(digest)
        self._artifacts.write(key, packed)

        def replace_row(sql: Connection) -> None:
            sql.execute(delete(task_sets).filter_by(name=name))
            row = insert(task_sets).values(
                name=name,
                key=key,
                scorer=tasks.scorer,
                sizes=sizes,
                documents=documents,
                agent=tasks.agent,
                updated_at=now(),
            )
            sql.execute(row)

        self._database.wait(replace_row)
        replaced = previous is not None and previous.key != key and any(previous.sizes.values())
        return StoredTasks(
            name=name, version=digest, scorer=tasks.scorer, sizes=sizes, documents=documents, replaced=replaced
        )


def _corpus_key(digest: str) -> str:
    return f"corpora/{digest}.json.gz"


def _describe(row: TaskSetRow) -> str:
    scoring = "rewarded by the agent" if row.scorer == NO_SCORER else f"scored by {row.scorer}"
    if row.scorer == NO_SCORER and not row.agent:
        scoring = "without answers, for a judge"
    description = f"{sum(row.sizes.values()):,} tasks, {scoring}"
    if row.documents:
        description += f", over {row.documents:,} documents"
    if row.agent:
        description = f"{row.agent.description} {description}".strip()
    return description
