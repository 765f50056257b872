"""The dashboard sends what the user meant, and says only what is so."""

from pathlib import Path

from playwright.async_api import expect

from tests.support.agents import order, report
from tests.support.browser import chromium, region, shows
from tests.support.runners import model_server, whole_run

ROLES = "coordinator", "controller", "publisher"


def sums(first):
    return "prompt,answer\n" + "".join(f"{n} + 0,{n}\n" for n in range(first, first + 30))


async def lose_next_response(page, pattern):
    async def lose(route):
        await route.fetch()
        await route.abort()

    await page.route(pattern, lose, times=1)


async def test_a_corrected_event_keeps_its_whole_text_and_a_lost_response_makes_no_second_run(mesh, outsider):
    await mesh.start(*ROLES)
    prompt = "Log in with password: opensesame1. " + "Be brief. " * 200
    await outsider.send("train.requested", {"environment": "fetch", "system_prompt": prompt, "stepz": 3})
    async with chromium(mesh.coordinator.url) as page:
        await page.goto("/#/rejected")
        await page.get_by_role("button", name="Replay…").click()
        await expect(page.locator("table")).not_to_contain_text("opensesame1")
        editor = page.get_by_label("Message", exact=True)
        await editor.fill((await editor.input_value()).replace("stepz", "steps"))
        await lose_next_response(page, "**/replay")
        for words in ("It may have been sent", "replayed already"):
            await page.get_by_role("button", name="Send again").click()
            await shows(page.get_by_role("dialog"), words)
        assert (await outsider.wait("train.requested"))["system_prompt"] == prompt

        await page.goto("/#/start?environment=fetch")
        await lose_next_response(page, "**/train/start")
        await page.get_by_role("button", name="Start the run").click()
        await shows(page.locator("main"), "It may have started")
        await page.get_by_role("button", name="Start the run").click()
        await shows(page.locator("main"), "waiting for a worker")
        newest, _ = await mesh.jobs()

        await page.goto("/#/start?environment=fetch")
        await page.get_by_label("training run").fill(newest["run_id"])
        await page.get_by_role("button", name="Start the run").click()
        await shows(page.locator("main"), f"There is a run named {newest['run_id']} already")


async def test_uploads_keep_their_names_and_a_changed_file_is_sent_as_it_is_now(mesh):
    async def choose(name, text):
        Path(name).write_text(text)
        async with page.expect_file_chooser() as chooser:
            await page.get_by_label("file", exact=True).click()
        await (await chooser.value).set_files(Path(name).resolve())

    await mesh.start(*ROLES)
    async with chromium(mesh.coordinator.url) as page:
        questions = []
        page.on("dialog", lambda dialog: questions.append(dialog.message))
        await page.goto("/#/start")
        for file, name in (("sales.2024.csv", "sales-2024"), ("sales.2025.csv", "sales-2025"), ("売上.csv", "tasks")):
            await choose(file, sums(0))
            await shows(region(page, "Your own tasks"), f"stored as {name}.")
        await mesh.train("early", environment="tasks")
        await choose("顧客.csv", "prompt,answer\n")
        await shows(page.get_by_role("alert"), "Not stored")
        assert questions == ["Replace the tasks that are stored as tasks?"]

        Path("顧客.csv").write_text(sums(100))
        async with page.expect_file_chooser() as chooser:
            await page.get_by_role("button", name="Upload again").click()
        await shows(page.get_by_role("alert"), "has changed since you chose it")
        await (await chooser.value).set_files(Path("顧客.csv").resolve())
        await expect(page.get_by_role("alert")).to_have_count(0)
        await expect(page.get_by_role("button", name="Upload again", include_hidden=True)).to_be_enabled()
        await mesh.train("late", environment="tasks")
        await page.goto("/#/runs/early/late")
        await shows(region(page, "Settings that differ"), "the tasks of tasks")


async def test_a_rollback_and_a_population_are_shown_as_they_stand(mesh, outsider, novice):
    await mesh.start(*ROLES, "worker", EVOMESH_MODEL_ALIASES={"tiny": novice})
    await report(outsider, [0.3], base_model="tiny")
    await mesh.train("run")
    await outsider.wait("champion.changed")
    await mesh.stop("publisher", "worker")
    agent = {"environment": "fetch", "base_model": "tiny"}
    await order(mesh, "champions/rollback", **agent, to_base=True)
    async with chromium(mesh.coordinator.url) as page:
        await page.goto("/#/agents")
        await shows(page.locator("main"), "not moved yet")
        await mesh.start("publisher")
        await page.goto("/#/publications")
        await shows(page.locator("main"), "base model, no weights")

        await order(mesh, "populations", **agent, population_id="pop", population_size=2)
        await page.goto("/#/populations/pop")
        await shows(region(page, "Generation 1"), "waiting")
        await expect(region(page, "Generation 1")).not_to_contain_text("running")


async def test_signing_out_ends_every_tab_and_an_outage_is_not_shown_as_all_well(mesh):
    await mesh.start("coordinator", EVOMESH_API_TOKEN="let-me-in-0123")
    async with chromium(mesh.coordinator.url) as page:
        await page.goto("/#/rejected")
        await page.get_by_label("Token").fill("let-me-in-0123")
        await page.keyboard.press("Enter")
        await shows(page.locator("main"), "Not known")
        async with page.expect_popup() as popup:
            await page.evaluate("open('/#/runs') && null")
        other = await popup.value
        await shows(other.locator("main"), "No runs yet")

        await page.route("**/events/rejected*", lambda route: None)
        await expect(page.get_by_role("alert").first).to_contain_text("The coordinator does not answer")
        await page.get_by_role("button", name="Sign out").click()
        await shows(other.locator("main"), "This mesh needs its token")


async def test_training_further_on_a_prompt_search_starts_from_the_best_prompt(mesh):
    def script(body):
        if body["model"] == "critic":
            return "<prompt>Be SURE.</prompt>"
        return "yes" if "SURE" in str(body["messages"]) else "no"

    with model_server(script) as server:
        servers = {name: {"url": server.url} for name in ("player", "critic")}
        await mesh.start(*ROLES, "worker", EVOMESH_MODEL_SERVERS=servers)
        file = "prompt,answer\n" + "".join(f"Is {number} a number?,yes\n" for number in range(100))
        await mesh.coordinator.http.put("/agentgym/tasks/mine", content=file)
        search = {"base_model": "player", "critic_model": "critic", "system_prompt": "Be brief.", "branches": 1}
        await whole_run(mesh, "run", algorithm="apo", steps=1, **search)
    async with chromium(mesh.coordinator.url) as page:
        await page.goto("/#/runs/run")
        await page.get_by_role("link", name="Train further").click()
        await expect(page.get_by_label("system prompt", exact=True)).to_have_value("Be SURE.")
