"""Reducing a Jinja chat template to the texts between its messages, for Ollama, whose templates are Go's.

The texts are found by rendering placeholders, and are then checked on a longer conversation.
"""

import re
from typing import Any

from evomesh.chat.reasoning import MARKS
from evomesh.contracts.exports import ChatFormat
from evomesh.core.messages import text_message
from evomesh.model.exports.errors import NotExportable
from evomesh.model.renderer import ChatRenderer

_PLACEHOLDER = re.compile(r"qq\d+qq")
_IRREGULAR = "its chat template does not write every turn alike, so a Modelfile can't express it"


def find_chat_format(chat: ChatRenderer, *, adds_bos: bool) -> ChatFormat:
    """Raises `NotExportable` for a template that is more than fixed texts between messages."""
    tokenizer = chat.tokenizer
    before_user, generation_prompt = _texts_between(tokenizer, ["user"])
    roles = ["system", "user", "assistant", "user"]
    before_system, system_to_user, user_to_reply, reply_to_user, _ = _texts_between(tokenizer, roles)

    later_turns = [user_to_reply, reply_to_user] * 2
    five_turns = ["user", "assistant", "user", "assistant", "user"]
    expected = [
        (five_turns, [before_user, *later_turns, generation_prompt]),
        (["system", "user"], [before_system, system_to_user, generation_prompt]),
        (["system", *five_turns], [before_system, system_to_user, *later_turns, generation_prompt]),
    ]
    if any(_texts_between(tokenizer, conversation) != texts for conversation, texts in expected):
        raise NotExportable(_IRREGULAR)

    return ChatFormat(
        bos=tokenizer.bos_token if adds_bos else "",
        before_system=before_system,
        before_user=before_user,
        system_to_user=system_to_user,
        user_to_reply=user_to_reply,
        reply_to_user=reply_to_user,
        generation_prompt=generation_prompt,
        trimmed_roles=[role for role in roles[:3] if _is_trimmed(tokenizer, roles, role)],
        reasoning_marks=_reasoning_marks(chat),
    )


def _texts_between(tokenizer: Any, roles: list[str]) -> list[str]:
    """What a prompt has before, between and after messages with these roles."""
    contents = [f"qq{number}qq" for number in range(len(roles))]
    prompt = render_prompt(tokenizer, roles, contents)
    if _PLACEHOLDER.findall(prompt) != contents:
        raise NotExportable(_IRREGULAR)
    return _PLACEHOLDER.split(prompt)


def _is_trimmed(tokenizer: Any, roles: list[str], role: str) -> bool:
    padded = [" text " if other == role else "text" for other in roles]
    return render_prompt(tokenizer, roles, padded) == render_prompt(tokenizer, roles, ["text"] * len(roles))


def render_prompt(tokenizer: Any, roles: list[str], contents: list[str]) -> str:
    messages = [text_message(role, content) for role, content in zip(roles, contents, strict=True)]
    try:
        return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
    except Exception as error:  # a template may raise anything
        if roles[0] != "system":
            raise NotExportable(f"its chat template refuses a plain conversation ({error})") from error
    # As in training, a system message that the template refuses opens the first user message.
    return render_prompt(tokenizer, roles[1:], [f"{contents[0]}\n\n{contents[1]}", *contents[2:]])


def _reasoning_marks(chat: ChatRenderer) -> list[str]:
    template = chat.tokenizer.get_chat_template()
    for marks in MARKS:
        if chat.reasons and marks.native and marks.closes in template:
            return [marks.opens, marks.closes]
    return []
