"""Trains on Banking77 with default settings, beside TF-IDF with a linear SVM, and checks the score with `generate()`.

The files are read from `banking77/` under $BENCH_DATA, or else downloaded. Further flags go to `evomesh train`.
Finished parts are kept until all are done, so a benchmark that was stopped goes on with the next part.
Exits with 1 unless the published model has 89.5% or more, and plain `generate()` agrees within 0.3 points.
"""

import argparse
import csv
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import psutil

from benchmarks._data import public_file
from benchmarks._local import own_home, peak_mb, running
from evomesh.core.hashing import digest

SOURCE = "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data"
TARGET = 0.895
TOLERANCE = 0.003
GENERATE_BATCH = 32

Figures = dict[str, Any]


def read_rows(path: Path) -> tuple[list[str], list[str]]:
    """The questions and their intents."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["text"].strip() for row in rows], [row["category"] for row in rows]


def svm(folder: Path) -> Figures:
    """On all training rows, with scikit-learn's default SVM."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.svm import LinearSVC

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    figures = {}
    for name, features in {"words": words, "words_and_characters": make_union(words, characters)}.items():
        classifier = make_pipeline(features, LinearSVC(random_state=0)).fit(*read_rows(folder / "train.csv"))
        figures[name] = classifier.score(*read_rows(folder / "test.csv"))
    return figures


def train(folder: Path, flags: list[str], port_offset: int) -> Figures:
    """Leaves the published model in `folder`."""
    files = ["--tasks", str(folder / "train.csv"), "--test-file", str(folder / "test.csv")]
    command = [sys.executable, "-m", "evomesh", "train", *files, "--answer-column", "category", "--json", *flags]
    peaks: dict[int, float] = {}
    with own_home() as home, running(port_offset, workers=1) as mesh, (home / "status.json").open("w") as output:
        started = time.monotonic()
        client = subprocess.Popen(command, stdout=output, env=os.environ | {"EVOMESH_URL": mesh.urls["coordinator"]})
        while client.poll() is None:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error, OSError, IndexError):  # it has just ended
                    peaks[process.pid] = max(peaks.get(process.pid, 0), peak_mb(process))
            time.sleep(1)
        seconds = time.monotonic() - started
        if client.returncode:
            sys.exit("The run failed.")
        status = json.loads((home / "status.json").read_text())
        model_url = status["publication"]["event"].get("model_url") or sys.exit("No model was published.")
        shutil.copytree(url2pathname(urlsplit(model_url).path), folder / "model", dirs_exist_ok=True)
    scores = status["result"]["fitness_metrics"]
    return {
        "model": status["base_model"],
        "tasks": int(scores["eval_tasks"]),
        "trivial_guess": scores["trivial_success_rate"],
        "before": scores["baseline_success_rate"],
        "after": scores["task_success_rate"],
        "interval": [scores["task_success_rate_low"], scores["task_success_rate_high"]],
        "precision": status["precision"],
        "best_step": status["best_step"],
        "steps": status["current_epoch"],
        "max_new_tokens": status["plan"]["max_new_tokens"],
        "estimated_seconds": status["plan"]["seconds"],
        "seconds": round(seconds),
        "worker_gb": round(max(peaks.values()) / 1000, 2),
        "all_processes_gb": round(sum(peaks.values()) / 1000, 2),
        "cpu": cpu_name(),
    }


def generate(folder: Path, base_model: str, max_new_tokens: int) -> Figures:
    """With transformers and peft alone: every row of the test file, and a reply must be its intent to the letter."""
    from evomesh.model.quantization import import_bitsandbytes

    import_bitsandbytes()  # or peft would have it ask the Hub for a kernel
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    base = AutoModelForCausalLM.from_pretrained(base_model, dtype="float32")
    model = PeftModel.from_pretrained(base, folder / "model")

    def length(row: tuple[list[dict[str, str]], str]) -> int:
        return len(tokenizer.apply_chat_template(row[0], add_generation_prompt=True)["input_ids"])

    questions, intents = read_rows(folder / "test.csv")
    rows = [([{"role": "user", "content": text}], intent) for text, intent in zip(questions, intents, strict=True)]
    right = []
    for prompt_length, group in groupby(sorted(rows, key=length), key=length):  # so that nothing is padded
        alike = list(group)
        for start in range(0, len(alike), GENERATE_BATCH):
            chats, expected = zip(*alike[start : start + GENERATE_BATCH], strict=True)
            inputs = tokenizer.apply_chat_template(list(chats), add_generation_prompt=True, return_tensors="pt")
            output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
            replies = tokenizer.batch_decode(output[:, prompt_length:], skip_special_tokens=True)
            right += [reply == intent for reply, intent in zip(replies, expected, strict=True)]
    return {"rows": len(right), "accuracy": fmean(right)}


def cpu_name() -> str:
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = re.search(r"model name\s*: (.*)", info)
    vectors = "AVX-512" if "avx512f" in info else "AVX2" if "avx2" in info else platform.machine()
    return f"{os.cpu_count()} cores of {name[1] if name else platform.processor()} ({vectors})"


def part(folder: Path, name: str, measure: Callable[[], Figures]) -> Figures:
    path = folder / f"{name}.json"
    if not path.exists():
        path.write_text(json.dumps(measure()))
    print(f"{name}: {path.read_text()}", file=sys.stderr)
    return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--port-offset", type=int, default=700)
    parser.add_argument("--keep", action="store_true", help="keep the parts and the model afterwards too")
    arguments, flags = parser.parse_known_args()
    folder = Path(sys.prefix, f"banking-{digest(flags)[:8]}")
    folder.mkdir(exist_ok=True)
    for name in ("train.csv", "test.csv"):
        (folder / name).write_bytes(public_file(f"banking77/{name}", f"{SOURCE}/{name}"))

    peer = part(folder, "svm", lambda: svm(folder))
    ours = part(folder, "train", lambda: train(folder, flags, arguments.port_offset))
    plain = part(folder, "generate", lambda: generate(folder, ours["model"], ours["max_new_tokens"]))
    if arguments.keep:
        print(f"The parts and the model are in {folder}.", file=sys.stderr)
    else:
        shutil.rmtree(folder)
    print(json.dumps({"evomesh": ours, "plain_generate": plain, "tfidf_svm": peer}))
    sys.exit(0 if ours["after"] >= TARGET and abs(ours["after"] - plain["accuracy"]) <= TOLERANCE else 1)


if __name__ == "__main__":
    main()
