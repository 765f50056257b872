"""The kernels in C against torch in fp64, as built for this CPU and for one with only AVX2."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from random import Random
from unittest import mock

import pytest
import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from evomesh.core.cache_folder import cache_folder
from evomesh.model import hardware
from evomesh.model.engines.frozen import FrozenWeights, packed, product
from evomesh.model.engines.llama_pass import LlamaPass
from evomesh.model.engines.trie import ROOT, PrefixTree
from evomesh.model.kernels import attention, library, rows
from evomesh.model.logits import Softmax
from evomesh.model.sampling import SamplingParams, Turn
from tests.support.models import load_policy, random_model

pytestmark = pytest.mark.skipif(
    not (library.suit_this_machine() and shutil.which("gcc")), reason="the kernels need gcc, on Linux with AVX2"
)
BUILDS = {"this-cpu": (), "avx2": ("-march=haswell",)}
TOLERANCES = {torch.float32: 2e-6, torch.bfloat16: 4e-3}  # in bf16, that of rounding the exact result


@pytest.fixture(params=list(TOLERANCES), ids=["fp32", "bf16"], scope="module")
def dtype(request):
    return request.param


@pytest.fixture(params=BUILDS, scope="module")
def kernels(request, dtype):
    return library.Kernels(library.build(dtype, cache_folder() / "kernels", *BUILDS[request.param]))


@pytest.fixture(autouse=True)
def three_threads():
    torch.manual_seed(0)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


def assert_near(found, exact, dtype):
    assert found.shape == exact.shape
    assert (found - exact).norm() <= TOLERANCES[dtype] * exact.norm() + 1e-6


def assert_same_with_gradients(function, reference, *inputs):
    dtype = inputs[0].dtype
    ours = [tensor.detach().requires_grad_() for tensor in inputs]
    wide = [tensor.double().requires_grad_() for tensor in inputs]
    found = function(*ours)
    exact = reference(*wide)
    assert found.dtype == dtype
    assert_near(found, exact, dtype)
    with torch.no_grad():
        assert torch.equal(function(*ours), found)
    slopes = torch.randn_like(found)
    for pair in zip(torch.autograd.grad(found, ours, slopes), torch.autograd.grad(exact, wide, slopes), strict=True):
        assert_near(*pair, dtype)


@pytest.mark.parametrize("shape", [(1, 3, 5), (1, 70, 577), (2, 9, 3, 64)])
def test_the_norm(kernels, dtype, shape):
    inputs = (30 * torch.randn(*shape[:-1], 2 * shape[-1])).to(dtype)[..., : shape[-1]]
    weight = torch.randn(shape[-1]).to(dtype)
    assert_same_with_gradients(
        lambda inputs: rows.normalize(kernels, inputs, weight, 0.5),
        lambda inputs: rms_norm(inputs, shape[-1:], weight.double(), 0.5),
        inputs,
    )


@pytest.mark.parametrize("width", [2, 40, 64])
def test_the_rotation(kernels, dtype, width):
    states = torch.randn(1, 90, 7, width).to(dtype)[:, :, 2:].transpose(1, 2)
    cos, sin = torch.randn(2, 1, 90, width).to(dtype)
    assert_same_with_gradients(
        lambda states: rows.rotate(kernels, states, cos, sin),
        lambda states: apply_rotary_pos_emb(states, states, cos.double(), sin.double())[0],
        states,
    )


@pytest.mark.parametrize("size", [0.01, 3, 300])
@pytest.mark.parametrize("width", [5, 530])
def test_the_activation(kernels, dtype, size, width):
    assert_same_with_gradients(
        lambda joint: rows.swiglu(kernels, joint),
        lambda joint: silu(joint[..., :width]) * joint[..., width:],
        (size * torch.randn(1, 40, 2 * width)).to(dtype),
    )


@pytest.mark.parametrize("vocabulary", [3, 64, 5003])
def test_the_softmax(kernels, dtype, vocabulary, monkeypatch):
    monkeypatch.setattr(library, "load", lambda _: kernels)
    logits = 10 * torch.randn(8, vocabulary) - 200
    logits[1, 1:] = -torch.inf
    logits[6, 1] = torch.nan
    logits[7, -1] = torch.inf
    softmax = Softmax.of(logits, dtype)
    assert_near((softmax.weights_RV / softmax.totals_R[:, None])[:6], logits[:6].double().softmax(-1), dtype)
    assert not softmax.weights_RV[1, 1:].any()
    logprobs = softmax.logprobs(torch.arange(8), torch.zeros(8, dtype=torch.long))
    assert_near(logprobs[:6], logits[:6].double().log_softmax(-1)[:, 0], torch.float32)
    assert logprobs[6:].isnan().all()


def random_paths(nodes):
    rng = Random(nodes)
    tree = PrefixTree()
    while len(tree) < nodes:
        tree.add([len(tree)] * rng.randint(1, 30), rng.randrange(ROOT, len(tree)))
    return tree.paths[:nodes]


def attention_inputs(dtype, nodes, row_count, width, group=3):
    """Laid out as a layer gives them."""
    joint = torch.randn(1, nodes, 2 * group + 4, width).to(dtype).transpose(1, 2)
    query, key, value = joint.split([2 * group, 2, 2], dim=1)
    return query[:, :, -row_count:], key, value


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("nodes", "row_count", "width", "group", "window"),
    [(1, 1, 8, 1, 9), (150, 150, 64, 3, 999), (200, 37, 128, 2, 999), (131, 131, 20, 1, 5), (90, 1, 96, 4, 999)],
)
def test_attention(kernels, dtype, sparse, nodes, row_count, width, group, window):
    paths = [path[-window:] for path in random_paths(nodes)[-row_count:]]
    visibility = attention.Visibility(paths, 64)
    visibility.shares_little = sparse
    mask = torch.zeros(row_count, nodes, dtype=torch.bool)
    for row, path in enumerate(paths):
        mask[row, path.tolist()] = True
    assert_same_with_gradients(
        lambda *inputs: attention.attend(kernels, visibility, *inputs, 0.2),
        lambda *inputs: scaled_dot_product_attention(*inputs, mask, scale=0.2, enable_gqa=True).transpose(1, 2),
        *attention_inputs(dtype, nodes, row_count, width, group),
    )


def test_the_gradient_of_attention_does_not_depend_on_the_threads(kernels, dtype):
    inputs = [tensor.requires_grad_() for tensor in attention_inputs(dtype, 700, 700, 16)]
    output = attention.attend(kernels, attention.Visibility(random_paths(700), 64), *inputs, 0.2)
    gradients = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        gradients.append(torch.autograd.grad(output, inputs, output, retain_graph=True))
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2, atol=0, rtol=0)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("broken", range(3))
def test_attention_passes_on_what_is_not_a_number(kernels, dtype, sparse, broken):
    inputs = attention_inputs(dtype, 40, 40, 16)
    inputs[broken][0, 0, -1, 0] = torch.nan
    visibility = attention.Visibility(random_paths(40), 64)
    visibility.shares_little = sparse
    assert attention.attend(kernels, visibility, *inputs, 0.2)[0, -1, 0].isnan().any()


def fenced(*shape):
    """Random numbers with NaN around them, which a read beyond their ends would bring into the result."""
    wide = torch.full([size + 2 for size in shape], torch.nan, dtype=torch.bfloat16)
    return wide[(slice(1, -1),) * len(shape)].normal_()


@pytest.mark.parametrize("row_count", [1, 7, 16, 17, 33, 48, 49, 800])
def test_products_in_bf16_of_any_shape(row_count):
    """By our kernel on a CPU that gets it, which rounds only once."""
    rounding = 1 if library.load(torch.bfloat16).multiplies else 2
    for inputs, outputs, rank in [(1, 1, 1), (33, 65, 3), (64, 48, 8), (578, 80, 24), (1201, 16, 2), (40, 1300, 600)]:
        weight = fenced(outputs, inputs)
        bias = fenced(outputs)
        weights = packed(weight, bias) or FrozenWeights(weight, bias)
        states = fenced(row_count, inputs)
        gradients = fenced(row_count, outputs)
        low = fenced(row_count, rank)
        up = fenced(rank, outputs)
        down = fenced(inputs, rank).T
        forward = states.double() @ weight.double().T + bias
        for found, exact in [
            (weights.forward(states, plus=(low, up)), forward + low.double() @ up.double()),
            (weights.forward_in_fp32(states), forward),
            (
                weights.backward(gradients, (low, down)),
                gradients.double() @ weight.double() + low.double() @ down.double(),
            ),
            (product(low.T, gradients), low.T.double() @ gradients.double()),
        ]:
            assert (found - exact).norm() <= 4e-3 * rounding * exact.norm() + 0.02 * (rounding - 1)


@pytest.mark.slow
def test_workers_that_build_at_once_get_one_whole_library(tmp_path):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(library.build, [torch.float32] * 2, [tmp_path] * 2)
    assert list(tmp_path.iterdir()) == [first] == [second]
    assert rows.swiglu(library.Kernels(first), torch.tensor([[100.0, 2.0]])).item() == 200


@pytest.mark.slow
@pytest.mark.parametrize("has_home", [False, True])
def test_the_kernels_are_built_even_if_they_can_not_be_cached(tmp_path, monkeypatch, has_home):
    (tmp_path / "file").touch()
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(Path, "home", mock.Mock(side_effect=[tmp_path / "file" if has_home else RuntimeError]))
    kernels = library.load.__wrapped__(torch.float32)
    assert rows.swiglu(kernels, torch.tensor([[100.0, 2.0]])).item() == 200


@pytest.mark.parametrize("reason", ["No such file or directory: 'gcc'", "omp.h is missing"])
def test_without_the_kernels_a_model_still_takes_the_tree_and_the_log_says_why(tmp_path, monkeypatch, caplog, reason):
    monkeypatch.setenv("PATH", str(tmp_path))
    if "omp.h" in reason:
        (tmp_path / "gcc").write_text(f"#!/bin/sh\necho '{reason}' >&2\nexit 1\n")
        (tmp_path / "gcc").chmod(0o755)
    monkeypatch.setattr(library, "load", cache(library.load.__wrapped__))
    random_model(tmp_path / "model")
    assert load_policy(tmp_path / "model").engine.name == "tree"
    (line,) = [message for message in caplog.messages if "Training is slower" in message]
    assert reason in line


@pytest.mark.parametrize(
    ("kind", "options", "settings", "is_covered"),
    [
        ("llama", {}, {}, True),
        ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 51}, {"lora_rank": 3}, True),
        ("mistral", {"sliding_window": None}, {}, True),
        ("qwen2", {}, {}, True),
        ("qwen3", {"head_dim": 24}, {}, True),
        ("mistral", {"sliding_window": 4}, {}, False),
        ("llama", {"hidden_act": "gelu"}, {}, False),
        ("llama", {}, {"tune": "all"}, False),
        ("granite", {"residual_multiplier": 0.3}, {}, False),
    ],
)
def test_a_pass_by_whole_blocks_samples_exactly_what_the_models_own_does(tmp_path, kind, options, settings, is_covered):
    random_model(tmp_path, kind, **options)
    hardware.set_precision("bfloat16")
    policy = load_policy(tmp_path, **settings)
    for name, parameter in policy.model.named_parameters():
        if parameter.requires_grad or "norm" in name:
            parameter.data += 0.05 * torch.randn_like(parameter)

    def sample():
        policy.engine.clear_caches()
        turns = [Turn([3, 4, *range(5 + index, 8 + 2 * index)], Random(index)) for index in range(19)]
        policy.engine.sample(turns, SamplingParams(1.0, 12, frozenset()), lambda: None)
        return [(turn.sampled, turn.logprobs) for turn in turns]

    by_blocks = sample()
    has_kernels = library.load(torch.bfloat16).multiplies and not hardware.on_gpu()
    assert bool(policy.engine._llama_pass) == (is_covered and has_kernels)
    with mock.patch.object(LlamaPass, "of", return_value=None):
        assert sample() == by_blocks
