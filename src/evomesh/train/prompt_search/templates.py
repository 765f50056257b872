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


def flaw(rewrite: str, original: str, *, is_template: bool) -> str | None:
    """Why a rewrite can't take the original's place. Only a template has placeholders to keep."""
    if not rewrite.strip():
        return "it is empty"
    if not is_template:
        return None
    before = _placeholders_by_key(original)
    after = _placeholders_by_key(rewrite)
    for key, placeholder in before.items():
        if key not in after:
            return f"it lost the placeholder {placeholder}"
    for key, placeholder in after.items():
        if key not in before:
            return f"it has the unknown placeholder {placeholder}"
    fields = _fields(original)
    if fields and _fields(rewrite) != fields:
        return "it has a brace that is no placeholder, and is not doubled"
    return None


def _placeholders_by_key(template: str) -> dict[str, str]:
    """Spaces inside a placeholder don't matter."""
    return {re.sub(r"\s", "", placeholder): placeholder for placeholder in placeholders(template)}


def _fields(template: str) -> set[str] | None:
    """Its names as a Python format string. None if it is not one."""
    try:
        return {name for _, name, _, _ in Formatter().parse(template) if name is not None}
    except ValueError:
        return None
