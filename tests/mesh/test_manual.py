"""Runs every example of the manual, page after page, on one mesh. Only sizes, addresses and the model are changed."""

import asyncio
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from evomesh.cli.main import parser
from evomesh.core.settings import load_settings
from evomesh.envs import reasoning_gym
from tests.support.agents import decided, report
from tests.support.broker import ROOT
from tests.support.commands import EVOMESH, wait_for_line
from tests.support.crafting import Crafting
from tests.support.episodes import chat, folder, jsonl
from tests.support.judges import episodes_shown, judging
from tests.support.runners import model_server
from tests.support.toys import piece_model
from tests.support.web import application

# These pages go first and in this order, because other pages use the agents and runs that they create.
FIRST_PAGES = ("agents", "endpoint", "prompts", "publishing", "serving", "trajectories", "feedback", "controller")
OWN_TEST = "improve-from-feedback.md"  # in test_improving.py, where the model has to learn
# These need Docker, vLLM or other machines, never end, or start a mesh of their own, which other tests do. Their
# flags are still parsed.
NOT_RUN = re.compile(
    r"docker compose (?!exec)|deploy/check_stack|\./run (up|test|bench|events tail)|evomesh (up|serve)"
    r"|export (NATS_URL|EVOMESH_ARTIFACTS)|VLLM|vllm serve|--sampling-lag"
)

ALWAYS_SHRUNK = {"steps": 2, "eval_tasks": 4, "validation_tasks": 4, "max_new_tokens": 4, "timed_tasks": 1}
SMALL_PROMPT_SEARCH = {"beam_width": 1, "branches": 1, "validation_batch": 2}
SHRUNK_IF_GIVEN = {
    "warm_start": 1,
    "interval": 1,
    "generations": 1,
    "budget": 2000,
    "population_size": 2,
    "batch_size": 2,
    "group_size": 2,
    "horizon": 2,
    **SMALL_PROMPT_SEARCH,
}


def pages():
    first = [ROOT / f"docs/{name}.md" for name in FIRST_PAGES]
    others = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
    return first + [page for page in others if page not in first and page.name != OWN_TEST]


def code_blocks(page):
    """The language and the text of each code block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shrink(arguments):
    """Makes a command that trains small enough for a test."""
    if arguments.command.__name__ not in ("train", "evaluate", "evolve"):
        return
    flags = vars(arguments)
    flags |= {name: size for name, size in ALWAYS_SHRUNK.items() if name in flags}
    if not flags.get("compare"):
        flags["timed_tasks"] = None
    flags |= {name: size for name, size in SHRUNK_IF_GIVEN.items() if flags.get(name)}
    if flags.get("algorithm") == "apo":
        flags |= SMALL_PROMPT_SEARCH
    elif flags.get("environment") not in ("fetch", "prod", "helpline") and "batch_size" in flags:
        flags |= {"batch_size": 1, "group_size": 2}
    if flags.get("publish") == "model":  # it succeeds only if there are enough test tasks for the gate
        flags["eval_tasks"] = 8
    if flags.get("environment") == "textcraft":  # its prompts are long
        flags["base_model"] = "long-context"


def parse_without_running(words):
    match words:
        case ["./run", "test" | "bench", *_]:  # the script's own commands
            pass
        case ["./run", *rest]:
            parser().parse_args(rest)
        case _ if "evomesh" in words:
            parser().parse_args(words[words.index("evomesh") + 1 :])


async def run_program(*command):
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert done.returncode == 0, (command, done.stdout, done.stderr)


@dataclass
class Reader:
    """Does what a page says."""

    mesh: object
    outsider: object
    replacements: dict[str, str]  # from the manual's addresses and placeholders to the test's
    stack: ExitStack
    monkeypatch: pytest.MonkeyPatch
    has_run_doctor: bool = False

    async def follow(self, language, text):
        for placeholder, replacement in self.replacements.items():
            text = text.replace(placeholder, replacement)
        if language == "sh":
            for line in text.splitlines():
                await self.run_shell_line(line)
        elif language == "json":
            await self.publish_if_event(json.loads(text))
        else:
            await self.save_or_run_python(text)

    async def publish_if_event(self, document):
        if "ts" in document:
            response = await self.mesh.coordinator.http.post("/events/publish", json=document)
            response.raise_for_status()

    async def save_or_run_python(self, source):
        """A block that starts with a file's name is saved under that name."""
        file_name = re.match(r"# (\S+\.(py|yaml))", source)
        if file_name:
            Path(file_name[1]).write_text(source)
        else:
            await asyncio.to_thread(exec, source, {})

    async def run_shell_line(self, line):
        words = shlex.split(line, comments=True)
        lacks_extra = "reasoning-gym." in line and not reasoning_gym.is_installed()
        if lacks_extra or NOT_RUN.search(" ".join(words)):
            parse_without_running(words)
            return
        if words[:1] == ["docker"]:
            words = words[words.index("evomesh") :]
        match words:
            case ["export", assignment]:
                self.monkeypatch.setenv(*assignment.split("=", 1))
                await self.mesh.stop("worker")
                await self.mesh.start("worker")
            case ["evomesh" | "./run", "runner", *rest]:
                await self.start_runner(rest)
            case ["evomesh" | "./run", "demo", *rest]:
                await self.run_command("train", *rest or ["fetch"])
            case ["evomesh", "doctor"]:
                if not self.has_run_doctor:  # it is slow, and several pages start with it
                    await self.run_command("doctor")
                self.has_run_doctor = True
            case ["evomesh" | "./run", *rest]:
                await self.run_command(*rest)
            case ["nats", "pub", subject, body]:
                await self.outsider.send(subject, body.encode())
            case ["curl", *rest]:
                await run_program("curl", "--fail-with-body", "--silent", "--noproxy", "*", *rest)
            case ["python3", *rest]:
                await run_program(sys.executable, *rest)
            case ["cp", source, target]:
                shutil.copy(ROOT / source, target)
            case _:
                assert words == [], f"This test can't run: {line}"

    async def start_runner(self, words):
        log = Path(f"runner-{len(words)}.log")
        with log.open("w") as errors:
            runner = self.stack.enter_context(subprocess.Popen([*EVOMESH, "runner", *words], stderr=errors))
        self.stack.callback(runner.kill)
        await asyncio.to_thread(wait_for_line, log, "Running", runner)

    async def run_command(self, *words):
        if "ID" in words:
            rejection_id = await self.send_bad_message(wrong_version="--subject" in words)
            words = tuple(rejection_id if word == "ID" else word for word in words)
        arguments = parser().parse_args(words)
        shrink(arguments)
        exit_status = await asyncio.to_thread(arguments.command, arguments, load_settings())
        assert not exit_status, words
        if words[:2] == ("events", "send"):
            subject = words[2]
            consumer = "evo-controller" if "evolution" in subject else "rl-coordinator"
            await self.outsider.wait(subject)
            await self.outsider.drained(consumer, subject)

    async def send_bad_message(self, *, wrong_version):
        """Returns the id of the rejection, for a page to replay."""
        earlier = len(self.outsider.events("event.rejected"))
        if wrong_version:
            await self.outsider.send("agentgym.train.requested.v2", {"environment": "fetch"})
        else:
            await self.outsider.send("train.requested", {})
        rejection = await self.outsider.wait("event.rejected", count=earlier + 1)
        return rejection["rejection_id"]

    async def cancel_runs(self):
        """A run that a page only requested by an event need not be trained to its end."""
        for run in await self.mesh.jobs():
            assert run["status"] != "failed", run["error_message"]
            await self.mesh.coordinator.http.post(f"/agentgym/train/cancel/{run['run_id']}")


def create_example_files(model):
    """The files that the pages take for granted."""
    Path("plugins").mkdir()
    Path("manuals").mkdir()
    Path("tiny").symlink_to(model)
    Path("examples").symlink_to(ROOT / "examples")
    Path("manuals/one.md").write_text("Things lie in rooms.")
    rows = "".join(f"Room {number}?,yard\n" for number in range(30))
    Path("questions.csv").write_text("question,answer\n" + rows)
    Path("train.csv").write_text("text,category\n" + rows)
    Path("test.csv").write_text("text,category\nHall?,yard\nAttic?,cave\n")
    Path("tickets.jsonl").write_bytes(jsonl({"ticket": number} for number in range(30)))
    Path("agent.js").write_text("console.log(1)")
    Path("prompts.csv").write_text("question\n" + "".join(f"Room {number}?\n" for number in range(30)))
    pairs = [{"prompt": f"Where is it {number}?", "chosen": "yard", "rejected": "cave"} for number in range(30)]
    Path("pairs.jsonl").write_bytes(jsonl(pairs))
    Path("rollouts.jsonl.gz").write_bytes(jsonl([chat("Why?", "So.")]))


@pytest.mark.timeout(900)
async def test_the_examples_run(mesh, outsider, novice, monkeypatch, tmp_path):
    if not (shutil.which("node") and shutil.which("curl")):
        pytest.skip("It needs Node and curl.")
    create_example_files(novice)
    piece_model(tmp_path / "long-context")
    aliases = {
        "tiny": novice,
        "HuggingFaceTB/SmolLM2-360M-Instruct": novice,
        "Qwen/Qwen3-0.6B": novice,
        "long-context": tmp_path / "long-context",
    }
    mesh.settings |= {"EVOMESH_MODEL_ALIASES": aliases, "AGENTGYM_BASE_MODEL": "tiny"}
    await mesh.start("coordinator", "controller", "publisher", "worker", "inference")
    monkeypatch.setenv("EVOMESH_URL", mesh.coordinator.url)
    monkeypatch.setenv("NATS_URL", mesh.broker.url)

    # The pages speak of a published run `RUN`, and of a champion for `fetch`.
    await report(outsider, [1])
    await mesh.train("RUN")
    await decided(mesh, "gate_passed")
    published = await outsider.wait("model.published", "RUN")

    with ExitStack() as stack:
        monkeypatch.setattr("sys.stdin", stack.enter_context(Path(os.devnull).open()))
        even_numbers = " ".join(str(number) for number in range(0, 1000, 2))
        judge = judging(lambda replies: len(replies[0]) % 10)
        teacher = stack.enter_context(model_server(lambda body: judge(body) if episodes_shown(body) else even_numbers))
        replacements = {
            "127.0.0.1:8114": mesh.coordinator.url.removeprefix("http://"),
            "http://127.0.0.1:8000/v1": teacher.url,
            "http://127.0.0.1:36001": stack.enter_context(application(Crafting().app)),
            "ORG/agentgym-RUN": str(folder(published["model_url"])),
            '"…"}}': '"key"}}',
        }
        reader = Reader(mesh, outsider, replacements, stack, monkeypatch)
        for page in pages():
            for language, text in code_blocks(page):
                await reader.follow(language, text)
            await reader.cancel_runs()
            await mesh.coordinator.http.post("/agentgym/agents/stop-improving", json={"environment": "fetch"})

        # The pages save these plug-ins and start this agent, but have no command that uses them.
        await reader.run_command("envs", "check", "stock")
        await reader.run_command("eval", "--tasks", "questions.csv", "--scorer", "brief")
        await reader.run_command("eval", "support")
        await reader.run_command("train", "fetch", "--teacher", "guide", "--algorithm", "sft")

    not_replayed = [message["reason"] for message in await mesh.rejected() if not message["replayed_as"]]
    assert not_replayed == []
    tutorial_episodes = Path("episodes.jsonl").read_text().splitlines()
    assert len(tutorial_episodes) == 4 + 2 * 2 + 4  # the test before, two steps, and the test after
