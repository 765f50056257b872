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

_USUAL: Switch = {True: {"enable_thinking": True}, False: {"enable_thinking": False}}
_OTHERS: tuple[Switch, ...] = (
    {True: {"thinking": True}, False: {"thinking": False}},  # DeepSeek-V3.1
    {True: {"reasoning_effort": "high"}, False: {"reasoning_effort": "none"}},  # Mistral
)
_DEFAULT = "{{%- if {name} is not defined %}}{{%- set {name} = {value} %}}{{%- endif %}} {{#- as trained #}}\n"
_EARLIER_DEFAULT = re.compile(r"\A\{%- if .+ \{#- as trained #\}\n")


def find_switch(render: Callable[[Variables], str]) -> Switch:
    """`render` gives a prompt under these variables."""
    with suppress(TemplateError, TypeError, ValueError):  # the messages that it refuses are reported when they come
        if render(_USUAL[True]) != render(_USUAL[False]):
            return _USUAL
    for switch in _OTHERS:
        with suppress(TemplateError, TypeError, ValueError):
            # Off must be the template's own default: gpt-oss prints any effort, also one that it never learnt.
            if render(switch[True]) != render(switch[False]) == render({}):
                return switch
    return _USUAL


def without_defaults(template: Template) -> Template:
    """The template of a model that was published from here, as it was before."""
    if isinstance(template, dict):
        return {name: without_defaults(one) for name, one in template.items()}
    return _EARLIER_DEFAULT.sub("", template)


def with_defaults(template: Template, variables: Variables) -> Template:
    """The template, with these values for a caller who gives none."""
    if isinstance(template, dict):
        return {name: with_defaults(one, variables) for name, one in template.items()}
    for name, value in variables.items():
        if name in template:
            template = _DEFAULT.format(name=name, value=json.dumps(value)) + template
    return template
