"""A worker checks and loads models in some threads while it trains or serves in others."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from transformers import AutoConfig, PreTrainedModel

from evomesh.envs.fetch import Fetch
from evomesh.model.construction import load_model, skeleton
from tests.support.models import random_model
from tests.support.toys import WatchedTrainer


def test_models_that_are_built_side_by_side_leave_the_process_as_it_was(tmp_path):
    random_model(tmp_path, tie_word_embeddings=True)
    tie_weights = PreTrainedModel.tie_weights
    start = Barrier(4)

    def build(number):
        start.wait()
        if number % 2:
            return skeleton(AutoConfig.from_pretrained(tmp_path, dtype="bfloat16"))
        return load_model(tmp_path, torch.bfloat16, torch.device("cpu"))

    with ThreadPoolExecutor(4) as threads:
        models = list(threads.map(build, range(24)))

    assert torch.get_default_dtype() == torch.float32
    assert PreTrainedModel.tie_weights is tie_weights
    assert all(model.lm_head.weight is model.model.embed_tokens.weight for model in models)


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_step_is_the_same_while_another_thread_builds_a_model_in_bf16(novice, algorithm):
    calm, disturbed = (WatchedTrainer(novice, Fetch(), algorithm=algorithm) for _ in range(2))
    calm.step(1)
    torch.set_default_dtype(torch.bfloat16)
    try:
        disturbed.step(1)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(disturbed.weights(), calm.weights(), atol=0, rtol=0)
