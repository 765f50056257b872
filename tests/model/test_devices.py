"""What differs between a CPU and a GPU. Each test runs on the device that there is."""

import json
import os
import socket
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.speed.large import SHAPE
from evomesh.core.run_config import RunConfig
from evomesh.envs.fetch import Fetch
from evomesh.model import checks, hardware, memory, ranks
from evomesh.model.base_models import SMALL_MODEL, default_model
from evomesh.model.engines import PlainEngine, TreeEngine, sdpa_attention
from tests.support.models import load_policy, random_model
from tests.support.toys import WatchedTrainer


def test_a_merged_model_gives_what_the_adapter_does(novice, tmp_path):
    trainer = WatchedTrainer(novice, Fetch(), merge=True, learning_rate=0.01)
    ids = torch.tensor([trainer.step(3)[0][0].turns[0].context])
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    trainer.policy.save(adapter)
    trainer.policy.export(tmp_path / "merged")

    def load(folder):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    models = load(novice), PeftModel.from_pretrained(load(novice), adapter, torch_device="cpu"), load("merged")
    base, adapted, merged = (model(ids).logits for model in models)
    assert AutoModelForCausalLM.from_pretrained("merged").dtype == torch.float32
    assert (merged - adapted).norm() < 0.1 * (base - adapted).norm()


def test_a_process_group_sums_on_the_device_and_gathers_objects(monkeypatch):
    """One rank, because NCCL wants a GPU for each."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, loopback)
    dist.init_process_group(ranks.backends(), store=dist.HashStore(), rank=0, world_size=1, timeout=ranks.FOREVER)
    try:
        gradient = torch.arange(4.0, device=hardware.device())
        gathered = [None]
        dist.all_reduce(gradient)
        dist.all_gather_object(gathered, {"loss": 0.5})
        assert gradient.tolist() == [0, 1, 2, 3]
        assert gathered == [{"loss": 0.5}]
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("tune", ["lora", "all"])
@pytest.mark.parametrize(("kind", "engine"), [("qwen3", TreeEngine), ("llama", TreeEngine), ("diffllama", PlainEngine)])
def test_the_parity_check_tells_a_fault_from_the_rounding_of_bf16(tmp_path, monkeypatch, kind, engine, tune):
    monkeypatch.setattr(hardware, "precision", lambda: torch.bfloat16)
    random_model(tmp_path, kind, num_hidden_layers=12, initializer_range=0.6)  # as touchy as a trained one
    policy = load_policy(tmp_path, tune=tune)
    frozen = {weight.dtype for weight in policy.model.parameters() if not weight.requires_grad}
    assert type(policy.engine) is engine
    assert frozen == ({torch.bfloat16} if tune == "lora" else set())


def test_no_kernel_comes_from_the_hub(tmp_path):
    random_model(tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).use_kernels
    assert not load_policy(tmp_path).model.use_kernels


def test_each_rank_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert hardware.device() == torch.device("cuda:3")


def pretend_a_gpu(monkeypatch, free_gb):
    monkeypatch.setattr(hardware, "device", lambda: torch.device("cuda:0"))
    monkeypatch.setattr(hardware, "precision", lambda: torch.bfloat16)
    monkeypatch.setattr(hardware, "free_memory", lambda: int(free_gb * 1e9))


@pytest.mark.parametrize(("free_gb", "model"), [(16, SMALL_MODEL), (23.5, "Qwen/Qwen3-8B")])
def test_a_card_with_24_gb_takes_the_large_model(monkeypatch, free_gb, model):
    pretend_a_gpu(monkeypatch, free_gb)
    assert default_model() == model


@pytest.mark.parametrize(
    ("free_gb", "load_in_4bit", "advice"),
    [(7.5, True, "Lower"), (15.5, False, "Set load_in_4bit"), (15.5, True, None), (23.5, False, None)],
)
def test_the_large_model_fits_a_smaller_card_in_4_bits(monkeypatch, tmp_path, free_gb, load_in_4bit, advice):
    Qwen3Config(**SHAPE).save_pretrained(tmp_path)
    pretend_a_gpu(monkeypatch, free_gb)
    with pytest.raises(checks.ModelTooLarge, match=advice) if advice else nullcontext():
        checks.require_trainable("large", tmp_path, RunConfig(load_in_4bit=load_in_4bit), SMALL_MODEL)


@pytest.mark.parametrize(("precision", "needed"), [("float32", 5.4e9), ("bfloat16", 3.2e9)])
def test_on_a_cpu_the_linear_layers_are_held_once(monkeypatch, precision, needed):
    monkeypatch.setattr(hardware, "device", lambda: torch.device("cpu"))
    hardware.set_precision(precision)
    size = memory.ModelSize(parameters=10**9, linear=10**9)
    assert memory.required_bytes(size, RunConfig(memory_budget_gb=1)) == pytest.approx(needed)


@pytest.mark.parametrize(("has_hardware", "precision"), [(True, torch.bfloat16), (False, torch.float32)])
def test_bf16_is_the_default_only_with_hardware_for_it(monkeypatch, has_hardware, precision):
    monkeypatch.setattr(hardware, "has_bf16", lambda: has_hardware)
    hardware.set_precision("auto")
    assert hardware.precision() == precision


def test_cudnn_attention_is_off(tmp_path):
    random_model(tmp_path)
    torch.backends.cuda.enable_cudnn_sdp(True)
    load_policy(tmp_path)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_the_cache_follows_a_gpus_free_memory_unless_a_budget_is_set(monkeypatch):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3Config(**SHAPE))

    def limits(free_gb, **settings):
        pretend_a_gpu(monkeypatch, free_gb)
        return memory.limits(model, RunConfig(**settings))

    small = limits(7)
    large = limits(67)
    bytes_a_token = 36 * 2 * 8 * 128 * 2
    assert 2e9 < small.cached_nodes * bytes_a_token < 5e9
    assert 25e9 < large.cached_nodes * bytes_a_token < 50e9
    assert small.recompute
    assert not large.recompute
    assert limits(7, memory_budget_gb=4) == limits(67, memory_budget_gb=4)


def test_expanded_heads_attend_as_grouped_queries_do():
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, rows, 16, requires_grad=True) for heads, rows in ((6, 5), (2, 9), (2, 9))]
    mask = torch.full((5, 9), -torch.inf).triu(5)
    weights = torch.randn(1, 6, 5, 16)

    def with_gradients(output):
        return output.cpu(), torch.autograd.grad((output.cpu() * weights).sum(), inputs)

    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, scale=0.3, enable_gqa=True)
    found = sdpa_attention._with_expanded_heads(*(tensor.to(hardware.device()) for tensor in (*inputs, mask)), 0.3)
    torch.testing.assert_close(with_gradients(found), with_gradients(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_the_gpu_benchmark_passes_its_checks_at_a_tiny_size():
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--steps", "1"]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=one_thread, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    _, gradients, learning, ours, plain = map(json.loads, done.stdout.splitlines())
    assert gradients["passed"]
    assert learning["passed"]
    assert ours["sampled_tokens"] == plain["sampled_tokens"] == 32
