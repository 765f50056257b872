"""Rows as other programs write them, and getting them in and out of a mesh."""

import io
import json
from pathlib import Path
from tempfile import mkdtemp
from urllib.parse import urlsplit
from urllib.request import url2pathname

from datasets import load_dataset

from evomesh.data.trajectories.importing import ImportOptions, read_trajectories


def tool(name, **properties):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(name, arguments, **more):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call], **more}


def chat(question, answer, **more):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **more}


YOUTU = [
    {
        "task_id": 7,
        "query": "Höhe des Säntis?",
        "trace_id": "t-1",
        "system_prompt": "Use the atlas.",
        "tools": [tool("atlas", peak="string")],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Höhe des Säntis?"}]},
            calling("atlas", '{"peak": "Säntis"}', reasoning="The atlas knows."),
            {"role": "tool", "tool_call_id": "c1", "content": "2502"},
            {"role": "assistant", "content": "2502 m 🏔"},
        ],
        "final_output": "2502 m 🏔",
        "elapsed": 1.5,
    },
    {"task_id": 8, "query": "富士山は?", "error": "Timed out.", "elapsed": 30.0},
]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode(errors="backslashreplace")


def read(data, **labels):
    return list(read_trajectories(io.BytesIO(data), ImportOptions(**labels)))


async def upload(mesh, rows, **labels):
    body = rows if isinstance(rows, bytes) else jsonl(rows)
    return (await mesh.coordinator.http.post("/agentgym/trajectories/import", content=body, params=labels)).json()


async def export(mesh, **query):
    response = (await mesh.coordinator.http.get("/agentgym/trajectories/export", params=query)).raise_for_status()
    return response.content if "format" in query else [json.loads(line) for line in response.content.splitlines()]


async def publish(mesh, name, ids=None, **query):
    return await mesh.coordinator.http.post(
        "/agentgym/dataset/publish", params={"dataset_name": name, **query}, json=ids
    )


def folder(url):
    return Path(url2pathname(urlsplit(url).path))


def files_in(url):
    return {
        path.relative_to(folder(url)).as_posix(): path.read_bytes() for path in folder(url).rglob("*") if path.is_file()
    }


def load(files):
    """From a copy: datasets reads a path as a pattern, and the tests' home has an awkward name."""
    copy = Path(mkdtemp(dir=".")).absolute()
    for name, data in files.items():
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_bytes(data)
    return load_dataset(str(copy), cache_dir=f"{copy}-cache")
