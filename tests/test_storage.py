import gzip
import io
from importlib import import_module
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from evomesh.errors import Invalid
from evomesh.messaging.mailbox import Mailbox
from evomesh.storage.artifacts import Artifacts
from evomesh.trajectories.shards import unpack


def migrated(service, home):
    package = import_module(service.replace("-", "_"))
    mailbox = Mailbox(service, home, bare=False, on_outgoing=print)
    mailbox.migrate(Path(package.__file__).parent / "migrations")
    return mailbox


@pytest.mark.parametrize("service", ["rl-coordinator", "hf-publisher", "evo-controller"])
async def test_migrations_make_the_tables_that_the_code_uses(service, tmp_path):
    migrated(service, tmp_path)
    mailbox = migrated(service, tmp_path)
    expected = [mailbox.tables.metadata, import_module(f"{service.replace('-', '_')}.tables").metadata]
    changes = await mailbox.database.run(lambda sql: compare_metadata(MigrationContext.configure(sql), expected))
    prefix = service.partition("-")[2]
    assert sorted(change[1].name for change in changes) == [f"{prefix}_mailbox_version", f"{prefix}_version"]


async def test_a_newer_database_is_refused(tmp_path):
    mailbox = migrated("hf-publisher", tmp_path)
    await mailbox.database.run(lambda sql: sql.exec_driver_sql("UPDATE publisher_version SET version_num = '99'"))
    with pytest.raises(Invalid, match="newer evomesh"):
        migrated("hf-publisher", tmp_path)


def test_newer_trajectories_are_refused():
    with pytest.raises(Invalid, match="newer evomesh"):
        list(unpack(io.BytesIO(gzip.compress(b'{"format": 99}\n'))))


@pytest.mark.parametrize("key", ["../x", "/etc/passwd", "a/../../x", "a//b", "", "a/*"])
def test_a_key_stays_inside_the_store(tmp_path, key):
    with pytest.raises(Invalid, match="no key"):
        Artifacts(tmp_path).write(key, b"")


@pytest.mark.parametrize("home", ["plain", "a [1]", "50% *?", "é::x"])
def test_the_store_works_under_any_folder_name(tmp_path, home):
    store = Artifacts(tmp_path / home)
    with store.writing("a/b") as folder:
        for name in ("one", "two", ".DS_Store", "one (copy)"):
            (folder / name).write_text(name)
    store.write("a/c", b"3")
    assert (store.names("a/b"), store.read("a/b/two")) == (["one", "two"], b"two")
    with store.reading("a/b") as folder:
        assert (folder / "one").read_text() == "one"
    store.delete("a/b")
    store.delete("a/b")
    assert store.names("a") == ["c"]
