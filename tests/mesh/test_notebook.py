"""The example notebook, as Jupyter runs it. Only the model is changed."""

import json
import shutil
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from tests.support.broker import ROOT


def test_the_notebook_starts_a_mesh_trains_plots_chats_and_stops_it(novice, nats_server, monkeypatch):
    monkeypatch.setenv("EVOMESH_MODEL_ALIASES", json.dumps({"tiny": str(novice)}))
    monkeypatch.setenv("AGENTGYM_BASE_MODEL", "tiny")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name in ("tickets.csv", "new-tickets.csv"):
        shutil.copy(ROOT / "examples" / name, name)
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    # The notebook's own cell then gets this mesh, which must outlive its thread.
    first = "import threading, evomesh\nt = threading.Thread(target=evomesh.Client.local)\nt.start()\nt.join()"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(first))
    last = "import psutil\nassert not psutil.Process().children(), psutil.Process().children()"
    notebook.cells.append(nbformat.v4.new_code_cell(last))

    NotebookClient(notebook, timeout=280).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "The plan:" in printed
    assert "TqdmWarning" not in printed
    assert "━" in printed
    assert "From 0% to " in printed
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert any("team" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert Path(".evomesh/logs/up.log").read_text().count("evomesh is up") == 1
