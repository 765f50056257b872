"""Messages in, token ids out, by the model's own chat template."""

import json
from collections.abc import Collection
from functools import partial
from typing import Any

from jinja2 import TemplateError

from evomesh.environments.base import Message
from evomesh.errors import Invalid

_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


class Chat:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        self.tokenizer, self.stop_ids = tokenizer, frozenset(stop_ids)
        if not tokenizer.chat_template:
            tokenizer.chat_template = _PLAIN_TEMPLATE

    def encode(self, messages: list[Message]) -> list[int]:
        """Render the whole conversation, as someone who calls `generate()` would."""
        return self._tokens(self._render(messages, prompt=True))

    def encode_reply(self, messages: list[Message], reply: Message) -> list[int]:
        """The tokens that the model would have to sample to give this reply, up to the one that ends its turn."""
        before, after = self._render(messages, prompt=True), self._render([*messages, reply], prompt=False)
        tokens = self._tokens(after.removeprefix(before) if after.startswith(before) else reply["content"])
        ends = [index for index, token in enumerate(tokens) if token in self.stop_ids]
        return tokens[: ends[0] + 1] if ends else [*tokens, self.tokenizer.eos_token_id]

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def _tokens(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def _render(self, messages: list[Message], *, prompt: bool) -> str:
        render = partial(
            self.tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=prompt, enable_thinking=False
        )
        first, *rest = messages = [_for_template(message) for message in messages]
        try:
            text = render(messages)
        except TemplateError:
            if first["role"] != "system" or not rest:
                raise
            # Some templates refuse a system message.
            text = render([rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]])
        if not text:
            raise Invalid("The model's chat template rendered nothing.")
        return str(text)


def _for_template(message: Message) -> Message:
    """Templates print a null content as `None`, and encode arguments that are JSON text a second time."""
    calls = [call | {"function": _with_arguments(call["function"])} for call in message.get("tool_calls") or []]
    return message | {"content": message.get("content") or ""} | ({"tool_calls": calls} if calls else {})


def _with_arguments(function: dict[str, Any]) -> dict[str, Any]:
    try:
        return function | {"arguments": json.loads(function["arguments"])}
    except (TypeError, ValueError):  # an object already, or text that the model got wrong
        return function
