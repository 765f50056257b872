"""A test's result as users see it: in `show`, the dashboard and the cards."""

import asyncio
import json
import re
import shutil
from uuid import uuid4

import pytest
from markdown_it import MarkdownIt
from playwright.async_api import expect

from evomesh.contracts.breakdown import Breakdown, LabelReport, ReplyCount
from evomesh.core.redaction import Redactor
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.gate.breakdown import excerpt
from hf_publisher.cards.error_analysis import redact_breakdown
from hf_publisher.cards.markdown import literal, prose, table
from tests.support.browser import chromium, fits_a_phone, region, shows
from tests.support.episodes import folder, jsonl
from tests.support.runners import ended, model_server, start_run, whole_run

HOSTILE = "<img src=x onerror=alert(1)> & [a](b) | `c` #1"
# Each test task's expected answer, and the reply that the model gives. CUT stands for a reply that is cut off.
TESTED = (
    [("cat", "cat")] * 150
    + [("dog", "dog")] * 20
    + [("dog", HOSTILE)] * 30
    + [("dog", "cat")] * 2
    + [(HOSTILE, "cat")] * 3
    + [("cat", "\x1b[31m<b>a wolf")] * 2
    + [("cat", "CUT")]
)


def scripted_reply(body):
    prompt = body["messages"][-1]["content"]
    task_number = int(prompt.split()[-1])
    _, text = TESTED[task_number]
    if text != "CUT":
        return text
    message = {"role": "assistant", "content": "dog"}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": "length"}]}


async def upload(mesh, rows):
    response = await mesh.coordinator.http.put("/agentgym/tasks/mine", content=jsonl(rows))
    response.raise_for_status()


async def test_labels_and_confusions_lead_to_their_wrong_answers(mesh):
    training = ["cat", "cat", "dog", HOSTILE] * 10
    rows = [{"prompt": f"Train {n}", "answer": answer, "split": "train"} for n, answer in enumerate(training)]
    rows += [{"prompt": f"Test {n}", "answer": answer, "split": "test"} for n, (answer, _) in enumerate(TESTED)]
    with model_server(scripted_reply) as server:
        await mesh.start("coordinator", "worker", EVOMESH_MODEL_SERVERS={"pet": {"url": server.url}})
        await upload(mesh, rows)
        done = await mesh.command("eval", "mine", "--base-model", "pet", "--run-id", "pets")
    assert done.stderr.count("The plan") == 1
    for line in (
        r"Success rate +81\.7% \(95% interval .*\), on 208 held-out tasks",
        r"Trivial guess +73\.6%, .* 'cat'",
        r"Wrong answers +38; see `.* show pets --wrong`",
        rf"worst first\n +{re.escape(HOSTILE)} +0% +0 of 3\n +dog +38% +20 of 52\n +cat +98\.0% +150 of 153",
        rf"wrong label: 35\)\n +30 +dog -> {re.escape(HOSTILE)}",
        r"no label: 3 \(1 unfinished\)\n +2 +\\x1b\[31m<b>a wolf",
    ):
        assert re.search(line, done.stdout), done.stdout + done.stderr

    listed = await mesh.command("show", "pets", "--wrong", "--label", "cat")
    assert re.search(r"Prompt +Test 207\nExpected +cat\nReply +dog +\(unfinished\)", listed.stdout)
    assert "\x1b" not in listed.stdout
    assert "Wrong: 38 of 208 tasks. Matching: 3." in listed.stderr
    confused = await mesh.command("show", "pets", "--label", "Dog", "--predicted", "cat", "--json")
    assert sorted(answer["prompt"] for answer in json.loads(confused.stdout)["answers"]) == ["Test 200", "Test 201"]
    mistyped = await mesh.coordinator.http.get("/agentgym/trajectories/wrong?run_id=pets&label=dgo")
    assert mistyped.status_code == 404
    assert "Did you mean 'dog'?" in mistyped.text

    async with chromium(mesh.coordinator.url) as page:
        await page.goto("/#/runs/pets")
        await shows(page.locator(".tiles"), "81.7%", "Trivial guess", "73.6%")
        await shows(region(page, "Plan"), "208 test tasks")
        await expect(region(page, "Unfinished replies").locator("canvas")).to_be_visible()
        await expect(region(page, "Accuracy by label").get_by_role("link")).to_have_text([HOSTILE, "dog", "cat"])
        assert await page.locator("main img, main b").count() == 0
        assert await fits_a_phone(page)
        for title, name, count in (
            ("Accuracy by label", HOSTILE, "1 to 3 of 3"),
            ("Replies that are no label", "3 tasks", "1 to 3 of 3"),
            ("Commonest confusions", f"dog → {HOSTILE}", "1 to 25 of 30"),
        ):
            await page.goto("/#/runs/pets")
            await region(page, title).get_by_role("link", name=name, exact=True).click()
            await shows(page.locator("main"), "got 38 of 208 tasks wrong", count)
        await page.get_by_role("link", name="Next").click()
        await shows(page.locator("main"), "26 to 30 of 30", HOSTILE)
        assert await page.locator("main img").count() == 0
        assert await fits_a_phone(page)


async def test_an_imitation_run_from_its_plan_in_the_form_to_its_card(mesh, outsider, novice, tmp_path, capsys):
    await mesh.start("coordinator", "worker", "publisher", EVOMESH_MODEL_ALIASES={"tiny": novice})
    things = ["apple", "bag", "ball", "basket", "bell", "belt", "book", "boot", "bottle", "bowl"]
    prompts = [f"Bring the {first}, {second}." for first in things for second in things]
    rows = [{"prompt": prompt, "answer": "go cave", "split": "train"} for prompt in prompts[:80]]
    rows += [{"prompt": prompt, "answer": "go cave", "split": "test"} for prompt in prompts[80:97]]
    rows += [{"prompt": prompt, "answer": "take bell", "split": "test"} for prompt in prompts[97:]]  # never taught
    await upload(mesh, rows)

    async with chromium(mesh.coordinator.url) as page:
        await page.goto("/#/start?environment=mine&base_model=tiny&learning_rate=0.01&training_run_id=run")
        await shows(region(page, "Plan"), "imitation (sft)", "20 test tasks", "Time")
        await expect(page.get_by_label("epochs", exact=True)).to_have_attribute("placeholder", "derived")
        await page.get_by_label("epochs", exact=True).fill("4")
        await shows(region(page, "Plan"), "4 epochs", "As you set it")
        async with page.expect_request("**/train/start") as sent:
            await page.get_by_role("button", name="Start the run").click()
        start_request = await sent.value
        given = {"environment", "base_model", "learning_rate", "training_run_id", "epochs"}
        assert start_request.post_data_json.keys() == given
        await shows(page.locator("main"), "completed", "was the best, and is tested")
        await expect(region(page, "Imitation loss").get_by_role("img")).to_have_accessible_name(
            re.compile("Training loss from .*; Validation loss from")
        )
        await expect(region(page, "Unfinished replies")).to_have_count(0)

    published = await outsider.wait("model.published")
    status = await ended(mesh, "run")
    shown = (await mesh.command("show", "run")).stdout
    assert re.search(rf"Checkpoint +step {status['best_step']}, which was the best", shown)
    assert "4 epochs" in shown
    card = (folder(published["model_url"]) / "README.md").read_text()
    assert "| Always the commonest training answer, `go cave` | 85.0% |" in card
    assert "| `take bell` | `go cave` | 3 |" in card
    assert f"checkpoint of step {status['best_step']} of {status['current_epoch']}" in card
    assert f"max_new_tokens={status['plan']['max_new_tokens']}," in card
    assert not re.search(r"\bRL\b|reinforcement|turn\b|turns|horizon|agent\b|clip", card)
    assert "on validation tasks" in (folder(published["model_url"]) / "results.svg").read_text()

    shutil.copytree(mesh.home / "published", tmp_path / "copy")  # datasets would read the home's name as a pattern
    for kind in ("models", "datasets"):
        repository = tmp_path / "copy" / kind / "local/agentgym-run"
        readme = (repository / "README.md").read_text()
        snippet = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[-1]  # it prints the wrong answers
        capsys.readouterr()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(repository)
            patch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
            await asyncio.to_thread(exec, snippet, {})
        printed = capsys.readouterr().out.splitlines()
        assert len(printed) == 3
        for line in printed:
            assert "take bell" in line
            assert line.endswith("-> go cave")


async def test_a_run_without_labels_or_a_final_test_says_so(mesh, novice):
    await mesh.start("coordinator")
    await start_run(mesh, "waiting", environment="fetch", base_model="tiny", device="cuda")
    waiting = await mesh.coordinator.http.get("/agentgym/trajectories/wrong?run_id=waiting")
    assert waiting.status_code == 409
    assert "is pending" in waiting.text

    await mesh.start("worker", EVOMESH_MODEL_ALIASES={"tiny": novice})
    status = await whole_run(mesh, "run", environment="fetch", base_model="tiny", algorithm="baseline", eval_tasks=8)
    response = await mesh.coordinator.http.get("/agentgym/trajectories/wrong?run_id=run")
    wrong_answers = response.json()["answers"]
    assert wrong_answers
    assert len(wrong_answers) == round(8 * (1 - status["task_success_rate"]))
    assert {answer["expected"] for answer in wrong_answers} == {None}
    refused = await mesh.coordinator.http.get("/agentgym/trajectories/wrong?run_id=run&no_label=true")
    assert "no closed set of labels" in refused.json()["detail"]


@pytest.mark.parametrize("text", [HOSTILE, "<b>*a*</b> _b_ ![c](d)", "a\\|<i>b", "```", "a\n\n# b", "http://a.example"])
def test_users_text_stays_text_in_markdown(text):
    markdown = table(["a", "b"], [[literal(text), prose(text)]])
    page = MarkdownIt("commonmark").enable("table").render(markdown)
    assert set(re.findall(r"<(\w+)", page)) == {"table", "thead", "tbody", "tr", "th", "td", "code"}
    assert page.count("<td>") == 2


def test_a_secret_in_a_reply_is_redacted_though_the_excerpt_does_not_show_it_to_be_one():
    long_reply = "word " * 17 + "hf_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3h"  # its excerpt ends inside the token
    replies = [long_reply, "hunter2222"]
    messages = [{"role": "user", "content": "My password: hunter2222"}]
    tested = [Trajectory(id=uuid4(), task_id="t", messages=messages, final_output=text) for text in replies]
    counts = [ReplyCount(reply=excerpt(text), count=1) for text in replies]
    report = LabelReport(scores=[], confused=0, confusions=[], no_label=2, unfinished=0, no_label_replies=counts)
    breakdown = Breakdown(scorer="exact", tasks=2, correct=0, trivial_guess="a", trivial_success_rate=0, labels=report)
    cleaned = redact_breakdown(breakdown, tested, Redactor({})).labels.no_label_replies
    assert [count.reply for count in cleaned] == ["word " * 17 + "[REDACTED]", "[REDACTED]"]
