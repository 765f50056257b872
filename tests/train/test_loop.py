"""The training loop by itself: no broker, no database and no worker."""

from contextlib import closing, nullcontext

import torch
from safetensors.torch import load_file

from evomesh.core.run_config import ALGORITHMS, RunConfig
from evomesh.envs.fetch import Fetch
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.train.algorithms import REGISTRY, make_algorithm
from evomesh.train.context import RunContext
from evomesh.train.loop import train
from tests.support.models import load_policy

SETTINGS = {"steps": 6, "learning_rate": 2e-3, "eval_tasks": 16, "validate_every": 0}


class FolderRecorder:
    def __init__(self, folder, checkpoint=None):
        self.folder = folder
        self.checkpoint = checkpoint
        self.reports = []

    def set_phase(self, phase):
        pass

    def record(self, report):
        self.reports.append(report)
        if report.save_weights:
            weights = self.folder / f"{report.kind}-{report.step}"
            weights.mkdir(parents=True)
            report.save_weights(weights)

    def open_checkpoint(self):
        return nullcontext(self.checkpoint)

    def final_weights(self):
        return load_file(self.folder / "final-6" / "adapter_model.safetensors")


def run(model_folder, recorder, **progress):
    config = RunConfig(**SETTINGS)
    with closing(EnvironmentMixture({"fetch": Fetch()}, config)) as mixture:
        context = RunContext(load_policy(model_folder, **SETTINGS), mixture, config)
        train(make_algorithm(context), recorder, **progress)


def weights_versions(report):
    return {turn.weights_version for episode in report.episodes for turn in episode.turns}


def test_a_run_learns_and_resumes_without_a_broker(novice, tmp_path):
    unbroken = FolderRecorder(tmp_path / "unbroken")
    run(novice, unbroken)
    baseline, *steps, final = unbroken.reports
    assert [report.kind for report in unbroken.reports] == ["baseline", *["step"] * 6, "final"]
    assert baseline.metrics["success_rate"] < 0.2
    assert final.metrics["success_rate"] > 0.8
    assert [weights_versions(report) for report in steps] == [{0}, {1}, {2}, {3}, {4}, {5}]

    resumed = FolderRecorder(tmp_path / "resumed", checkpoint=unbroken.folder / "step-3")
    run(novice, resumed, steps_done=3, tests_done=["baseline"])
    assert [report.step for report in resumed.reports] == [4, 5, 6, 6]
    assert weights_versions(resumed.reports[0]) == {3}
    torch.testing.assert_close(resumed.final_weights(), unbroken.final_weights(), atol=0, rtol=0)


def test_every_algorithm_of_the_run_config_is_registered():
    assert REGISTRY.keys() == ALGORITHMS.keys()
