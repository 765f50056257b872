"""Headless Chromium, which notes all that a page does wrong."""

import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

expect.set_options(timeout=60_000)  # it only ends a test that has failed


@asynccontextmanager
async def chromium(url):
    """Yields a page. No script on it may fail, break its policy, or ask another server than the one at `url`."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("Chromium is not installed.")
    wrongs = []
    async with async_playwright() as playwright:
        page = await (await playwright.chromium.launch(executable_path=program)).new_page(base_url=url)
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: wrongs.append(error))
        page.on(
            "console", lambda said: said.type == "error" and "Failed to load" not in said.text and wrongs.append(said)
        )
        page.on("request", lambda request: request.url.startswith(url) or wrongs.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else wrongs.append(dialog))
        yield page
    assert wrongs == [], wrongs


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


async def shows(locator, *texts):
    for text in texts:
        await expect(locator).to_contain_text(text)


async def fits_a_phone(page):
    await page.set_viewport_size({"width": 340, "height": 700})
    await expect(page.locator("h1")).to_be_visible()
    overflow = await page.evaluate("document.documentElement.scrollWidth - innerWidth")
    await page.set_viewport_size({"width": 1280, "height": 720})
    return overflow <= 0


async def tab_to(page, name):
    """By the keyboard alone."""
    focused = (
        "() => { const e = document.activeElement; return (e.ariaLabel ?? e.labels?.[0]?.innerText ?? e.innerText) }"
    )
    for _ in range(80):
        await page.keyboard.press("Tab")
        if (await page.evaluate(focused)).strip().startswith(name):
            return
    pytest.fail(f"Tab does not reach {name}.")
