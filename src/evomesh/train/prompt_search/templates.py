"""What a prompt template needs to keep when it is rewritten."""

import re
from string import Formatter

# Jinja's and Mustache's, Python's format strings, and the shell's.
_PLACEHOLDER = re.compile(
    r"\{\{\s*[A-Za-z_#/][^{}\n\"]*\}\}|\{%.*?%\}|\$?\{(?:[A-Za-z_][\w.\[\]]*|\d*)(?:![rsa])?(?::[^{}\s\"']*)?\}"
    r"|\$[A-Za-z_]\w*|%\(\w+\)[sdr]"
)


def placeholders(template: str) -> list[str]:
    return list(dict.fromkeys(_PLACEHOLDER.findall(template)))


def flaw(rewrite: str, original: str, *, filled_in: bool) -> str | None:
    """Why a rewrite can't take the original's place. A prompt that is never `filled_in` has no placeholders."""
    if not rewrite.strip():
        return "it is empty"
    if not filled_in:
        return None
    before, after = ({re.sub(r"\s", "", one): one for one in placeholders(text)} for text in (original, rewrite))
    if lost := [before[one] for one in before if one not in after]:
        return f"it lost the placeholder {lost[0]}"
    if added := [after[one] for one in after if one not in before]:
        return f"it has the unknown placeholder {added[0]}"
    if (fields := _fields(original)) and _fields(rewrite) != fields:
        return "it has a brace that is no placeholder, and is not doubled"
    return None


def _fields(template: str) -> set[str] | None:
    try:
        return {name for _, name, _, _ in Formatter().parse(template) if name is not None}
    except ValueError:
        return None
