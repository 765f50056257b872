"""Keeping the operator's secrets out of logs, events and errors."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

from pydantic import SecretStr

from evomesh.core.redaction import Redactor
from evomesh.core.secret_patterns import is_plain_word
from evomesh.core.settings import Settings, all_variables

_IN_URL = re.compile(r"(?:^|//|,)(?:[^/,:@]*:)?([^/,]+)@")  # a password, or a token alone


def redactor_for(settings: Settings) -> Redactor:
    return Redactor(all_variables(), _secrets(settings))


def _secrets(settings: Settings) -> Iterator[str]:
    model_servers = [*settings.model_servers.values(), *settings.vllm_servers.values()]
    api_keys = [server.api_key for server in model_servers]
    for value in (*vars(settings).values(), *api_keys):
        if isinstance(value, SecretStr):
            yield value.get_secret_value()

    urls = [server.url for server in model_servers]
    urls += [server.url for server in settings.env_servers.values()]
    urls.append(settings.env_url or "")
    if settings.database_url:
        urls.append(settings.database_url.get_secret_value())
    for url in urls:
        yield from _credentials_in(url, allow_token=False)
    yield from _credentials_in(settings.nats_url or "", allow_token=True)


def _credentials_in(url: str, *, allow_token: bool) -> Iterator[str]:
    """A single word before the `@` is a token in a NATS URL, and a user's name in any other."""
    for match in _IN_URL.finditer(url):
        if allow_token or ":" in match[0]:
            spellings = (match[1], unquote(match[1]))
            yield from (secret for secret in spellings if not is_plain_word(secret))
