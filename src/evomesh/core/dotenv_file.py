"""Reading `.env`, so that each value is what its writer meant, or is refused."""

import io
import os
import re
from collections.abc import Collection
from pathlib import Path

from dotenv.parser import parse_stream
from dotenv.variables import Variable, parse_variables

from evomesh.core.errors import Invalid
from evomesh.core.validation import sniff_encoding

_FILE = Path(".env")


def read_dotenv(ours: Collection[str]) -> dict[str, str]:
    """Only the variables in `ours` are checked. An error never shows a line, which may be secret."""
    if not _FILE.is_file():
        return {}
    try:
        text = _FILE.read_text(sniff_encoding(_FILE.read_bytes()))
    except UnicodeError as error:
        raise Invalid(f"Can't read .env: {error}. Save it as UTF-8.") from error

    values: dict[str, str] = {}
    for key, value, (source, line), failed in parse_stream(io.StringIO(text)):
        line += source.removesuffix(source.lstrip()).count("\n")
        if failed or (key and value is None and not key.isidentifier()):  # Compose allows a name alone
            raise Invalid(f"Can't read line {line} of .env. Write NAME=value, and close every quote.")
        written = source.partition("=")[2]
        if not key or value is None or re.match(r"\s+#", written):
            continue
        if written.lstrip().startswith("'"):
            values[key] = value
            continue

        variables = values | dict(os.environ)
        parts = list(parse_variables(value))
        values[key] = "".join(part.resolve(variables) for part in parts)
        if key.upper() not in ours:
            continue
        advice = "If it is meant as it stands, put the value in single quotes."
        if written.lstrip().startswith('"') and re.search(r"(?<!\\)\\[abfnrtv]", written.rpartition('"')[0]):
            raise Invalid(f"Line {line} of .env: in double quotes, a backslash in {key} starts an escape. {advice}")
        unset = [
            part for part in parts if isinstance(part, Variable) and part.default is None and part.name not in variables
        ]
        if unset:
            raise Invalid(f"Line {line} of .env: {key} has ${{…}} with a variable that is not set. {advice}")
    return values
