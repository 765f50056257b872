"""Keeping a template's markers apart from text that only spells them.

Text is escaped by putting a seam inside each marker that it spells. No template or parser then recognizes the marker,
and the two sides of a seam are tokenized apart, so they can't become its token.

transformers has `sanitize_control_tokens` for prompts. It leaves out the keys of objects, and works only where the
whole conversation is tokenized at once, so it can't give the tokens of one reply.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from evomesh.chat.reasoning import ANY_MARK

# Digits come through JSON, `repr` and a template's filters unchanged.
_SEAM = "70419385620174839265"


class Markers:
    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        declared = tokenizer.chat_control_tokens or ()
        self._by_id = {
            number: token.content
            for number, token in added.items()
            if _is_marker(token.content, template, declared=token.special or token.content in declared)
        }
        self._any = _any_of(list(self._by_id.values()))
        self._special = _any_of([token.content for token in added.values() if token.special])
        self._newline = self._tokenize("\n")

    def escape(self, value: Any) -> Any:
        """Every string in a JSON value, keys included."""
        return _each_string(value, self._escape)

    def encode(self, text: str) -> list[int]:
        first, *rest = text.split(_SEAM)
        tokens = self._tokenize(first)
        for piece in rest:
            tokens += self._tokenize_continuation(piece)
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """Markers that ordinary tokens spell come back escaped."""
        text: str = self._tokenizer.decode(tokens)
        real = [index for index, token in enumerate(tokens) if token in self._by_id]
        if len(self._any.findall(text)) <= len(real):
            return text
        real_ends = {len(self._tokenizer.decode(tokens[: index + 1])) for index in real}
        return self._any.sub(lambda found: found[0] if found.end() in real_ends else self._escape(found[0]), text)

    def without_special(self, text: str) -> str:
        return self._special.sub("", text)

    def _escape(self, text: str) -> str:
        count = 1
        while count:  # one marker may hold another
            text, count = self._any.subn(_with_seam, text)
        return text

    def _tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _tokenize_continuation(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, so a newline takes the first place."""
        tokens = self._tokenize("\n" + text)
        lead = len(self._newline)
        return tokens[lead:] if tokens[:lead] == self._newline else self._tokenize(text)


def unescape(value: Any) -> Any:
    return _each_string(value, lambda text: text.replace(_SEAM, ""))


def _is_marker(token: str, template: str, *, declared: bool) -> bool:
    """Added tokens may also be ordinary text: runs of spaces, a field's words, or HTML tags."""
    if len(token) < 2 or token.isspace() or token.isdigit():
        return False
    if declared or ANY_MARK.fullmatch(token):
        return True
    return token in template and not re.fullmatch(r"[\w\s]+", token)


def _any_of(texts: list[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _with_seam(found: re.Match[str]) -> str:
    """Before the marker's first word, where tokenizers split a text anyway."""
    marker = found[0]
    word = re.search(r"\w", marker)
    at = max(1, word.start()) if word else 1
    return marker[:at] + _SEAM + marker[at:]


def _each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_each_string(key, change): _each_string(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_string(item, change) for item in value]
    return value
