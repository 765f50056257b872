"""Drawing tokens from logits."""

from random import Random

import pytest
import torch

from evomesh.model.sampler import draw_tokens
from evomesh.model.sampling import Diverged, Turn


@pytest.mark.parametrize("vocabulary", [5, 64, 200])
def test_a_token_is_where_the_turns_number_falls_in_the_running_sum(vocabulary):
    logits = 3 * torch.randn(2, vocabulary, generator=torch.Generator().manual_seed(0))
    logits[:, ::3] = -torch.inf
    turns = [Turn([3], Random(seed)) for seed in range(500)]
    rows = [seed % 2 for seed in range(500)]
    draw_tokens(turns, logits, rows, 0.8)

    sums = (logits.double() / 0.8).softmax(-1).cumsum(-1)
    expected = [int((sums[row] <= Random(seed).random()).sum()) for seed, row in enumerate(rows)]
    assert [turn.sampled[0] for turn in turns] == expected


def test_logits_that_are_not_finite_stop_the_run():
    with pytest.raises(Diverged):
        draw_tokens([Turn([3], Random(0))], torch.full((1, 100), torch.nan), [0], 1.0)
