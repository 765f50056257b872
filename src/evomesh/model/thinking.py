"""The variables by which chat templates turn reasoning on and off, and their defaults."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from jinja2 import TemplateError

Template = TypeVar("Template", str, dict[str, str])  # a tokenizer may have several, by name
Variables = dict[str, Any]
Switch = dict[bool, Variables]  # what a template is given with thinking on, and with thinking off

_USUAL_SWITCH: Switch = {True: {"enable_thinking": True}, False: {"enable_thinking": False}}
_OTHER_SWITCHES: tuple[Switch, ...] = (
    {True: {"thinking": True}, False: {"thinking": False}},  # DeepSeek-V3.1
    {True: {"reasoning_effort": "high"}, False: {"reasoning_effort": "none"}},  # Mistral
)
_DEFAULT_LINE = "{{%- if {name} is not defined %}}{{%- set {name} = {value} %}}{{%- endif %}} {{#- as trained #}}\n"
_DEFAULT_LINE_PATTERN = re.compile(r"\A\{%- if .+ \{#- as trained #\}\n")


def find_switch(render: Callable[[Variables], str]) -> Switch:
    """Find the variables that change a template's prompt. `render` renders a prompt under some variables."""
    with suppress(TemplateError, TypeError, ValueError):  # a refusal is reported later, with the real messages
        if render(_USUAL_SWITCH[True]) != render(_USUAL_SWITCH[False]):
            return _USUAL_SWITCH
    for switch in _OTHER_SWITCHES:
        with suppress(TemplateError, TypeError, ValueError):
            prompt_on = render(switch[True])
            prompt_off = render(switch[False])
            # Off must be the template's own default: gpt-oss prints any effort, even one that it never learnt.
            if prompt_on != prompt_off and prompt_off == render({}):
                return switch
    return _USUAL_SWITCH


def without_defaults(template: Template) -> Template:
    """Undo `with_defaults`, for a base model that evomesh itself has published."""
    if isinstance(template, dict):
        return {name: without_defaults(source) for name, source in template.items()}
    return _DEFAULT_LINE_PATTERN.sub("", template)


def with_defaults(template: Template, variables: Variables) -> Template:
    """The template, with these values for a caller who gives none."""
    if isinstance(template, dict):
        return {name: with_defaults(source, variables) for name, source in template.items()}
    for name, value in variables.items():
        if name in template:
            template = _DEFAULT_LINE.format(name=name, value=json.dumps(value)) + template
    return template
