"""Uploaded tasks, corpora and agents. A name points to its latest file; a run keeps the one it was accepted with."""

from collections.abc import Collection, Sequence
from typing import Any, get_args

from sqlalchemy import Connection, Row, delete, insert, select

from evomesh.contracts.rollouts import AgentSpec
from evomesh.core.clock import now
from evomesh.core.errors import Conflict, Invalid, NotFound
from evomesh.core.tasks import Split
from evomesh.data.task_files.documents import check_sources, read_documents
from evomesh.data.task_files.for_agents import read_agent_tasks
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
from evomesh.data.task_files.sources import Source
from evomesh.data.task_files.task_set import Corpus, TaskSet
from evomesh.envs.catalog import CatalogEntry
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.database import Database
from evomesh.scorers import NO_SCORER
from rl_coordinator.tables import task_sets


def pinned(sql: Connection, names: Collection[str]) -> dict[str, str]:
    """For those of the environments that are uploaded tasks, their files."""
    return dict(sql.execute(select(task_sets.c.name, task_sets.c.key).where(task_sets.c.name.in_(names))).all())


def agents_among(sql: Connection, names: Collection[str]) -> list[str]:
    return list(
        sql.scalars(select(task_sets.c.name).where(task_sets.c.name.in_(names), task_sets.c.agent.is_not(None)))
    )


class TaskSets:
    """All of these block."""

    def __init__(self, database: Database, artifacts: Artifacts) -> None:
        self._database, self._artifacts = database, artifacts

    def add_corpus(self, data: bytes, encoding: str | None) -> dict[str, Any]:
        documents, notes = read_documents(data, encoding)
        digest, packed = Corpus(documents=documents).pack()
        self._artifacts.write(f"corpora/{digest}.json.gz", packed)
        return {"corpus": digest, "documents": len(documents), "notes": notes}

    def put(self, name: str, files: Sequence[Source], options: TaskFileOptions, corpus: str | None) -> dict[str, Any]:
        """Under an agent's name, they become that agent's."""
        spec, documents = (earlier := self._row(name)) and earlier.agent, []
        if spec and corpus:
            raise Invalid(f"corpus: {name} is an agent, which brings its own tools")
        if options.scorer == NO_SCORER and not spec:
            raise Invalid(f"scorer: none is for agents, and no runner of {name} has started yet")
        reading = read_agent_tasks(files, options) if spec else read_tasks(files, options, searched=bool(corpus))
        if corpus:
            if not (corpus.isalnum() and corpus.isascii() and self._artifacts.exists(f"corpora/{corpus[:32]}.json.gz")):
                raise Invalid("corpus: must be what POST /agentgym/corpora answered")
            documents = Corpus.unpack(self._artifacts.read(f"corpora/{corpus[:32]}.json.gz")).documents
            check_sources(reading.rows, documents)
        tasks, notes = reading.task_set(documents)
        tasks.agent = AgentSpec.model_validate(spec) if spec else None
        return self._store(name, tasks, earlier) | {"notes": notes}

    def register(self, name: str, declared: TaskSet) -> dict[str, Any]:
        """A runner's agent. If it brings no tasks, it keeps those that it has."""
        if (earlier := self._row(name)) and not earlier.agent:
            raise Conflict(f"Uploaded tasks are named {name!r}. Give the agent another name, with --name.")
        if earlier and not declared.rows:
            declared = TaskSet.unpack(self._artifacts.read(earlier.key)).model_copy(update={"agent": declared.agent})
        return self._store(name, declared, earlier)

    def _row(self, name: str) -> Row[Any] | None:
        return self._database.wait(lambda sql: sql.execute(select(task_sets).filter_by(name=name)).first())

    def _store(self, name: str, tasks: TaskSet, earlier: Row[Any] | None) -> dict[str, Any]:
        sizes = tasks.pool().sizes() if tasks.rows else dict.fromkeys(get_args(Split), 0)
        facts = {"name": name, "scorer": tasks.scorer, "sizes": sizes, "documents": len(tasks.corpus)}
        digest, packed = tasks.pack()
        self._artifacts.write(key := f"tasks/{digest}.json.gz", packed)

        def point(sql: Connection) -> None:
            sql.execute(delete(task_sets).filter_by(name=name))
            spec = tasks.agent and tasks.agent.model_dump()
            sql.execute(insert(task_sets).values(key=key, updated_at=now(), agent=spec, **facts))

        self._database.wait(point)
        return facts | {"replaced": bool(earlier and earlier.key != key and any(earlier.sizes.values()))}

    def file(self, name: str) -> bytes:
        if not (keys := self._database.wait(lambda sql: pinned(sql, [name]))):
            raise NotFound(f"No tasks were uploaded as {name!r}.")
        return self._artifacts.read(keys[name])

    def entries(self) -> list[CatalogEntry]:
        rows = self._database.wait(lambda sql: sql.execute(select(task_sets).order_by(task_sets.c.name)).all())
        return [
            CatalogEntry(name=row.name, kind="agent" if row.agent else "tasks", description=_describe(row))
            for row in rows
        ]


def _describe(row: Row[Any]) -> str:
    scoring = "rewarded by the agent" if row.scorer == NO_SCORER else f"scored by {row.scorer}"
    corpus = f", over {row.documents:,} documents" if row.documents else ""
    return (
        f"{row.agent['description'] if row.agent else ''} {sum(row.sizes.values()):,} tasks, {scoring}{corpus}".strip()
    )
