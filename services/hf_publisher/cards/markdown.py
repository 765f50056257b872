"""Pieces of Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence


def literal(text: str) -> str:
    """Inline code that is safe in a table's cell."""
    if not text:
        return "(empty)"
    visible = _visible(text)
    if "`" in visible or "|" in visible:  # renderers disagree on how to escape these in a table
        return f"<code>{_as_entities(visible, '[^A-Za-z0-9 ]')}</code>"
    return f"`{visible}`"


def prose(text: str) -> str:
    """A sentence that may quote users' text, with no markup and no link."""
    return _as_entities(_visible(text), r"[\\`*\[\]<>&|~$@]|\b_|_\b|:(?=//)|(?<=www)\.")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code_block(language: str, text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"


def _visible(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _as_entities(text: str, pattern: str) -> str:
    return re.sub(pattern, lambda match: f"&#{ord(match[0])};", text)
