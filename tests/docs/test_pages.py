"""The manual's text. Its examples run in tests/mesh/test_manual.py."""

import re

import pytest

from docs.generate import ROOT, TABLES, stale_files
from evomesh.core.settings import Settings

MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "examples/README.md", ROOT / "plugins/README.md", *MANUAL]


def prose(page):
    """The page's text without its code blocks."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_generated_tables_are_up_to_date():
    stale = [str(path.relative_to(ROOT)) for path in stale_files()]
    assert not stale, "Run `.venv/bin/python docs/generate.py` to update these files."


@pytest.mark.parametrize("table", TABLES)
def test_every_generated_table_is_on_a_page(table):
    assert any(f"<!-- generated: {table} -->" in page.read_text() for page in MANUAL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_anchor_resolves(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)]*)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in readme] == []


def test_every_variable_that_the_manual_names_is_a_setting():
    text = "\n".join(page.read_text() for page in PAGES)
    named = set(re.findall(r"\b(?:EVOMESH|AGENTGYM|EVOSWARM)_\w*[A-Z]\b", text))
    settings = {field.alias for field in Settings.model_fields.values()}
    assert named - settings == {
        "EVOMESH_RESOURCES",  # a runner sets it for an agent's command
        "EVOMESH_ROLLOUTS",  # a stream
    }
