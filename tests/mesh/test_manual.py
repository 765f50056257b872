"""Every example of the manual, page after page on one mesh. Only sizes, addresses and the model are changed."""

import asyncio
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from evomesh.cli.main import parser
from evomesh.core.settings import Settings, load_settings
from tests.support.agents import decided, report
from tests.support.broker import ROOT
from tests.support.commands import EVOMESH, wait_for_line
from tests.support.crafting import Crafting
from tests.support.episodes import chat, folder, jsonl
from tests.support.runners import model_server
from tests.support.toys import piece_model
from tests.support.web import application

# Some pages go on from what earlier ones have made.
FIRST = "agents", "endpoint", "prompts", "publishing", "trajectories", "controller"
PAGES = [ROOT / f"docs/{name}.md" for name in FIRST]
PAGES += [
    page
    for page in (ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md")))
    if page not in PAGES
]
# These need Docker or other machines, or are a mesh themselves, which other tests start. Their flags are still checked.
NOT_RUN = r"docker compose (?!exec)|deploy/check_stack|\./run (up|test)|evomesh serve|export (NATS_URL|EVOMESH_ARTI)"
SMALL = {"steps": 2, "eval_tasks": 4, "warm_start": 1, "interval": 1, "population_size": 2, "generations": 1}
SMALL |= {"validation_tasks": 4, "max_new_tokens": 4}
FEWER = {"batch_size": 2, "group_size": 2, "beam_width": 1, "branches": 1, "validation_batch": 2, "horizon": 2}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shrunk(arguments):
    given, usual = vars(arguments), {"steps", "eval_tasks", "generations", "validation_tasks", "max_new_tokens"}
    if arguments.command.__name__ in ("train", "evaluate", "evolve"):
        given |= {name: size for name, size in SMALL.items() if name in given and (name in usual or given[name])}
        given |= {name: size for name, size in FEWER.items() if given.get(name)}
        if given.get("algorithm") == "apo":
            given |= {name: FEWER[name] for name in ("beam_width", "branches", "validation_batch")}
        elif given.get("environment") != "fetch" and "batch_size" in given:
            given |= {"batch_size": 1, "group_size": 2}
        if given.get("environment") == "textcraft":  # its prompts are long
            given["base_model"] = "roomy"
    return arguments


class Reader:
    """Does what a page says."""

    def __init__(self, mesh, outsider, addresses, stack, monkeypatch):
        self.mesh, self.outsider, self.addresses, self.stack, self.monkeypatch = (
            mesh,
            outsider,
            addresses,
            stack,
            monkeypatch,
        )

    async def follow(self, kind, text):
        for theirs, ours in self.addresses.items():
            text = text.replace(theirs, ours)
        if kind == "sh":
            for line in text.splitlines():
                await self.shell(line, shlex.split(line, comments=True))
        elif kind == "json":
            if "ts" in (document := json.loads(text)):
                (await self.mesh.coordinator.http.post("/events/publish", json=document)).raise_for_status()
        elif named := re.match(r"# (\S+\.py)", text):
            Path(named[1]).write_text(text)
        else:
            await asyncio.to_thread(exec, text, {})

    async def shell(self, line, words):
        if re.search(NOT_RUN, line):
            parser().parse_args(words[words.index("evomesh") + 1 :]) if "evomesh" in words else None
            return
        match words[words.index("evomesh") :] if words[:1] == ["docker"] else words:
            case ["export", setting]:
                self.monkeypatch.setenv(*setting.split("=", 1))
                await self.mesh.stop("worker")
                await self.mesh.start("worker")
            case ["evomesh" | "./run", "runner", *rest]:
                with (log := Path(f"{len(rest)}.log")).open("w") as errors:
                    runner = self.stack.enter_context(subprocess.Popen([*EVOMESH, "runner", *rest], stderr=errors))
                self.stack.callback(runner.kill)
                await asyncio.to_thread(wait_for_line, log, "Running", runner)
            case ["evomesh" | "./run", "demo", *rest]:
                await self.command(line, "train", *rest or ["fetch"])
            case ["evomesh" | "./run", *rest]:
                await self.command(line, *rest)
            case ["nats", "pub", subject, body]:
                await self.outsider.send(subject, body.encode())
            case ["curl", *rest]:
                await self.program("curl", "--fail-with-body", "--silent", "--noproxy", "*", *rest)
            case ["python3", *rest]:
                await self.program(sys.executable, *rest)
            case other:
                assert other == [], line

    async def program(self, *command):
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
        assert done.returncode == 0, (command, done.stdout, done.stderr)

    async def command(self, line, *words):
        if "ID" in words:  # of a message that was sent under a version that there is not
            count = len(self.outsider.events("event.rejected")) + 1
            await self.outsider.send(
                "agentgym.train.requested.v2" if "--subject" in words else "train.requested",
                {"environment": "fetch"} if "--subject" in words else {},
            )
            rejection = (await self.outsider.wait("event.rejected", count=count))["rejection_id"]
            words = [rejection if word == "ID" else word for word in words]
        arguments = shrunk(parser().parse_args(words))
        assert not await asyncio.to_thread(arguments.command, arguments, load_settings()), line
        if words[:2] == ("events", "send"):
            await self.outsider.wait(words[2])
            await self.outsider.drained("evo-controller" if "evolution" in words[2] else "rl-coordinator", words[2])

    async def tidy(self):
        """What was only asked for by an event need not be trained to its end."""
        for run in await self.mesh.jobs():
            assert run["status"] != "failed", run["error_message"]
            await self.mesh.coordinator.http.post(f"/agentgym/train/cancel/{run['run_id']}")


@pytest.mark.timeout(600)
async def test_the_examples_run(mesh, outsider, novice, monkeypatch, tmp_path):
    if not (shutil.which("node") and shutil.which("curl")):
        pytest.skip("It needs Node and curl.")
    Path("plugins").mkdir()
    Path("manuals").mkdir()
    Path("tiny").symlink_to(novice)
    Path("examples").symlink_to(ROOT / "examples")
    Path("manuals/one.md").write_text("Things lie in rooms.")
    Path("questions.csv").write_text("question,answer\n" + "".join(f"Room {n}?,yard\n" for n in range(30)))
    Path("train.csv").write_text("text,category\n" + "".join(f"Room {n}?,yard\n" for n in range(30)))
    Path("test.csv").write_text("text,category\nHall?,yard\nAttic?,cave\n")
    Path("tickets.jsonl").write_bytes(jsonl({"ticket": n} for n in range(30)))
    Path("agent.js").write_text("console.log(1)")
    Path("rollouts.jsonl.gz").write_bytes(jsonl([chat("Why?", "So.")]))
    piece_model(tmp_path / "roomy")
    aliases = {"tiny": novice, "HuggingFaceTB/SmolLM2-360M-Instruct": novice, "roomy": tmp_path / "roomy"}
    aliases["Qwen/Qwen3-0.6B"] = novice
    mesh.settings |= {"EVOMESH_MODEL_ALIASES": aliases, "AGENTGYM_BASE_MODEL": "tiny"}
    await mesh.start("coordinator", "controller", "publisher", "worker")
    monkeypatch.setenv("EVOMESH_URL", mesh.coordinator.url)
    monkeypatch.setenv("NATS_URL", mesh.broker.url)
    monkeypatch.setattr("sys.stdin", open(os.devnull))  # noqa: PTH123, SIM115
    await report(outsider, [1])
    await mesh.train("RUN")
    await decided(mesh, "gate_passed")

    with ExitStack() as stack:
        teacher = stack.enter_context(model_server(lambda _: " ".join(map(str, range(0, 1000, 2)))))
        addresses = {
            "127.0.0.1:8114": mesh.coordinator.url.removeprefix("http://"),
            "http://127.0.0.1:8000/v1": teacher.url,
            "http://127.0.0.1:36001": stack.enter_context(application(Crafting().app)),
            "ORG/agentgym-RUN": str(folder((await outsider.wait("model.published", "RUN"))["model_url"])),
            '"…"}}': '"key"}}',
        }
        reader = Reader(mesh, outsider, addresses, stack, monkeypatch)
        for page in PAGES:
            for kind, text in blocks(page):
                await reader.follow(kind, text)
            await reader.tidy()
        for words in ("envs check stock", "eval --tasks questions.csv --scorer brief", "eval support"):
            await reader.command(words, *words.split())
    assert [one["reason"] for one in await mesh.rejected() if not one["replayed_as"]] == []
    assert len(Path("episodes.jsonl").read_text().splitlines()) == 4 + 2 * 2 + 4  # the tutorial's


def test_every_link_leads_somewhere_and_every_page_is_listed():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), (page.name, link)
            assert not anchor or anchor in anchors(target), (page.name, link, anchor)
        assert page.name == "README.md" or f"(docs/{page.name})" in (ROOT / "README.md").read_text()


def test_every_setting_that_the_manual_names_is_one():
    named = {
        name for page in PAGES for name in re.findall(r"\b(?:EVOMESH|AGENTGYM|EVOSWARM)_\w*[A-Z]\b", page.read_text())
    }
    assert named - {field.alias for field in Settings.model_fields.values()} == {
        "EVOMESH_RESOURCES",
        "EVOMESH_ROLLOUTS",
    }
