"""Lets a weak champion improve from its own traffic on Banking77, with each of three kinds of feedback.

The files are read from `banking77/` under $BENCH_DATA, or else downloaded. Further flags go to `evomesh improve`.
A benchmark that was stopped goes on, and finished kinds are kept until all that were asked for are done.
Exits with 1 unless each kind meets its target.
"""

import argparse
import asyncio
import csv
import json
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import httpx2
from openai import AsyncOpenAI

from benchmarks._data import public_file
from benchmarks._local import evomesh, forget_settings, running
from benchmarks.banking import SOURCE, Figures, part, read_rows
from evomesh import report_feedback
from evomesh.core.batching import batched
from evomesh.core.hashing import digest, hash_fraction

Row = tuple[str, str]  # a question and its intent

MODEL = "banking"
FIRST = "first"  # the first champion's run
FIRST_ROWS_PER_INTENT = 5
CONCURRENCY = 64
FEEDBACK: dict[str, Callable[[str, Row], dict[str, Any]]] = {
    "corrections": lambda reply, row: {"thumb": "up"} if reply == row[1] else {"correction": row[1]},
    "thumbs": lambda reply, row: {"thumb": "up" if reply == row[1] else "down"},
    "noise": lambda _, row: {"thumb": "up" if hash_fraction("noise", row[0]) < 0.5 else "down"},
}
TARGETS: dict[str, Callable[[float, float], bool]] = {
    "corrections": lambda _, after: after >= 0.87,
    "thumbs": lambda before, after: after >= max(before + 0.15, 0.65),
    "noise": lambda before, after: after >= before - 0.01,
}
_RESTING = ("cooling_down", "backing_off")


def divide(folder: Path) -> tuple[list[Row], list[Row], list[Row]]:
    """The first champion's rows, the traffic, and the test. A training row that repeats a test row is left out."""
    train, test = (list(zip(*read_rows(folder / name), strict=True)) for name in ("train.csv", "test.csv"))
    test_questions = {question.casefold() for question, _ in test}
    for rows in (train, test):
        Random(0).shuffle(rows)
    first = []
    traffic = []
    seen = Counter[str]()
    for question, intent in train:
        if question.casefold() not in test_questions:
            seen[intent] += 1
            (first if seen[intent] <= FIRST_ROWS_PER_INTENT else traffic).append((question, intent))
    return first, traffic, test


class Application:
    def __init__(self, url: str) -> None:
        self._url = url
        self._http = httpx2.Client(base_url=f"{url}/agentgym", trust_env=False, timeout=120)
        self._openai = AsyncOpenAI(base_url=f"{url}/v1", api_key="any", http_client=httpx2.AsyncClient(trust_env=False))

    async def answer(self, model: str, question: str) -> tuple[str, str]:
        """The reply's id and its text."""
        messages: Any = [{"role": "user", "content": question}]
        reply = await self._openai.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=24)
        return reply.id, (reply.choices[0].message.content or "").strip()

    async def test(self, run_id: str, rows: Sequence[Row]) -> Figures:
        """A call by a run's id is not recorded, so the loop never sees these rows."""
        right = []
        for some in batched(rows, CONCURRENCY):
            replies = await asyncio.gather(*(self.answer(run_id, question) for question, _ in some))
            right += [text == intent for (_, text), (_, intent) in zip(replies, some, strict=True)]
        return {"accuracy": round(fmean(right), 4)}

    async def serve(self, rows: Sequence[Row], kind: str, progress: Path) -> None:
        """The traffic pauses while the loop trains or rests, as if it were slow beside a training."""
        sent = int(progress.read_text()) if progress.exists() else 0
        for some in batched(rows[sent:], CONCURRENCY):
            while self._is_busy():
                await asyncio.sleep(2)
            replies = await asyncio.gather(*(self.answer(MODEL, question) for question, _ in some))
            for (call_id, text), row in zip(replies, some, strict=True):
                report_feedback(call_id, url=self._url, **FEEDBACK[kind](text, row))
            sent += len(some)
            progress.write_text(str(sent))
            agent = self.agent()
            status = agent["canary"] or (agent["improvement_status"] or {}).get("explanation")
            print(f"{sent:,} calls, {agent['champion']}: {status}", file=sys.stderr)
        await asyncio.sleep(30)  # for the canary's test to read the last feedback

    def get(self, path: str, **query: Any) -> Any:
        return self._http.get(path, params=query).json()

    def agent(self) -> Any:
        return self.get("agents")["agents"][0]

    def _is_busy(self) -> bool:
        agent = self.agent()
        is_resting = (agent["improvement_status"] or {}).get("reason") in _RESTING
        return not agent["canary"] and bool(agent["in_flight"] or is_resting)


@contextmanager
def mesh_in(home: Path, port_offset: int) -> Iterator[str]:
    """The coordinator's URL."""
    os.environ |= {"EVOMESH_HOME": str(home), "EVOMESH_PUBLISH_TO": "local", "EVOMESH_COOLDOWN_SECONDS": "0"}
    with chdir(home), running(port_offset, workers=1, serves=True) as mesh:
        yield mesh.urls["coordinator"]


def first_champion(folder: Path, arguments: argparse.Namespace) -> Figures:
    """Each kind starts from a copy of this mesh's state."""
    first, _, test = divide(folder)
    home = folder / FIRST
    home.mkdir(exist_ok=True)
    with (home / f"{MODEL}.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("prompt", "answer"), *first])
    with mesh_in(home, arguments.port_offset) as url:
        trained = evomesh(url, "train", "--tasks", f"{MODEL}.csv", "--run-id", FIRST)
        figures = asyncio.run(Application(url).test(FIRST, test[: arguments.test_rows]))
    return figures | {"precision": trained["precision"]}


def measure(folder: Path, kind: str, before: Figures, arguments: argparse.Namespace, flags: list[str]) -> Figures:
    _, traffic, test = divide(folder)
    traffic = traffic[: arguments.calls]
    test = test[: arguments.test_rows]
    home = folder / kind
    if not home.exists():
        shutil.copytree(folder / FIRST, home)

    def run(work: Callable[[Application], Any]) -> Any:
        return asyncio.run(work(Application(url)))

    started = time.monotonic()
    with mesh_in(home, arguments.port_offset) as url:
        if not (home / "sent").exists():
            evomesh(url, "improve", MODEL, *flags)
        run(lambda app: app.serve(traffic, kind, home / "sent"))

        app = Application(url)
        champion = app.agent()["champion"]
        after = before if champion == FIRST else run(lambda app: app.test(champion, test))
        decisions = [each for each in app.get("decisions", limit=500)["decisions"] if each["action"] != "wait"]
        for decision in reversed(decisions):
            print(f"{decision['action']} {decision['run_id']}: {decision['explanation']}", file=sys.stderr)
    reasons = Counter(decision["reason"] for decision in decisions)
    return {
        "before": before["accuracy"],
        "after": after["accuracy"],
        "test_rows": len(test),
        "calls": len(traffic),
        "retrainings": sum(decision["action"] == "train" for decision in decisions),
        "refused": reasons["gate_failed"],
        "withdrawn": sum(decision["action"] == "withdraw" for decision in decisions),
        "promoted": reasons["canary_better"],
        "precision": before["precision"],
        "seconds": round(time.monotonic() - started),  # since the last restart
    }


def remove_parts(folder: Path, kinds: Sequence[str]) -> None:
    """Another kind may be stopped, or running beside this one."""
    for kind in kinds:
        shutil.rmtree(folder / kind)
        (folder / f"{kind}.json").unlink()
    if not any((folder / kind).exists() for kind in FEEDBACK):
        shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=FEEDBACK, default=list(FEEDBACK))
    parser.add_argument("--calls", type=int, help="default: all other training rows")
    parser.add_argument("--test-rows", type=int, help="default: all")
    parser.add_argument("--port-offset", type=int, default=400)
    parser.add_argument("--keep", action="store_true", help="keep the parts and each mesh's state afterwards too")
    arguments, flags = parser.parse_known_args()
    folder = Path(sys.prefix, f"traffic-{digest(flags, arguments.calls, arguments.test_rows)[:8]}")
    folder.mkdir(exist_ok=True)
    for name in ("train.csv", "test.csv"):
        (folder / name).write_bytes(public_file(f"banking77/{name}", f"{SOURCE}/{name}"))

    forget_settings()
    before = part(folder, FIRST, partial(first_champion, folder, arguments))
    figures = {
        kind: part(folder, kind, partial(measure, folder, kind, before, arguments, flags)) for kind in arguments.only
    }
    if arguments.keep:
        print(f"The parts are in {folder}.", file=sys.stderr)
    else:
        remove_parts(folder, arguments.only)
    print(json.dumps(figures))
    sys.exit(0 if all(TARGETS[kind](own["before"], own["after"]) for kind, own in figures.items()) else 1)


if __name__ == "__main__":
    main()
