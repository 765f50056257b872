"""Trains on TextCraft with a scripted planner as the teacher, and then with RL. It takes hours on two cores.

The mesh keeps its state until all is done, so a benchmark that was stopped goes on from its last step.
Further flags go to `evomesh train`. Exits with 1 unless the trained model reaches 60% of the held-out goals.
"""

import argparse
import json
import os
import shutil
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from benchmarks._local import episodes_by_kind, evomesh, forget_settings, running
from benchmarks.crafting.server import Crafting, serving
from evomesh.core.env_dialects import DIALECTS
from evomesh.core.hashing import digest
from evomesh.data.splits import TaskSplits
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.envs.servers.remote import numbered_tasks

TARGET = 0.6
# Without max_repeats, the untrained model would spend an hour on repeating its first reply.
EPISODES = ["--horizon", "20", "--max-repeats", "2", "--max-new-tokens", "96"]
TESTING = [*EPISODES, "--eval-tasks", "544", "--memory-budget-gb", "6"]
IMITATION = ["--teacher", "planner", "--epochs", "2", "--warm-start", "36", "--warm-start-batch-size", "2"]
RATES = ["--warm-start-learning-rate", "1e-3", "--learning-rate", "1e-4"]
RL = ["--steps", "12", "--batch-size", "4", "--group-size", "4", "--validate-every", "0"]
TESTS = {"baseline": "before", "warm_start": "after_teacher", "final": "after", "teacher": "teacher"}


def goal_of(episode: Trajectory) -> str:
    return episode.messages[episode.prompt_length - 1]["content"].rpartition("Goal: craft ")[2].removesuffix(".")


def scores(tests: dict[str, list[Trajectory]]) -> dict[str, float]:
    shares = {name: round(fmean(bool(each.success) for each in episodes), 4) for name, episodes in tests.items()}
    return shares | {"tasks": len(tests["after"])}


def with_depths(tests: dict[str, list[Trajectory]], depths: dict[str, int]) -> dict[str, Any]:
    by_depth = {}
    for depth in sorted({depths[goal_of(episode)] for episode in tests["after"]}):
        at_depth = {name: [each for each in test if depths[goal_of(each)] == depth] for name, test in tests.items()}
        by_depth[depth] = scores(at_depth)
    return scores(tests) | {"by_depth": by_depth}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--agentgym", metavar="URL", help="AgentGym's own TextCraft server, to play on afterwards")
    parser.add_argument("--agentgym-goals", default="544", metavar="N", help="default: all that are held out")
    parser.add_argument("--port-offset", type=int, default=600)
    parser.add_argument("--keep", action="store_true", help="keep the mesh's state and the model afterwards too")
    arguments, flags = parser.parse_known_args()
    home = Path(sys.prefix, f"textcraft-{digest(flags)[:8]}")
    home.mkdir(exist_ok=True)

    splits = TaskSplits(numbered_tasks(DIALECTS["textcraft"].tasks))
    crafting = Crafting({task.number for task in splits.draw("train", 544, Random(0))})
    forget_settings()
    # The game prints, and an .env must not reach the mesh.
    with redirect_stdout(sys.stderr), chdir(home), serving(crafting, 36001 + arguments.port_offset) as url:
        urls = {"textcraft": url} | ({"textcraft-agentgym": arguments.agentgym} if arguments.agentgym else {})
        os.environ |= {
            "EVOMESH_HOME": str(home),
            "EVOMESH_PUBLISH_TO": "local",
            "EVOMESH_PLUGINS": str(Path(__file__).parent / "crafting/plugins"),
            "EVOMESH_ENV_SERVERS": json.dumps({name: {"url": url, "concurrency": 32} for name, url in urls.items()}),
        }
        with running(arguments.port_offset, workers=1) as mesh:
            coordinator = mesh.urls["coordinator"]
            settings = [*TESTING, *IMITATION, *RATES, *RL, *flags]
            trained = evomesh(coordinator, "train", "textcraft", "--run-id", "textcraft", *settings)
            played = None
            if arguments.agentgym:
                goals = arguments.agentgym_goals
                settings = ["--run-id", f"agentgym-{goals}", "--from-run", "textcraft", *TESTING, "--eval-tasks", goals]
                played = evomesh(coordinator, "eval", "textcraft-agentgym", *settings)

    episodes = episodes_by_kind(home, trained)
    figures = with_depths({name: episodes[kind] for kind, name in TESTS.items()}, crafting.depths)
    if played:
        # A server numbers its goals in the order in which its file system lists the recipes.
        trained_goals = {goal_of(episode) for episode in episodes["step"] if episode.messages}
        unseen = [each for each in episodes_by_kind(home, played)["final"] if goal_of(each) not in trained_goals]
        figures["agentgym"] = with_depths({"after": unseen}, crafting.depths)
    print(json.dumps(figures | {"model": trained["base_model"], "precision": trained["precision"]}))
    if arguments.keep:
        print(f"The mesh's state is in {home}.", file=sys.stderr)
    else:
        shutil.rmtree(home)
    sys.exit(0 if figures["after"] >= TARGET else 1)


if __name__ == "__main__":
    main()
