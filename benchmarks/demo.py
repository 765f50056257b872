"""Runs `evomesh demo`, then plays the published adapter with peft and plain `generate()`.

Exits with 1 unless every seed goes from under 40% to 90% or more, and `generate()` agrees within 5 points.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import psutil
from pyarrow import parquet

from benchmarks._local import forget_settings
from evomesh.core.tasks import Task
from evomesh.envs.fetch import Fetch

GENERATE_BATCH = 32


def run_demo(flags: list[str], home: str) -> tuple[dict[str, Any], float, float]:
    """What it printed, its seconds, and the worker's peak memory in GB."""
    command = [sys.executable, "-m", "evomesh", "demo", "--json", *flags]
    started = time.monotonic()
    peak = 0
    printed = Path(home) / "printed.json"
    with printed.open("w") as output:
        variables = os.environ | {"EVOMESH_HOME": home}
        demo = psutil.Popen(command, cwd=home, env=variables, stdout=output, stdin=subprocess.DEVNULL)
    while demo.poll() is None:
        with suppress(psutil.Error):
            workers = [child for child in demo.children() if child.cmdline()[-1:] == ["rl_worker"]]
            peak = max([peak, *(worker.memory_info().rss for worker in workers)])
        time.sleep(0.25)  # the worker keeps freed memory until its run ends, so sampling sees the peak
    if demo.returncode:
        sys.exit("The demo failed.")
    return json.loads(printed.read_text()), time.monotonic() - started, peak / 1e9


async def play_plainly(published: dict[str, Any]) -> float:
    from evomesh.model.quantization import import_bitsandbytes

    import_bitsandbytes()  # or peft would have it ask the Hub for a kernel
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    adapter, dataset = (Path(url2pathname(urlsplit(published[key]).path)) for key in ("model_url", "repo_url"))
    tokenizer = AutoTokenizer.from_pretrained(published["model_id"], padding_side="left")
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(published["model_id"], dtype="float32"), adapter
    )
    rows = parquet.read_table(dataset / "data" / "test-00000.parquet").to_pylist()
    tasks = [Task(row["task_id"], json.loads(row["task"])) for row in rows if row["step"] == 0]
    episodes = [Fetch().episode(task) for task in tasks]
    playing = [(episode, await episode.reset()) for episode in episodes]
    solved = 0
    while playing:
        batch = playing[:GENERATE_BATCH]
        del playing[:GENERATE_BATCH]
        chats = [messages for _, messages in batch]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=32, do_sample=False)
        replies = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        for (episode, messages), reply in zip(batch, replies, strict=True):
            feedback = await episode.step(reply)
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": feedback.observation}]
            solved += bool(feedback.success)
            if not feedback.done:
                playing.append((episode, messages))
    return solved / len(tasks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", help="default: the demo's own")
    parser.add_argument("--port-offset", type=int, default=700)
    arguments = parser.parse_args()
    forget_settings()
    runs = []
    for seed in arguments.seeds:
        with TemporaryDirectory() as home:
            flags = ["--seed", str(seed), "--port-offset", str(arguments.port_offset)]
            printed, seconds, memory = run_demo(flags + (["--steps", arguments.steps] if arguments.steps else []), home)
            scores = printed["completed"]["fitness_metrics"]
            weights = "model_url" in printed["published"]
            runs.append(
                {
                    "seed": seed,
                    "tasks": int(scores["eval_tasks"]),
                    "before": scores["baseline_success_rate"],
                    "after": scores["task_success_rate"],
                    "plain_generate": asyncio.run(play_plainly(printed["published"])) if weights else 0.0,
                    "seconds": round(seconds),
                    "worker_gb": round(memory, 2),
                }
            )
    print(json.dumps({"model": printed["completed"]["model_id"], "runs": runs}))
    learnt = all(run["before"] < 0.4 and run["after"] >= 0.9 for run in runs)
    sys.exit(0 if learnt and all(abs(run["after"] - run["plain_generate"]) <= 0.05 for run in runs) else 1)


if __name__ == "__main__":
    main()
