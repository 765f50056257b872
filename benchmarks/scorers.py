"""How often the default scorers agree with the labels of public model replies.

Each set's prompts and answers are read as a task file, so the scorer is the one that a user would get. Exits with 1
if a set agrees on less than 97%. The files are read from `scorers/` under $BENCH_DATA, or else downloaded.
"""

import argparse
import io
import json
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from benchmarks._data import public_file
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
from evomesh.scorers import SCORERS, as_reply

TARGET = 0.97

# A repository and a commit.
GSM8K = "openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c"
QWEN = "QwenLM/Qwen2.5-Math/a45202bd16f1ec06f433442dc1152d0074773465"
MMLU_PRO = "TIGER-AI-Lab/MMLU-Pro/f418b116db00b065c2aea046518d8fcf74d39872"
ABEL = "GAIR-NLP/abel/3a24ef24e9ea32708fe4fa4c36bf504a74b4bdf0"
REASON_EVAL = "GAIR-NLP/ReasonEval/6c91c7a16e2b0e12ebc89685207cd091fb411478"


@dataclass(frozen=True)
class Labelled:
    prompt: str
    answer: str
    reply: str
    right: bool


def fetch(source: str, path: str) -> bytes:
    return public_file(f"scorers/{source.split('/')[1]}/{path}", f"https://raw.githubusercontent.com/{source}/{path}")


def json_lines(source: str, path: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in fetch(source, path).splitlines()]


def gsm8k() -> Iterator[Labelled]:
    tasks = json_lines(GSM8K, "grade_school_math/data/test.jsonl")
    solutions = {task["question"]: task["answer"] for task in tasks}
    for row in json_lines(GSM8K, "grade_school_math/data/example_model_solutions.jsonl"):
        for model in ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification"):
            sample = row[model]
            yield Labelled(row["question"], solutions[row["question"]], sample["solution"], sample["is_correct"])


def qwen_math(answer_field: str) -> Iterator[Labelled]:
    for row in json_lines(QWEN, "evaluation/data/eval_rm_maj_example/math_cot_100.jsonl"):
        for reply, right in zip(row["code"], row["score"], strict=True):
            yield Labelled(row["question"], row[answer_field], reply, right)


def mr_math() -> Iterator[Labelled]:
    for row in json_lines(REASON_EVAL, "dataset/mr-math_invalid_errors.json"):
        right = row["model_output_answer_correctness"] == "correct"
        yield Labelled(row["question"], row["ground_truth_answer"], row["model_output"], right)


def mmlu_pro(model: str) -> Iterator[Labelled]:
    archive = zipfile.ZipFile(io.BytesIO(fetch(MMLU_PRO, f"eval_results/model_outputs_{model}_5shots.zip")))
    name = next(name for name in archive.namelist() if name.endswith(".json") and not name.startswith("__"))
    for row in json.loads(archive.read(name)):
        if not isinstance(row, dict):
            continue
        choices = [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, row["options"], strict=False)]
        prompt = "\n".join([row["question"], "", *choices])
        reply = row.get("model_outputs") or row.get("generated_text") or ""
        yield Labelled(prompt, row["answer"], reply, row["pred"] == row["answer"])


def abel(path: str) -> Iterator[Labelled]:
    for row in json_lines(ABEL, path):
        yield Labelled(row["prompt"], str(row["gold"]), row["response"], row["result"])


# The rules were adjusted after reading the disagreements on these, and not on those held out.
DEVELOPMENT: dict[str, Callable[[], Iterator[Labelled]]] = {
    "gsm8k": gsm8k,
    "math_qwen": lambda: qwen_math("answer"),
    "math_qwen_worked": lambda: qwen_math("solution"),
    "mmlu_pro_gemini": lambda: mmlu_pro("gemini-1.5-pro-002"),
    "mmlu_pro_mistral": lambda: mmlu_pro("Mistral-7B-Instruct-v0.2"),
}
HELD_OUT: dict[str, Callable[[], Iterator[Labelled]]] = {
    "gsm8k_abel": lambda: abel("outputs/gsm8k/7b.jsonl"),
    "math_mr": mr_math,
    "tal_scq_abel": lambda: abel("outputs/mathgpt/70b.jsonl"),
    "mmlu_pro_llama": lambda: mmlu_pro("Meta-Llama-3_1-8B-Instruct"),
}
SETS = DEVELOPMENT | HELD_OUT


def math_verify_alone(reply: str, task: dict[str, Any]) -> bool:
    from math_verify import parse, verify  # only this baseline needs sympy in this process

    answer = as_reply(task["answer"])
    is_worked = "####" in answer or "\\boxed" in answer
    gold = answer.rpartition("####")[2] if is_worked else f"${answer}$"
    return bool(verify(parse(gold), parse(reply)))


def measure(name: str, baseline: bool, show: bool) -> dict[str, Any]:
    samples = list(SETS[name]())
    task_file = "\n".join(json.dumps({"prompt": sample.prompt, "answer": sample.answer}) for sample in samples)
    reading = read_tasks(task_file.encode(), TaskFileOptions())
    scorer = SCORERS[reading.scorer]
    tasks = [row.task().data for row in reading.rows]
    pairs = list(zip(samples, tasks, strict=True))

    started = time.perf_counter()
    disagreements = [sample for sample, task in pairs if scorer(sample.reply, task) != sample.right]
    seconds = time.perf_counter() - started
    result = {
        "scorer": reading.scorer,
        "held_out": name in HELD_OUT,
        "replies": len(samples),
        "labelled_right": sum(sample.right for sample in samples),
        "agreement": round(1 - len(disagreements) / len(samples), 4),
        "accepted_against_label": sum(not sample.right for sample in disagreements),
        "rejected_against_label": sum(sample.right for sample in disagreements),
        "own_answers_rejected": sum(not scorer(as_reply(task["answer"]), task) for task in tasks),
        "ms_per_reply": round(1000 * seconds / len(samples), 2),
    }
    if baseline and reading.scorer != "choice":
        started = time.perf_counter()
        agreed = sum(math_verify_alone(sample.reply, task) == sample.right for sample, task in pairs)
        result["math_verify_agreement"] = round(agreed / len(samples), 4)
        result["math_verify_ms_per_reply"] = round(1000 * (time.perf_counter() - started) / len(samples), 2)
    if show:
        for sample in disagreements:
            print(f"{sample.right} by label: {sample.answer[-60:]!r} <- {sample.reply[-200:]!r}", file=sys.stderr)
    print(name, result, file=sys.stderr)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=list(SETS), default=list(SETS))
    parser.add_argument("--baseline", action="store_true", help="also score with math-verify's own parse and verify")
    parser.add_argument("--disagreements", action="store_true", help="print the end of each such reply")
    arguments = parser.parse_args()
    results = {name: measure(name, arguments.baseline, arguments.disagreements) for name in arguments.sets}
    print(json.dumps(results))
    return int(any(result["agreement"] < TARGET or result["own_answers_rejected"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
