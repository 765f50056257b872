"""Publishing with the real client, to a double of the Hub."""

import asyncio
import itertools
import json
import re
import subprocess
import sys
import time
from contextlib import nullcontext
from xml.etree import ElementTree

import pytest
from huggingface_hub import ModelCard, constants
from huggingface_hub.utils import validate_repo_id
from hypothesis import example, given
from hypothesis import strategies as st

from evomesh.core.errors import Invalid
from evomesh.infra.storage.hub_access import require_write_access
from hf_publisher.destinations.repositories import name_of_run
from tests.support.broker import BENCHMARK, free_port, until
from tests.support.commands import EVOMESH
from tests.support.episodes import chat, load, publish, upload
from tests.support.hub import TOKEN, reply

ON_HUB = {"HF_TOKEN": TOKEN, "HF_ORG": "acme"}
NAME = "acme/agentgym-run"
RUN_IDS = st.from_regex(r"[aB_-]{1,4}|a{85,99}[b-]", fullmatch=True)


@pytest.fixture
async def mesh(hub, mesh, novice):
    card = b"---\nlicense: other\nlicense_name: kind\nlicense_link: LICENSE\n---\n"
    hub.add("model", "org/tiny", {file.name: file.read_bytes() for file in novice.iterdir()} | {"README.md": card})
    await mesh.start("coordinator")
    return mesh


async def train(mesh, run_id="run", **fields):
    await mesh.start("worker")
    await mesh.train(run_id, base_model="org/tiny", **fields)


def scope(org, permission):
    return {"entity": {"type": "org", "name": org}, "permissions": [permission]}


def commits(hub, name=NAME):
    """The commits of the model and of the dataset, without a new repository's initial commit."""
    return [len(hub[kind, name].commits) - 1 for kind in ("model", "dataset")]


@given(st.sets(RUN_IDS, min_size=2, max_size=8))
@example({"a-b", "a--b", "a---b", "-a-b", "a-b-", "-", "x" * 87, "x" * 88, "x" * 100})
def test_every_run_id_has_a_legal_name_of_its_own(run_ids):
    names = set(map(name_of_run, run_ids))
    for name in names:
        validate_repo_id(f"acme/{name}")
    assert len(names) == len(run_ids)
    assert name_of_run("Run_7-b") == "agentgym-Run_7-b"


async def test_a_run_is_two_private_tagged_commits_that_the_usual_libraries_load(mesh, hub, outsider):
    await mesh.start("publisher", **ON_HUB)
    await train(mesh)
    published = await outsider.wait("model.published")
    model = hub["model", NAME]
    dataset = hub["dataset", NAME]
    assert commits(hub) == [1, 1]
    assert model.private is True
    assert dataset.private is True
    assert list(model.tags.values()) == [published["revision"]]
    assert list(dataset.tags.values()) == [dataset.sha()]
    assert published["hf_id"] == NAME
    assert published["dataset_id"] == NAME
    assert published["repo_url"] == f"{hub.url}/datasets/{NAME}"
    assert (await outsider.wait(BENCHMARK))["picture_url"] == f"{hub.url}/{NAME}/resolve/{model.sha()}/results.svg"
    assert {name: len(rows) for name, rows in load(dataset.files).items()} == {"train": 160, "test": 32}
    texts = [text for text in ElementTree.fromstring(model.files["results.svg"]).itertext() if text.strip()]
    assert texts[texts.index("After") + 1] == f"{published['gate']['trained']:.0%}"

    card = ModelCard(model.files["README.md"].decode())
    assert card.data.base_model == "org/tiny"
    assert card.data.datasets == [NAME]
    assert card.data.license_name == "kind"
    assert card.data.license_link.endswith(f"/org/tiny/blob/{hub['model', 'org/tiny'].sha()}/LICENSE")
    assert card.data.eval_results[0].metric_value == published["gate"]["trained"]
    assert json.loads(re.search(r"```json\n(.*?)```", card.text, re.DOTALL)[1]).keys() > {"seed", "versions"}
    script = re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1] + (
        "from peft import PeftModel\nfrom transformers import AutoModelForCausalLM as Base\n"
        "again = PeftModel.from_pretrained(Base.from_pretrained('org/tiny'), repository)\n"
        "print(again.generate(**inputs, max_new_tokens=3, do_sample=False).tolist() == output.tolist())"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", TOKEN)
        ran = await asyncio.to_thread(subprocess.run, [sys.executable, "-c", script], capture_output=True, text=True)
    assert re.fullmatch(r"find \w+\nTrue\n", ran.stdout), ran.stderr
    assert await until(lambda: mesh.coordinator.metric("agentgym_hf_configured"))


@pytest.mark.parametrize(
    ("settings", "role", "state", "reason"),
    [
        (ON_HUB, "write", "connected", ""),
        (ON_HUB, "read", "disconnected", "may only read"),
        (ON_HUB | {"HF_ORG": "other"}, "write", "disconnected", "no member of HF_ORG"),
        (ON_HUB | {"HF_TOKEN": "stale"}, "write", "disconnected", "Check that HF_TOKEN is valid"),
        ({"HF_TOKEN": TOKEN}, "write", "disabled", ""),
        (ON_HUB | {"EVOMESH_PUBLISH_TO": "local"}, "write", "disabled", ""),
    ],
)
async def test_the_token_is_checked_at_start(mesh, hub, settings, role, state, reason):
    hub.account["auth"]["accessToken"]["role"] = role
    await mesh.start("publisher", **settings)

    async def checked():
        health = await mesh.publisher.wait_health(200)
        return "not checked" not in health.get("reason", "") and health

    health = await until(checked)
    assert health["huggingface"] == state
    assert health["status"] == ("degraded" if reason else "ok")
    assert reason in health.get("reason", "")
    assert hub.steps == ([] if state == "disabled" else ["whoami"])


async def test_the_hub_needs_a_token_and_an_organisation(mesh):
    with pytest.raises(Invalid, match="needs both HF_TOKEN and HF_ORG"):
        await mesh.start("publisher", EVOMESH_PUBLISH_TO="hub", HF_TOKEN=TOKEN)


async def test_a_rate_limit_is_waited_out_and_costs_no_attempt(mesh, hub, outsider, novice):
    limits = {"create": {"RateLimit": '"api";r=0;t=2'}, "put": {"Retry-After": "1"}, "validate": {"Retry-After": "1"}}
    too_early = []
    free_at = 0

    def limit(step, act):
        nonlocal free_at
        if time.monotonic() < free_at and step != "put":  # uploads run in parallel
            too_early.append(step)
        if step not in limits:
            return act()
        free_at = time.monotonic() + (2 if step == "create" else 1)
        return 429, limits.pop(step), b"<html>Slow down</html>"

    await train(mesh)
    await outsider.wait("train.completed")
    await mesh.stop("worker")
    hub.meddle = limit
    await mesh.start("publisher", EVOMESH_PUBLISH_ATTEMPTS=1, **ON_HUB)

    async def waiting():
        return "rate limit" in ((await mesh.status("run"))["publication"]["reason"] or "")

    await until(waiting)
    await mesh.start("worker", EVOMESH_MODEL_ALIASES={"tiny": novice})
    await mesh.train("next", steps=1, publish="none")
    await outsider.wait("train.completed", "next")
    await outsider.wait("model.published")
    assert limits == {}
    assert too_early == []
    assert commits(hub) == [1, 1]
    assert outsider.events("publish.failed") == []


async def test_a_failed_upload_leaves_the_old_revision_and_the_retry_is_one_whole_commit(mesh, hub):
    await mesh.start("publisher", **ON_HUB)
    await upload(mesh, [chat("old", "a", split="validation")])
    assert (await publish(mesh, "set")).json()["private"]
    await upload(mesh, [chat(split, "b", split=split) for split in ("train", "validation", "test")], run_id="new")
    uploads = itertools.count()
    repository = hub["dataset", "acme/set"]
    hub.meddle = lambda step, act: reply({}, 409) if step == "put" and next(uploads) == 1 else act()

    response = await publish(mesh, "set", run_id="new")
    assert response.status_code == 503
    assert len(repository.commits) == 2
    old = repository.files
    job = re.search(r"/agentgym/publications/[\w-]+", response.json()["detail"])[0]

    async def published():
        return (await mesh.coordinator.http.get(job)).json()["event"]

    assert (await until(published))["trajectory_count"] == 3
    assert len(repository.commits) == 3
    assert len(repository.tags) == 2
    assert load(old)["validation"][0]["final_output"] == "a"
    assert [rows[0]["final_output"] for rows in load(repository.files).values()] == ["b"] * 3


async def test_an_existing_repository_is_not_overwritten_and_a_public_one_gets_nothing_private(mesh, hub, outsider):
    hub.add("dataset", "acme/agentgym-RUN", {"theirs.csv": b""})
    hub.add("dataset", "acme/open", {}, private=False)
    await mesh.start("publisher", **ON_HUB)
    await upload(mesh, [chat("q", "a")], run_id="run")
    assert "is public" in (await publish(mesh, "open")).json()["detail"]
    assert (await publish(mesh, "open", private=False)).json()["private"] is False
    await outsider.send("publish.requested", {"training_run_id": "run"})
    assert re.fullmatch(rf"{NAME}\.\w{{8}}", (await outsider.wait("model.published"))["dataset_id"])
    assert hub["dataset", NAME].commits == [{"theirs.csv": b""}]


async def test_a_local_publication_goes_to_the_hub_later_after_a_lasting_failure_and_with_its_override(
    mesh, hub, outsider
):
    await mesh.start("publisher")
    await train(mesh, steps=1, learning_rate=1e-9)
    assert "model_url" not in await outsider.wait("model.published")
    overridden = json.loads((await mesh.command("publish", "run", "--override-gate", "--json")).stdout)
    assert overridden["gate"]["passed"] is False
    assert overridden["gate"]["overridden"] is True
    assert "model_url" in overridden

    await mesh.stop("publisher")
    hub.meddle = lambda step, act: reply({"error": "Busy"}, 500) if step == "commit" else act()
    await mesh.start("publisher", EVOMESH_PUBLISH_ATTEMPTS=2, **ON_HUB)
    failed = await mesh.command("publish", "run")
    assert failed.returncode == 1
    assert hub.steps.count("commit") == 2
    assert "HTTP 500 (Busy)" in failed.stderr
    assert "evomesh publish run" in (await outsider.wait("publish.failed"))["reason"]
    assert (await mesh.publisher.health())[1]["status"] == "degraded"

    hub.meddle = lambda step, act: act()
    for _ in range(2):
        assert f"{hub.url}/{NAME}" in (await mesh.command("publish", "run")).stdout
    assert commits(hub) == [1, 1]
    assert len(outsider.events("model.published")) == 3
    assert b"The operator overrode the gate" in hub["model", NAME].files["README.md"]
    assert (await mesh.status("run"))["publication"]["event"]["hf_id"] == NAME


async def test_a_session_that_grows_during_its_upload_is_still_unpublished(mesh, hub, outsider):
    async def step():
        await outsider.send("geometry.event.v1", {"session_id": "s"})
        await outsider.drained("rl-coordinator", "geometry.event.v1")

    await mesh.start("publisher", **ON_HUB)
    await step()
    loop = asyncio.get_running_loop()

    def step_before_the_commit(name, act):
        if name == "commit":
            asyncio.run_coroutine_threadsafe(step(), loop).result()
        return act()

    hub.meddle = step_before_the_commit
    assert (await publish(mesh, "set")).json()["trajectory_count"] == 1
    assert (await mesh.coordinator.http.get("/agentgym/stats")).json()["unpublished_count"] == 1


async def test_another_organisation_is_another_destination_and_a_revoked_token_shows(mesh, hub, outsider):
    await upload(mesh, [chat("q", "a")], run_id="run")
    for count, org in enumerate(("acme", "robot"), 1):
        await mesh.start("publisher", HF_TOKEN=TOKEN, HF_ORG=org)
        await outsider.send("publish.requested", {"training_run_id": "run"})
        assert (await outsider.wait("model.published", count=count))["dataset_id"] == f"{org}/agentgym-run"
        if org == "acme":
            await mesh.stop("publisher")
    hub.meddle = lambda *_: reply({"error": "Revoked"}, 403)
    assert "HF_TOKEN" in (await publish(mesh, "set", run_id="run")).json()["detail"]
    assert (await mesh.publisher.health())[1]["huggingface"] == "disconnected"


async def test_kill_9_after_each_step_gives_no_second_commit_and_no_second_event(mesh, hub, outsider, monkeypatch):
    await train(mesh)
    await outsider.wait("train.completed")
    for name, value in (ON_HUB | {"NATS_URL": mesh.broker.url, "EVOMESH_HOME": str(mesh.home)}).items():
        monkeypatch.setenv(name, value)

    def state():
        repositories = [(len(repository.commits), repository.tags) for repository in hub.repositories.values()]
        return repr(repositories), len(hub.objects)

    def kill_after_a_change(step, act):
        before = state()
        answer = act()
        if state() == before:
            return answer
        killed.append(step)
        publisher.kill()
        publisher.wait()
        return None

    killed = []
    hub.meddle = kill_after_a_change
    while not outsider.events(BENCHMARK):
        publisher = subprocess.Popen([*EVOMESH, "serve", "publisher", "--port", str(free_port())])
        try:
            await until(lambda: publisher.poll() is not None or outsider.events(BENCHMARK))  # noqa: B023
        finally:
            publisher.kill()
        assert len(killed) < 12
    assert [step for step in killed if step != "put"] == ["create", "commit", "tag"] * 2
    assert commits(hub) == [1, 1]
    assert len(await outsider.stored("model.published")) == 1
    assert list(hub["model", NAME].tags.values()) == [outsider.events("model.published")[0]["revision"]]


@pytest.mark.parametrize(
    ("token", "role_in_org", "problem"),
    [
        ({"role": "fineGrained", "fineGrained": {"global": [], "scoped": []}}, "write", "lacks write access"),
        ({"role": "fineGrained", "fineGrained": {"scoped": [scope("acme", "repo.content.read")]}}, "write", "lacks"),
        ({"role": "fineGrained", "fineGrained": {"scoped": [scope("other", "repo.write")]}}, "write", "lacks"),
        ({"role": "fineGrained", "fineGrained": {"scoped": [scope("Acme", "repo.write")]}}, "write", None),
        ({"role": "write"}, "read", "may only read in HF_ORG"),
    ],
)
def test_a_token_must_be_able_to_write_to_the_organisation(token, role_in_org, problem):
    account = {"name": "robot", "orgs": [{"name": "acme", "roleInOrg": role_in_org}], "auth": {"accessToken": token}}
    with pytest.raises(Invalid, match=problem) if problem else nullcontext():
        assert require_write_access(account, "acme") is None


async def test_xets_token_is_waited_for_after_a_429_and_a_403_is_refused_at_once(mesh, hub, outsider, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    answers = [reply({"error": "No write access"}, 403), (429, {"Retry-After": "1"}, b"")]
    hub.meddle = lambda step, act: answers.pop() if step == "xet_token" else act()
    await mesh.start("publisher", **ON_HUB)
    await upload(mesh, [chat("q", "a")], run_id="run")
    await outsider.send("publish.requested", {"training_run_id": "run"})
    assert "HTTP 403" in (await outsider.wait("publish.failed"))["reason"]
    assert hub.steps.count("xet_token") == 2
    assert (await mesh.publisher.health())[1]["huggingface"] == "disconnected"
