"""Keeping the operator's secrets out of logs, events and errors."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from pydantic import SecretStr

from evomesh.core.redaction import Redactor
from evomesh.core.secret_patterns import is_plain_word
from evomesh.core.settings import Settings, all_variables

_IN_URL = re.compile(r"(?:^|//|,)(?:[^/,:@]*:)?([^/,]+)@")  # a password, or a token alone


def redactor_for(settings: Settings) -> Redactor:
    return Redactor(all_variables(), _secrets(settings))


def _secrets(settings: Settings) -> Iterator[str]:
    servers: list[Any] = [*settings.model_servers.values(), *settings.env_servers.values()]
    keys = (getattr(server, "api_key", None) for server in servers)
    yield from (value.get_secret_value() for value in (*vars(settings).values(), *keys) if isinstance(value, SecretStr))
    database = settings.database_url and settings.database_url.get_secret_value()
    for url in filter(None, (settings.nats_url, settings.env_url, database, *(server.url for server in servers))):
        for found in _IN_URL.finditer(str(url)):
            if url is settings.nats_url or ":" in found[0]:  # elsewhere a word alone is a user's name
                yield from (one for one in (found[1], unquote(found[1])) if not is_plain_word(one))
