"""The dashboard, in a real browser, on a real mesh."""

import re
from pathlib import Path

from playwright.async_api import expect
from sqlalchemy import insert, update

from evomesh.core.run_config import RunConfig
from rl_coordinator.tables import batches, runs
from tests.support.agents import order
from tests.support.browser import chromium, fits_a_phone, region, shows, tab_to
from tests.support.episodes import calling, tool, upload

ROLES = "coordinator", "controller", "publisher"
HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script> &amp; " + "long" * 40
TOKEN = "let-me-in-0123"


async def test_a_run_from_the_form_through_its_curves_to_one_task_before_and_after(mesh, novice):
    await mesh.start(*ROLES)
    async with chromium(mesh.coordinator.url) as page:
        await page.goto("/")
        await shows(page.locator("main"), "No worker is connected", "Nothing waits", "No runs yet", "degraded")

        await tab_to(page, "Start a run")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("heading", name="Start a run")).to_be_focused()
        for label, text in (("environment", "fetch"), ("base model", "tiny"), ("steps", "0"), ("training run", "one")):
            await tab_to(page, label)
            await page.keyboard.type(text)
        await page.keyboard.press("Enter")
        await shows(page.get_by_role("alert"), "steps: must be 1 or more")
        await page.get_by_text("More settings").click()
        for label, text in {"steps": "6", "learning rate": "2e-3", "eval tasks": "16", "validate every": "2"}.items():
            await page.get_by_label(label, exact=True).fill(text)
        assert await fits_a_phone(page)
        await page.get_by_role("button", name="Start the run").click()
        await shows(page.locator("main"), "pending", "waiting for a worker", "has not been tested")

        await mesh.start("worker", EVOMESH_MODEL_ALIASES={"tiny": novice})
        await shows(page.locator("main"), "completed", "6 of 6", "passed", "file://")  # without a reload
        status = await mesh.status("one")
        rates = status["baseline_success_rate"], status["task_success_rate"]
        before, after = (f"{int(1000 * rate + 0.5) / 10:g}%" for rate in rates)
        curve = region(page, "Held-out success").get_by_role("img")
        await expect(curve).to_have_accessible_name(re.compile(f"Validation from .*; Test from {before} to {after}"))
        for title in ("Reward", "KL", "Entropy"):
            await expect(region(page, title).locator("canvas")).to_be_visible()
        await page.get_by_text("The curves as a table").click()
        for title, rows in (("Validation", [2, 4, 6]), ("Test", [0, 7])):
            cells = await page.locator(f"details td[data-title='{title}']").all_inner_texts()
            assert [row for row, cell in enumerate(cells) if "%" in cell] == rows
        assert await fits_a_phone(page)

        await page.get_by_role("slider").fill("1")
        await expect(page).to_have_url(re.compile(r"#/runs/one\?step=1$"))
        await shows(region(page, "Training episodes"), "Step 1", "seek", "1 to 8 of 32")
        await page.get_by_role("link", name="learnt").click()
        chosen = region(page, "Before and after").get_by_role("link", name="Bring the").first
        await chosen.click()
        await shows(page.locator("h1"), "One task, twice")
        await page.go_back()
        await expect(chosen).to_be_focused()
        await expect(chosen).to_be_in_viewport()
        await page.keyboard.press("Enter")
        await shows(region(page, "Before training"), "System prompt", "seek", "failed")
        await shows(region(page, "After training"), "Agent, turn 3", "reward +1", "solved")

        await tab_to(page, "Previous turn")
        await page.keyboard.press("Enter")
        await shows(page.locator("main"), "Turn 2 of 3")
        await page.reload()  # the link holds the turn
        await shows(region(page, "After training"), "Agent, turn 2")
        await expect(region(page, "After training")).not_to_contain_text("solved")
        await page.get_by_role("button", name="Replay").click()
        await shows(region(page, "After training"), "solved")
        assert await fits_a_phone(page)

        await mesh.train("idle", steps=2, patience=2, temperature=0.01, learning_rate=1e-9, batch_size=1)
        await mesh.train("weak", steps=1, learning_rate=1e-9)
        await mesh.train("endless", steps=100_000, patience=100_000, device="cuda")
        await page.goto("/#/runs/idle")
        await shows(page.get_by_role("alert"), "Nothing was learnt", "no variance in rewards")
        await page.goto("/#/runs/weak")
        await shows(page.locator("main"), "did not pass the gate", "hardly learns", "dataset only")
        await page.get_by_role("link", name="Train further").click()
        carried_over = {"environment": "fetch", "from run": "weak", "eval tasks": "16", "learning rate": "1e-9"}
        for label, value in carried_over.items():
            await expect(page.get_by_label(label, exact=True)).to_have_value(value)
        await page.get_by_text("More settings").click()
        await page.get_by_label("kl coef").fill("0.125")
        await page.goto("/#/start?algorithm=GRPO")
        await shows(page.get_by_role("note"), "algorithm")
        assert "0.125" not in await page.evaluate("[...document.querySelectorAll('input')].map((input) => input.value)")
        await page.goto("/#/")
        await shows(region(page, "Queue"), "endless", "It asks for cuda")
        await shows(region(page, "Workers"), "cpu", "idle")
        await page.goto("/#/start")
        await page.get_by_label("environment", exact=True).select_option("search")
        await shows(page.locator("main"), "two-hop questions")
        await page.goto("/#/runs/endless")
        await shows(page.get_by_role("note"), "It asks for cuda")
        await page.get_by_role("button", name="Cancel run").click()
        await shows(page.get_by_role("status"), "is cancelled")
        assert (await mesh.status("endless"))["status"] == "cancelled"

        await page.get_by_role("link", name="Runs", exact=True).click()
        for run_id in ("one", "weak"):
            await page.get_by_label(f"Compare {run_id}").check()
        await mesh.train("newer", device="cuda")
        await shows(page.locator("table"), "newer")
        await expect(page.get_by_label("Compare weak")).to_be_focused()
        await page.get_by_role("link", name="Compare the two").click()
        await expect(region(page, "Reward").get_by_role("img")).to_have_accessible_name(
            re.compile("one from.*weak from")
        )
        await shows(region(page, "Settings that differ"), "learning_rate", "0.002", "1e-9")
        await page.get_by_role("link", name="Publications").click()
        await shows(page.locator("h1"), "Publications")  # the page before has such rows too
        await shows(
            page.get_by_role("row", name="weak"), "refused", "not shown to be better", "dataset only", "Dataset"
        )
        await shows(page.get_by_role("row", name="agentgym-one"), "passed", "Model")
        assert await fits_a_phone(page)


async def test_a_population_its_champion_and_the_decisions(mesh, outsider, novice):
    await mesh.start(*ROLES, "worker", EVOMESH_MODEL_ALIASES={"tiny": novice})
    async with chromium(mesh.coordinator.url) as page:
        for name in ("agents", "populations", "publications", "episodes", "rejected"):
            await page.goto(f"/#/{name}")
            await expect(page).to_have_title(f"{name.title()} · evomesh")
            await expect(page.locator(".empty").first).to_be_visible()

        sizes = {"population_size": 2, "interval": 3, "generations": 2, "validation_tasks": 8, "target": 2, "seed": 0}
        training = {"eval_tasks": 16, "learning_rate": 2e-3, "group_size": 8}
        await order(
            mesh, "populations", environment="fetch", base_model="tiny", population_id="pop", **sizes, training=training
        )
        await page.goto("/#/populations")
        await page.get_by_role("link", name="pop", exact=True).click()
        await outsider.wait("champion.changed")
        await shows(page.locator("h1"), "completed")
        picture = page.get_by_role("group", name="Lineage")
        assert await picture.get_by_role("link").count() == 4
        assert await picture.locator("path").count() == 2
        assert await fits_a_phone(page)
        await tab_to(page, "Generation 2, member 1")
        await page.keyboard.press("Enter")
        await shows(page.locator("h1"), "pop-g2-m1")

        await page.get_by_role("link", name="Agents").click()
        await shows(region(page, "Champions"), "pop-winner", "champion", "passed", "sign test")
        await shows(region(page, "Decisions"), "promote", "evolution")
        assert await fits_a_phone(page)


async def test_text_stays_text_and_a_rejected_event_is_corrected(mesh, outsider):
    await mesh.start(*ROLES)
    messages = [
        {"role": "system", "content": f"system {HOSTILE}"},
        {
            "role": "user",
            "content": [{"type": "text", "text": HOSTILE}, {"type": "image_url", "image_url": {"url": "x"}}],
        },
        calling(HOSTILE, {"to": HOSTILE}, reasoning=f"pondering {HOSTILE}"),
        {"role": "tool", "content": f"result {HOSTILE}"},
        {"role": "assistant", "content": f"<think>musing</think>answer {HOSTILE}"},
    ]
    await upload(mesh, [{"messages": messages, "tools": [tool(HOSTILE)], "note": HOSTILE}])
    await outsider.send("geometry.event.v1", {"session_id": "seen", "query": HOSTILE})
    await outsider.send("train.requested", {"environment": "fetch", HOSTILE: 1})
    async with chromium(mesh.coordinator.url) as page:
        await page.goto("/#/episodes")
        await page.get_by_role("link", name="<img").click()
        await shows(page.locator("main"), "System prompt")
        for summary in await page.get_by_text(re.compile("^(Tools|Metadata)")).all():
            await summary.click()
        await shows(
            page.locator("main"), *(f"{word} {HOSTILE}" for word in ("system", "result", "answer")), "[image_url]"
        )
        await expect(page.locator(".reasoning pre")).to_have_text([f"pondering {HOSTILE}", "musing"])
        assert await page.locator("main img, main script").count() == 0
        assert await fits_a_phone(page)
        await page.go_back()
        await page.get_by_role("link", name=re.compile("^[0-9a-f-]{36}$")).click()
        await shows(region(page, "1 event"), HOSTILE)

        await page.goto("/#/runs/%3Cb%3E%zz")
        await shows(page.get_by_role("alert"), "There is no run '<b>%zz'")
        await page.goto("/#/rejected")
        await shows(page.locator("table"), HOSTILE, "unknown key")
        assert await fits_a_phone(page)
        await page.get_by_role("button", name="Replay…").click()
        await page.get_by_role("button", name="Send again").click()
        await shows(page.get_by_role("dialog"), "still invalid")
        await page.get_by_label("Message", exact=True).fill("{")
        await page.get_by_role("button", name="Send again").click()
        await shows(page.get_by_role("dialog"), "not JSON")
        await page.get_by_label("Message", exact=True).fill('{"environment": "fetch", "training_run_id": "fixed"}')
        await page.get_by_role("button", name="Send again").click()
        await shows(page.locator("table"), "replayed")
        await page.goto("/#/runs")
        await shows(page.locator("table"), "fixed")

        await page.goto("/#/start?steps=7")
        Path("my sums.csv").write_text("Note;Sum;answer\n" + "".join(f"-;{n} + 0;{n}\n" for n in range(30)))
        await page.get_by_label("file", exact=True).set_input_files(Path("my sums.csv").resolve())
        await shows(page.get_by_role("alert"), "Not stored", "“prompt column”")
        await page.get_by_label("prompt column").fill("Sum")
        await page.get_by_role("button", name="Upload again").click()
        await shows(region(page, "Your own tasks"), "stored as my-sums", "few test tasks")
        await expect(page.get_by_label("environment", exact=True)).to_have_value("my-sums")
        await page.get_by_role("button", name="Start the run").click()
        await shows(page.locator("main"), "my-sums", "waiting for a worker")
        newest, *_ = await mesh.jobs()
        assert newest["config"]["steps"] == 7
        assert newest["config"]["algorithm"] is None


async def test_it_asks_for_the_token_follows_the_scheme_and_says_what_is_down(mesh):
    await mesh.start("coordinator", "controller", EVOMESH_API_TOKEN=TOKEN)
    async with chromium(mesh.coordinator.url) as page:
        response = await page.goto("/#/runs?status=failed")
        assert "default-src 'self'" in response.headers["content-security-policy"]
        for typed, words in (("wrong", "That token is wrong"), (TOKEN, "No run is failed")):
            await expect(page.get_by_label("Token")).to_be_focused()
            await page.get_by_label("Token").fill(typed)
            await page.keyboard.press("Enter")
            await shows(page.locator("main"), words)
        assert TOKEN not in page.url

        colours = set()
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            colours.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(colours) == 2

        await page.goto("/")
        await shows(page.locator(".tile", has_text="hf-publisher").first, "down", "does not answer")
        await page.get_by_role("button", name="Sign out").click()
        await page.get_by_label("Token").fill(TOKEN)
        await page.keyboard.press("Enter")
        await shows(page.locator("main"), "No runs yet")
        await mesh.stop("coordinator")
        await shows(page.locator("main.stale"), "The coordinator does not answer", "No runs yet")


async def test_a_long_runs_curves_are_thinned_and_keep_their_ends_and_validations(mesh):
    def fill(sql):
        sql.execute(update(runs).values(step=4001))
        steps = [("baseline", 0), *(("step", step) for step in range(1, 4002)), ("final", 4001)]
        rows = [{"kind": kind, "step": step, "metrics": {}} for kind, step in steps]
        sql.execute(insert(batches).values(run=1, key="", episodes=1, catalogued=True), rows)

    await mesh.start("coordinator")
    await mesh.train("long", steps=4001, validate_every=7)
    await mesh.coordinator.process.database.run(fill)
    curves = (await mesh.coordinator.http.get("/internal/dashboard/runs/long/curves")).json()
    steps = [batch["step"] for batch in curves["batches"]]
    assert steps[:4] == [0, 9, 14, 18]
    assert steps[-2:] == [4001, 4001]
    assert len(steps) < 1000
    assert curves["episodes"] == 4003


async def test_the_form_has_every_setting_of_the_run_config_with_its_help(mesh):
    await mesh.start("coordinator")
    async with chromium(mesh.coordinator.url) as page:
        await page.goto("/#/start")
        for name, field in RunConfig.model_fields.items():
            await expect(page.locator(f"#hint-{name}")).to_have_text(field.description.replace("`", ""))
        default = RunConfig.model_fields["group_size"].default
        await expect(page.locator("#group_size")).to_have_attribute("placeholder", str(default))
