"""Publishing a model in several forms, and fetching each with `evomesh download`."""

import asyncio
import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.agents import decided, report
from tests.support.episodes import folder
from tests.support.exportable import exportable_model

SECRET = "correct-horse-9f8e7d6c"
SYSTEM_PROMPT = f'Don\'t say "$HOME", `id` or ```.\nEND\nThe key is {SECRET}.'
REDACTED_PROMPT = SYSTEM_PROMPT.replace(SECRET, "[REDACTED]")
ONE_STEP = {"algorithm": "sft", "steps": 1, "eval_tasks": 2, "horizon": 1, "max_new_tokens": 2, "batch_size": 1}


@pytest.fixture
async def mesh(mesh, novice, tmp_path):
    exportable_model(tmp_path / "llama", "llama3", max_position_embeddings=8192)
    Path(".env").write_text(f"SHOP_PASSWORD={SECRET}")
    mesh.settings["EVOMESH_MODEL_ALIASES"] = {"tiny": novice, "llama": tmp_path / "llama"}
    mesh.settings["AGENTGYM_BASE_MODEL"] = "tiny"
    await mesh.start("coordinator", "worker", "publisher", "controller")
    return mesh


def contents(path):
    return {file.name: file.read_bytes() for file in Path(path).iterdir()}


async def refusal(mesh, *arguments):
    done = await mesh.command("download", *arguments)
    assert done.returncode == 1
    return done.stderr


async def test_every_form_is_published_and_downloaded_alike(mesh, outsider):
    await mesh.train("run", base_model="llama", merge=True, gguf=True, system_prompt=SYSTEM_PROMPT, **ONE_STEP)
    await outsider.wait("model.published")
    published = json.loads((await mesh.command("publish", "run", "--override-gate", "--json")).stdout)
    repository = contents(folder(published["model_url"]))

    downloaded = {}
    for form in ("merged", "f16", "q8_0"):
        done = await mesh.command("download", "run", "--form", form, "--output", form)
        assert (done.returncode, done.stdout) == (0, f"{form}\n")
        assert "did not pass the gate" in done.stderr
        downloaded |= contents(form)
    assert set(contents("q8_0")) == {"model-q8_0.gguf", "Modelfile.q8_0"}
    assert {"Modelfile", "model.safetensors"} <= set(contents("merged"))
    assert downloaded.items() <= repository.items()
    assert {name for name in repository.keys() - downloaded if name[0] != "."} == {"README.md", "results.svg"}
    assert not [name for name, content in repository.items() if SECRET.encode() in content]
    assert f'SYSTEM """{REDACTED_PROMPT}' in downloaded["Modelfile.f16"].decode()
    assert "only merged, f16, q8_0." in await refusal(mesh, "run", "--form", "adapter")

    card = repository["README.md"].decode()
    vllm, llama_server, ollama, request = (text for _, text in re.findall(r"(?ms)^(`{3,})sh\n(.*?)^\1$", card))
    assert vllm.startswith("vllm serve . --served-model-name run ")
    assert llama_server.startswith("llama-server --model model-f16.gguf --alias run ")
    assert ollama.startswith("ollama create run --file Modelfile.f16\n")
    # With this function in curl's place, the command prints the body that it would send.
    echoed = await asyncio.to_thread(subprocess.check_output, ["bash", "-c", f"curl() {{ cat; }}\n{request}"])
    assert json.loads(echoed)["messages"][0]["content"].startswith(REDACTED_PROMPT)


async def test_a_form_that_a_run_lacks_is_made_by_the_command_that_the_error_gives(mesh, outsider):
    await mesh.train("run", base_model="llama", **ONE_STEP)
    await outsider.wait("train.completed", "run")
    advice = re.search(r"`evomesh (.*)`", await refusal(mesh, "run", "--form", "q8_0"))[1]
    words = advice.replace("ENVIRONMENT", "fetch").split()
    done = await mesh.command(*words, "--run-id", "again", "--eval-tasks", "2", "--horizon", "1")
    assert done.returncode == 0, done.stderr
    done = await mesh.command("download", "again", "--form", "q8_0", "--json")
    assert json.loads(done.stdout)["files"] == ["model-q8_0.gguf", "Modelfile.q8_0"]
    assert Path("again/model-q8_0.gguf").read_bytes().startswith(b"GGUF")


async def test_a_family_that_is_not_covered_fails_before_its_first_episode(mesh, outsider):
    await mesh.train("run", gguf=True)
    await outsider.wait("train.failed", "run")
    status = await mesh.status("run")
    assert "can't be published as GGUF: it is of the family gpt2" in status["error_message"]
    assert (status["current_epoch"], status["baseline_score"]) == (0, None)
    assert "Run run is failed" in await refusal(mesh, "run")


async def test_a_champion_is_downloaded_and_no_file_is_replaced_unasked_or_by_a_damaged_one(mesh, outsider):
    assert "no run 'fetch', and no champion" in await refusal(mesh, "fetch")
    await report(outsider, [1])
    await mesh.train("run")
    await decided(mesh, "gate_passed")
    done = await mesh.command("download", "fetch", "--json")
    assert "gate" not in done.stderr
    assert json.loads(done.stdout) | {"files": []} == {"run_id": "run", "form": "adapter", "folder": "run", "files": []}
    whole = contents("run")
    assert whole.items() <= contents(folder((await outsider.wait("model.published", "run"))["model_url"])).items()

    Path("run/adapter_config.json").write_text("mine")
    assert "has another adapter_config.json" in await refusal(mesh, "run")
    done = await mesh.command("download", "run", "--overwrite")
    assert done.stderr == "Downloading adapter_config.json\n"
    assert contents("run") == whole

    [stored] = mesh.home.glob("artifacts/runs/*/*/model/adapter_model.safetensors")
    stored.write_bytes(b"damaged")
    assert "adapter_model.safetensors does not match its checksum" in await refusal(mesh, "run", "-o", "new")
    assert contents("new") == {}
    response = await mesh.coordinator.http.get("/agentgym/train/model/run/sha256.json")
    assert response.status_code == 404
