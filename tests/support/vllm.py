"""A double of vLLM's server, on stock transformers and peft. It faces the real client.

As in vLLM, cached prefixes go by an adapter's name and path. Other weights under both keep them, with status 200.
"""

import copy
import json
import threading
from contextlib import contextmanager

import llguidance.hf
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.web import website

BASE = "base"


class Vllm:
    def __init__(self, folder):
        self.base = AutoModelForCausalLM.from_pretrained(folder).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.adapters = {}  # by name: its path and its model
        self.loads = []  # names
        self.most_adapters = 0
        self.max_rank = 16
        self.crashed_for = 0  # requests, in which only its engine is gone
        self.processes_logprobs = True
        self.ignores_adapters = False
        self.keeps_first_adapter = False
        self.cache_key = lambda name, path: (name, path)
        self.before_sampling = lambda body: None
        self._cached = {}  # by key: the weights that computed its prefixes
        self._hang_ups = 0
        self._lock = threading.Lock()

    def restart(self, hang_ups=3):
        self.adapters.clear()
        self._cached.clear()
        self._hang_ups = hang_ups

    def answer(self, request):
        with self._lock, torch.no_grad():
            body = json.loads(request.body or "{}")
            if body.get("stop_token_ids"):  # a probe has none
                self.before_sampling(body)
            if self._hang_ups:
                self._hang_ups -= 1
                return None
            if self.crashed_for:
                self.crashed_for -= 1
                status, reply = 500, "EngineCore encountered an issue."
            else:
                status, reply = getattr(self, "_" + request.path.removeprefix("/v1").removeprefix("/"))(body)
        if status != 200:
            reply = {"error": {"message": reply, "code": status}}
        return status, {}, (reply if isinstance(reply, str) else json.dumps(reply)).encode()

    def _health(self, _):
        return 200, ""

    def _models(self, _):
        adapters = [{"id": name, "root": path, "parent": BASE} for name, (path, _) in self.adapters.items()]
        return 200, {"data": [{"id": BASE, "root": "", "parent": None, "max_model_len": 500}, *adapters]}

    def _load_lora_adapter(self, body):
        name = body["lora_name"]
        if name in self.adapters and not body.get("load_inplace"):
            return 400, f"The lora adapter '{name}' has already been loaded."
        adapted = PeftModel.from_pretrained(copy.deepcopy(self.base), body["lora_path"])
        if adapted.peft_config["default"].r > self.max_rank:
            return 500, f"LoRA rank is greater than max_lora_rank {self.max_rank}."
        model = self.base if self.ignores_adapters else adapted.merge_and_unload()
        if self.keeps_first_adapter:
            model = self._cached.setdefault("first", model)
        self.adapters[name] = (body["lora_path"], model)
        self.loads.append(name)
        self.most_adapters = max(self.most_adapters, len(self.adapters))
        return 200, f"Success: LoRA adapter '{name}' added successfully."

    def _unload_lora_adapter(self, body):
        return (200, "Success") if self.adapters.pop(body["lora_name"], None) else (404, "It cannot be found.")

    def _completions(self, body):
        name = body["model"]
        if name != BASE and name not in self.adapters:
            return 404, f"The model `{name}` does not exist."
        path, model = self.adapters.get(name, ("", self.base))
        prompt = body["prompt"]
        assert "prompt_logprobs" not in body, "that crashes a real server with adapters, if it is busy"
        of_prefix = self._cached.setdefault(self.cache_key(name, path), model)
        cache = of_prefix(torch.tensor([prompt[:-1]])).past_key_values
        chunks = [
            {"choices": [{"token_ids": [token], "logprobs": {"token_logprobs": [logprob]}}]}
            for token, logprob in self._sample(model, cache, prompt[-1], body)
        ]
        return 200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"

    def _sample(self, model, cache, token, body):
        generator = torch.Generator().manual_seed(body["seed"])
        grammar = body.get("structured_outputs", {}).get("grammar")
        matcher = grammar and llguidance.LLMatcher(llguidance.hf.from_tokenizer(self.tokenizer), grammar)
        for _ in range(body["max_tokens"]):
            raw = model(torch.tensor([[token]]), past_key_values=cache).logits[0, -1]
            logits = raw / (body["temperature"] or 1)
            if matcher:
                logits[torch.tensor(list(matcher.compute_logit_bias()))[: len(logits)] == 0] = -torch.inf
            if body["temperature"]:
                token = torch.multinomial(logits.softmax(0), 1, generator=generator).item()
            else:
                token = logits.argmax().item()
            yield token, (logits if self.processes_logprobs else raw).log_softmax(0)[token].item()
            if token in body["stop_token_ids"]:
                return
            if matcher:
                matcher.consume_token(token)


@contextmanager
def vllm(folder):
    """Yields the double, with its `url`."""
    server = Vllm(folder)
    with website(server.answer) as url:
        server.url = f"{url}/v1"
        yield server
