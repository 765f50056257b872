"""The registry of file formats, and what works without pyarrow."""

import io
import json
import subprocess
import sys

import pyarrow.parquet
import pytest

from evomesh.core.errors import Invalid
from evomesh.data.formats import FORMATS, FileFormat, read_rows
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
from tests.support.episodes import chat, read


def read_framed(file, max_bytes):
    _, *lines = file.read().splitlines()
    for number, line in enumerate(lines, 1):
        yield f"frame {number}", json.loads(line)


def test_one_entry_adds_a_format_to_task_files_and_imports(monkeypatch):
    monkeypatch.setitem(FORMATS, "framed", FileFormat(magic=b"FRAMED", read=read_framed))
    data = b"FRAMED\n" + json.dumps(chat("Sky?", "Blue")).encode()

    [task] = read_tasks(data, TaskFileOptions()).rows
    assert task.answer == "Blue"
    [trajectory] = read(data)
    assert trajectory.final_output == "Blue"


def test_without_pyarrow_a_parquet_file_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(Invalid, match="Reading a Parquet file needs the `server` extra"):
        read_tasks(b"PAR1", TaskFileOptions())
    with pytest.raises(Invalid, match="Reading a Parquet file needs the `server` extra"):
        read(b"PAR1")


def test_text_files_and_the_catalog_load_no_optional_package():
    code = r"""
import sys
import evomesh.envs.catalog, evomesh.data.trajectories.export_forms, evomesh.data.trajectories.importing
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
for data in (b"q,a\nx,\\sqrt{2}", b'{"q": "x", "a": 1}', b'[{"q": "x", "a": 1}]'):
    read_tasks(data, TaskFileOptions())
print(sys.modules.keys() & {"pyarrow", "math_verify", "sympy", "websockets"})
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "set()"


def test_a_parquet_column_of_float32_has_the_numbers_that_were_written():
    numbers = pyarrow.array([0.1, 2.5e-7, 16777216.0, None], pyarrow.float32())
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"answer": numbers}), file)
    file.seek(0)
    assert [row["answer"] for _, row in read_rows(file)] == [0.1, 2.5e-7, 16777216.0, None]
