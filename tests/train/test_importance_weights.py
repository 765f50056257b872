"""The correction for a sampler whose probabilities differ from the trainer's."""

import math
from random import Random
from statistics import fmean

import pytest
import torch

from evomesh.core.run_config import RunConfig
from evomesh.model import hardware
from evomesh.model.ranks import ALONE
from evomesh.model.sampling import Turn
from evomesh.train.learner import Example, Learner
from tests.support.models import load_policy, random_model

RATIOS = [0.5, 1.0, 1.5, 8.0]  # the trainer's probability of each token, over the sampler's


@pytest.mark.parametrize(
    ("precision", "weights", "clipped"), [("bfloat16", [0.5, 1.0, 1.5, 2.0], 0.25), ("float32", [1.0] * 4, 0)]
)
def test_each_token_is_weighted_by_its_own_truncated_ratio(tmp_path, precision, weights, clipped):
    hardware.set_precision(precision)
    random_model(tmp_path)
    policy = load_policy(tmp_path)
    turn = Turn([3, 4, 5], Random(0), [6, 7, 8, 9])
    logprobs = policy.engine.score([turn], 1.0).logprobs_T
    turn.logprobs = (logprobs - torch.tensor(RATIOS).log()).tolist()
    expected = torch.autograd.grad(-(torch.tensor(weights) * logprobs).mean(), list(policy.parameters.values()))

    found = {}
    for name, parameter in policy.parameters.items():
        parameter.register_hook(lambda gradient, name=name: found.update({name: gradient.clone()}))
    metrics = Learner(policy, RunConfig(), ALONE, lambda: None).update([Example(turn, 1.0)], 4, 1e-3)

    torch.testing.assert_close([found[name] for name in policy.parameters], list(expected), atol=1e-4, rtol=1e-2)
    assert metrics["loss"] == pytest.approx(-fmean(weights), abs=1e-4)
    assert metrics["importance_clipped_share"] == clipped
    assert metrics["sampler_gap"] == pytest.approx(math.log(8), abs=1e-4)
    assert metrics["sampler_gap_mean"] == pytest.approx(fmean(abs(math.log(ratio)) for ratio in RATIOS), abs=1e-4)
