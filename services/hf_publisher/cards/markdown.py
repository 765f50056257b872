"""Pieces of Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence

from evomesh.core.text import printable


def literal(text: str) -> str:
    """Inline code that is safe in a table's cell."""
    if not text:
        return "(empty)"
    visible = printable(text)
    if "`" in visible or "|" in visible:  # renderers disagree on how to escape these in a table
        return f"<code>{_as_entities(visible, '[^A-Za-z0-9 ]')}</code>"
    return f"`{visible}`"


def prose(text: str) -> str:
    """A sentence that may quote users' text, with no markup and no link."""
    return _as_entities(printable(text), r"[\\`*\[\]<>&|~$@]|\b_|_\b|:(?=//)|(?<=www)\.")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code_block(language: str, text: str) -> str:
    longest_run = max((len(ticks) for ticks in re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def _as_entities(text: str, pattern: str) -> str:
    return re.sub(pattern, lambda match: f"&#{ord(match[0])};", text)
