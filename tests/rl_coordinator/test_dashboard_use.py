"""The dashboard stays out of the way: it remembers, links, filters, and starts what the command line can start."""

import asyncio
from pathlib import Path

import pytest
from openpyxl import Workbook
from playwright.async_api import expect

from evomesh.contracts.events.payloads import TrainRequested
from evomesh.core.validation import field_schemas, validate
from tests.support.agents import decided, report
from tests.support.browser import chromium, fits_a_phone, region, shows
from tests.support.runners import ended

OPENING = "Bring the key. " * 20
LONG_ID = "a_run_with_a_long_name_that_has_no_place_for_a_line_break_in_it"


@pytest.fixture
async def mesh(mesh, novice):
    mesh.settings |= {"EVOMESH_MODEL_ALIASES": {"tiny": novice}, "AGENTGYM_BASE_MODEL": "tiny"}
    return mesh


def test_each_json_field_has_an_example_that_is_valid():
    for name, schema in field_schemas(TrainRequested).items():
        if schema["type"] in ("object", "array"):
            validate(TrainRequested, {"environment": "fetch", name: schema["examples"][0]})


async def test_the_form_keeps_its_settings_and_runs_are_shown_for_what_they_are(mesh):
    await mesh.start("coordinator")
    workbook = Workbook()
    for name in ("old", "new"):
        sheet = workbook.create_sheet(name)
        for row in [("prompt", "answer"), *((f"{OPENING}{name} {n}", "go cave") for n in range(30))]:
            sheet.append(row)
    workbook.save("errands.xlsx")

    async with chromium(mesh.coordinator.url) as page:
        main = page.locator("main")
        await page.goto("/#/start")
        await shows(main, "No worker answers")
        await page.get_by_label("environment", exact=True).fill("fetch")
        await page.get_by_label("steps", exact=True).fill("3")
        await page.get_by_text("More settings").click()
        await page.get_by_label("metric", exact=True).select_option("loss")
        await expect(page.get_by_label("mix", exact=True)).to_have_attribute("placeholder", 'such as {"search":0.5}')
        await mesh.start("worker")
        await expect(main).not_to_contain_text("No worker answers")
        await page.get_by_role("button", name="Start the run").click()
        await shows(main, "The run failed")

        async def has_the_settings():
            for label, value in {"environment": "fetch", "steps": "3", "metric": "loss"}.items():
                await expect(page.get_by_label(label, exact=True)).to_have_value(value)

        await page.go_back()
        await has_the_settings()
        await page.go_forward()
        await page.get_by_role("link", name="Start again").click()
        await has_the_settings()

        await page.get_by_label("file", exact=True).set_input_files(Path("errands.xlsx"))
        await shows(main, "Choose one with “sheet”")
        await page.get_by_label("sheet").fill("new")
        await page.get_by_role("button", name="Upload again").click()
        await shows(main, "The tasks are stored as errands")

        await mesh.train(LONG_ID, steps=1, eval_tasks=8, mix={"errands": 1}, publish="none")
        await page.goto(f"/#/runs/{LONG_ID}")
        await shows(region(page, "By environment"), "errands", "fetch", "→")
        await shows(page.locator(".tile", has_text="Gate"), "refused", "sign test")
        await shows(region(page, "Before and after"), "Bring the key. Bring the … ", "Bring the key. new ")

        await mesh.train("stopped", steps=5000, eval_tasks=4, validate_every=0, patience=5000)
        await page.goto("/#/runs/stopped")
        await shows(region(page, "Training episodes"), "Last reply")
        await page.get_by_role("button", name="Cancel run").click()
        await shows(region(page, "Before and after"), "not tested again")
        await expect(region(page, "Before and after")).not_to_contain_text("learnt")
        steps = await page.locator("line-chart").first.evaluate("chart => chart.plot.steps")
        assert steps == (await mesh.status("stopped"))["current_epoch"]

        await mesh.train("checked", steps=1, eval_tasks=4, eval_split="validation")
        await ended(mesh, "checked")
        await page.goto(f"/#/runs?status=failed&pick={LONG_ID},checked")
        await expect(page.get_by_label("Compare checked")).to_be_checked()
        await page.get_by_role("link", name="Compare the two").click()
        await shows(main, f"test tasks for {LONG_ID}, and on validation tasks for checked")
        assert await fits_a_phone(page)

        await page.goto("/#/episodes")
        await page.get_by_role("link", name="Older →").click()
        await expect(page.get_by_role("link", name="← Newest")).to_be_attached()
        await expect(page.get_by_role("heading", name="Newest first")).to_be_in_viewport()
        await expect(main.get_by_role("link", name="stopped").first).to_have_attribute("href", "#/runs/stopped")
        shared = await page.locator("a.clamp").last.get_attribute("href")
        await mesh.start("controller", "publisher")
        cleared = await mesh.coordinator.http.post("/agentgym/gc", json={"older_than_days": 0, "unverified": True})
        assert "stopped" in cleared.json()["runs"]
        await page.goto(f"/{shared}")
        await shows(main, "The episodes of run stopped were deleted")


async def test_agents_are_rolled_back_and_evolved_and_a_replay_leads_to_its_run(mesh, outsider):
    await mesh.start("coordinator", "controller", "publisher", "worker")
    await report(outsider, [1])
    await mesh.train("first")
    await decided(mesh, "gate_passed")
    await outsider.wait("champion.changed")
    await mesh.stop("worker")
    await report(outsider, [1] * 30)
    for number in range(2):
        await outsider.send("train.requested", {"environment": "fetch", "training_run_id": f"r{number}", "stepz": 1})
    await outsider.wait("event.rejected", count=2)

    async with chromium(mesh.coordinator.url) as page:
        await page.goto("/#/agents")
        decisions = region(page, "Decisions")
        await shows(decisions, "promote")
        assert await decisions.locator("tbody tr").count() == 1
        await decisions.get_by_role("link", name="all").click()
        await expect(decisions.locator("tbody tr")).to_have_count(25)
        await page.get_by_role("button", name="Roll back").click()
        await shows(page.get_by_role("status"), "The champion of fetch is now the base model")

        await page.goto("/#/populations")
        await page.get_by_label("environment").fill("fetch")
        await page.get_by_label("budget").fill("5000")
        await page.get_by_role("button", name="Start the population").click()
        await shows(page.locator("main"), "of 5,000")
        population = page.url.rpartition("/")[2]
        await region(page, "Generation 1").get_by_role("link").click()
        await expect(region(page, "Details").get_by_role("link", name=population, exact=True)).to_be_visible()
        await page.goto("/#/agents")
        for name in ("Agents", "Decisions"):
            link = region(page, name).get_by_role("link", name=population, exact=True)
            await expect(link).to_have_attribute("href", f"#/populations/{population}")

        # The answer to one replay comes only after the next dialog is open.
        may_answer = asyncio.Event()

        async def delay(route):
            await may_answer.wait()
            await route.continue_()

        await page.goto("/#/rejected")
        await shows(page.locator("main"), "mistyped subject")
        await page.route("**/replay", delay)
        editor = page.get_by_label("Message", exact=True)
        await page.get_by_role("button", name="Replay…").first.click()
        await editor.fill((await editor.input_value()).replace("stepz", "steps"))
        await page.get_by_role("button", name="Send again").click()
        await page.get_by_role("button", name="Close").click()
        await page.get_by_role("button", name="Replay…").last.click()
        await editor.fill("typed")
        may_answer.set()
        await shows(page.get_by_role("status", include_hidden=True), "It is sent again")
        await expect(editor).to_have_value("typed")
        await page.get_by_role("button", name="Close").click()
        await page.get_by_role("link", name="Its runs").click()
        await expect(page.locator("tbody tr")).to_have_count(1)
        await shows(page.locator("tbody"), "r1")
