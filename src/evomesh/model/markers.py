"""Escaping a chat template's markers (its control tokens) in text that only spells them.

A separator is put inside each marker that the text spells. No template or parser then recognizes the marker, and the
two sides of a separator are tokenized apart, so they can't become the marker's token.

transformers has `sanitize_control_tokens` for prompts. It leaves out the keys of objects, and works only where the
whole conversation is tokenized at once, so it can't give the tokens of one reply.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from evomesh.chat.reasoning import ANY_MARK

# Digits come through JSON, `repr` and a template's filters unchanged.
_SEPARATOR = "70419385620174839265"


class Markers:
    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        declared = tokenizer.chat_control_tokens or ()
        self._by_id = {
            token_id: token.content
            for token_id, token in added.items()
            if _is_marker(token.content, template, declared=token.special or token.content in declared)
        }
        self._any_marker = _any_of(list(self._by_id.values()))
        self._any_special = _any_of([token.content for token in added.values() if token.special])
        self._newline_tokens = self._tokenize("\n")

    def escape(self, value: Any) -> Any:
        """Escape every string in a JSON value, keys included."""
        return _map_strings(value, self._escape)

    def encode(self, text: str) -> list[int]:
        """Tokenize escaped text, without its separators."""
        first, *rest = text.split(_SEPARATOR)
        tokens = self._tokenize(first)
        for piece in rest:
            tokens += self._tokenize_continuation(piece)
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """Markers that ordinary tokens spell come back escaped."""
        text: str = self._tokenizer.decode(tokens)
        marker_indices = [index for index, token in enumerate(tokens) if token in self._by_id]
        if len(self._any_marker.findall(text)) <= len(marker_indices):
            return text
        marker_ends = {len(self._tokenizer.decode(tokens[: index + 1])) for index in marker_indices}

        def escape_if_spelled(match: re.Match[str]) -> str:
            return match[0] if match.end() in marker_ends else self._escape(match[0])

        return self._any_marker.sub(escape_if_spelled, text)

    def without_special(self, text: str) -> str:
        return self._any_special.sub("", text)

    def _escape(self, text: str) -> str:
        while True:  # one marker may hold another
            text, replaced = self._any_marker.subn(_with_separator, text)
            if not replaced:
                return text

    def _tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _tokenize_continuation(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, so tokenize after a newline, and drop the newline."""
        tokens = self._tokenize("\n" + text)
        length = len(self._newline_tokens)
        if tokens[:length] == self._newline_tokens:
            return tokens[length:]
        return self._tokenize(text)


def unescape(value: Any) -> Any:
    return _map_strings(value, lambda text: text.replace(_SEPARATOR, ""))


def _is_marker(token: str, template: str, *, declared: bool) -> bool:
    """Added tokens may also be ordinary text: runs of spaces, a field's words, or HTML tags."""
    if len(token) < 2 or token.isspace() or token.isdigit():
        return False
    if declared or ANY_MARK.fullmatch(token):
        return True
    return token in template and not re.fullmatch(r"[\w\s]+", token)


def _any_of(texts: list[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    matches_nothing = "(?!)"
    return re.compile("|".join(map(re.escape, longest_first)) or matches_nothing)


def _with_separator(match: re.Match[str]) -> str:
    """Split the marker before its first word, where tokenizers split a text anyway."""
    marker = match[0]
    word = re.search(r"\w", marker)
    split = max(1, word.start()) if word else 1
    return marker[:split] + _SEPARATOR + marker[split:]


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value
