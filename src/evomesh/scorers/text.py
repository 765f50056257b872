"""Comparing texts."""

import json
import re
import unicodedata
from typing import Any

import regex

FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
# Also the minus sign, the en dash and the curly apostrophe. Not NFKC, which would make 102 of 10².
TO_ASCII = FULL_WIDTH_TO_ASCII | {0x2212: ord("-"), 0x2013: ord("-"), 0x2019: ord("'")}
_SCRIPTS_WITHOUT_SPACES = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Hangul}"
_OPENING = "\"'`*“"
_CLOSING = "\"'`*”"


def plain(text: str, match_case: bool = False) -> str:
    """The text without case, extra spaces, a final full stop, and quotes or emphasis around it all."""
    text = unicodedata.normalize("NFC", text).translate(TO_ASCII)
    text = " ".join(text.split())
    if not match_case:
        text = text.casefold()
    if not text.strip(f"{_OPENING}{_CLOSING}.。 "):  # the marks are the text, as in a rating of ***
        return text
    bare = text.removesuffix(".").removesuffix("。")
    if bare[0] in _OPENING and bare[-1] in _CLOSING:
        bare = bare.lstrip(_OPENING).rstrip(_CLOSING).removesuffix(".")
    return bare.strip()


def same_text(reply: str, answer: Any, match_case: bool = False) -> bool:
    """An answer that is no text is compared as JSON."""
    if isinstance(answer, str):
        return plain(reply, match_case) == plain(answer, match_case)
    unfenced = re.sub(r"\A\s*```\w*|```\s*\Z", "", reply)
    try:
        return bool(json.loads(unfenced) == answer)
    except (ValueError, RecursionError):
        return False


def mentions(text: str, words: str) -> bool:
    """Whether the text has these as whole words, so that 4 is not found in 42, -4 or 4.5."""
    letter = rf"[\w--[{_SCRIPTS_WITHOUT_SPACES}]]"
    needle = plain(words)
    pattern = regex.escape(needle)
    # Symbols, and scripts without spaces, have no word boundary to go by.
    if regex.match(letter, needle, regex.V1):
        pattern = rf"(?<!{letter}|(?:\d[.,/]|(?<!\w)-)(?=\d)){pattern}"
    if regex.match(letter, needle[-1:], regex.V1):
        pattern = rf"{pattern}(?!{letter}|(?<=\d)[.,/]\d)"
    return bool(regex.search(pattern, plain(text), regex.V1))


def prompt_text(prompt: Any) -> str:
    """What a task asks, be it a text or chat messages. An agent's task may have no prompt."""
    if isinstance(prompt, list):
        return "\n".join(str(message.get("content") or "") for message in prompt if isinstance(message, dict))
    return prompt if isinstance(prompt, str) else ""
