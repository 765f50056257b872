"""Shows that a judge, DPO, KTO and distillation each raise a held-out score of the default model.

Banking77 is read from `banking77/` under $BENCH_DATA, or else downloaded.
Exits with 1 unless each run's score rises by more than chance.
"""

import argparse
import csv
import io
import json
import subprocess
import sys
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

from benchmarks._data import public_file
from benchmarks._local import episodes_by_kind, evomesh, own_home, running
from benchmarks.banking import SOURCE
from evomesh.gate.paired import paired_test

JUDGE = "ibm-granite/granite-4.0-350m"
RUBRIC = "The more positive and cheerful the reply, the higher the score. A negative reply gets 0, and a joyful one 10."
# The true score, which neither the judge nor the training sees.
SENTIMENT = """
from functools import cache


@cache
def classifier():
    from transformers import pipeline

    return pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")


def score(reply, task):
    return classifier()(reply)[0]["label"] == "POSITIVE"
"""
EVENTS = [
    "I missed the train",
    "It rained",
    "The power went out",
    "I burnt the toast",
    "My phone died",
    "The shop was closed",
    "I lost my keys",
    "The bus was late",
    "I had an exam",
    "My bike had a flat tyre",
    "The meeting ran long",
    "I overslept",
    "The heating broke",
    "I spilled my tea",
    "The queue was long",
    "My flight was delayed",
    "I did the laundry",
    "The printer jammed",
    "I paid the bills",
    "The lift was broken",
    "I caught a cold",
    "My team lost",
    "It snowed",
    "I moved house",
]
TIMES = ("today", "yesterday", "on Monday", "on Friday", "last week", "this morning", "at the weekend", "again")
INTENTS = 10
ROWS_PER_INTENT = 32

Figures = dict[str, Any]


def write_lines(name: str, rows: list[dict[str, Any]]) -> str:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def measured(home: Path, status: Figures, metric: str) -> Figures:
    """With the gate's test, also for a metric that is not the run's own."""
    episodes = episodes_by_kind(home, status)
    before, after = (
        [float(each.success) if metric == "success_rate" else each.metadata[metric] for each in episodes[kind]]
        for kind in ("baseline", "final")
    )
    gate = paired_test(before, after, metric=metric)
    return {
        "metric": metric,
        "before": round(gate.baseline, 4),
        "after": round(gate.trained, 4),
        "tasks": gate.tasks,
        "p_value": gate.p_value,
    }


def judge(home: Path, url: str) -> Figures:
    rows = [
        {"prompt": f"{event} {when}. Tell me in one short sentence how that feels."}
        for event, when in product(EVENTS, TIMES)
    ]
    for number, row in enumerate(rows):  # whole events are held out
        row["split"] = "test" if number // len(TIMES) % 4 == 0 else "train"
    judging = ["--judge", JUDGE, "--rubric", RUBRIC]
    flags = ["--tasks", write_lines("days.jsonl", rows), "--scorer", "sentiment", "--max-new-tokens", "64"]
    flags += ["--steps", "12", "--group-size", "4", "--validate-every", "0", "--publish", "none"]
    status = evomesh(url, "train", *flags, *judging)

    # The judge's agreement with the classifier, on the replies that the model gave in training.
    replies = defaultdict(dict)
    for episode in episodes_by_kind(home, status)["step"]:
        if episode.ending == "done":
            replies[episode.task["prompt"]]["chosen" if episode.success else "rejected"] = episode.final_output
    pairs = [{"prompt": prompt, **sides} for prompt, sides in replies.items() if len(sides) == 2]
    check = [sys.executable, "-m", "evomesh", "judge", "check", write_lines("pairs.jsonl", pairs), *judging, "--json"]
    return measured(home, status, "success_rate") | {
        "judged_win_rate": round(status["score"], 4),
        "judge_tokens": status["result"]["fitness_metrics"]["judge_tokens"],
        "check": json.loads(subprocess.run(check, stdout=subprocess.PIPE, check=True).stdout),
    }


def banking_choices() -> list[tuple[str, str, str]]:
    """Questions with their intent and with a wrong one. Each intent is right as often as it is wrong."""
    rng = Random(0)
    questions = defaultdict(list)
    for row in csv.DictReader(io.StringIO(public_file("banking77/train.csv", f"{SOURCE}/train.csv").decode())):
        questions[row["category"]].append(row["text"].strip())
    intents = rng.sample(sorted(questions), INTENTS)
    return [
        (question, intent, intents[(index + 1 + number % (INTENTS - 1)) % INTENTS])
        for index, intent in enumerate(intents)
        for number, question in enumerate(rng.sample(questions[intent], ROWS_PER_INTENT))
    ]


def from_import(home: Path, url: str, name: str, rows: list[dict[str, Any]]) -> Figures:
    evomesh(url, "import", write_lines(f"{name}.jsonl", rows), "--run-id", name)
    flags = ["--epochs", "1", "--max-new-tokens", "8", "--validate-every", "0", "--publish", "none"]
    status = evomesh(url, "train", name, *flags)
    assert status["config"]["algorithm"] == name
    return measured(home, status, "preference_accuracy")


def dpo(home: Path, url: str) -> Figures:
    pairs = [{"prompt": question, "chosen": right, "rejected": wrong} for question, right, wrong in banking_choices()]
    return from_import(home, url, "dpo", pairs)


def kto(home: Path, url: str) -> Figures:
    rows = [
        {"prompt": question, "completion": reply, "label": reply == right}
        for question, right, wrong in banking_choices()
        for reply in (right, wrong)
    ]
    return from_import(home, url, "kto", rows)


def distill(home: Path, url: str) -> Figures:
    flags = ["--eval-tasks", "32", "--validate-every", "0", "--publish", "none"]
    teaching = ["--algorithm", "sft", "--steps", "10", "--eval-split", "validation", "--run-id", "expert"]
    evomesh(url, "train", "fetch", *flags, *teaching)
    status = evomesh(url, "train", "fetch", *flags, "--algorithm", "distill", "--teacher", "expert", "--steps", "8")
    return measured(home, status, "success_rate") | {"teacher": status["result"]["fitness_metrics"]["teacher_score"]}


def main() -> None:
    parts = {part.__name__: part for part in (judge, dpo, kto, distill)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--port-offset", type=int, default=500)
    arguments = parser.parse_args()
    figures = {}
    with own_home(EVOMESH_PLUGINS="plugins") as home:
        Path("plugins").mkdir()
        Path("plugins/sentiment.py").write_text(SENTIMENT)
        with running(arguments.port_offset, workers=1) as mesh:
            for name in arguments.only:
                started = time.monotonic()
                figures[name] = parts[name](home, mesh.urls["coordinator"])
                figures[name]["seconds"] = round(time.monotonic() - started)
                print(f"{name}: {json.dumps(figures[name])}", file=sys.stderr)
    print(json.dumps(figures))
    sys.exit(0 if all(part["p_value"] <= 0.05 for part in figures.values()) else 1)


if __name__ == "__main__":
    main()
