"""Log lines, as JSON or as text, without secrets. Each names the run and the chain of events that it is about."""

import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Any, Literal

from evomesh.core.text import indented, printable

Format = Literal["json", "text"]

_CHATTY = (
    *("uvicorn", "alembic", "httpx2", "httpcore2", "httpx", "httpcore"),
    *("botocore", "boto3", "s3transfer", "urllib3"),
)
_ABOUT: ContextVar[Mapping[str, str]] = ContextVar("about", default=MappingProxyType({}))


@contextmanager
def about(run_id: str | None, correlation_id: str | None) -> Iterator[Mapping[str, str]]:
    """All that is logged inside carries these, also from the tasks and threads that it starts."""
    given = {"run_id": run_id, "correlation_id": correlation_id}
    token = _ABOUT.set({**_ABOUT.get(), **{name: value for name, value in given.items() if value}})
    try:
        yield _ABOUT.get()
    finally:
        _ABOUT.reset(token)


class _Lines(logging.Formatter):
    def __init__(self, service: str, form: Format, clean: Callable[[Any], Any]) -> None:
        super().__init__()
        self._service, self._form, self._clean = service, form, clean

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        if self._form == "text":
            message = printable(self._clean(record.getMessage()))
            below = indented(self._clean(self.formatException(record.exc_info))) if record.exc_info else ""
            return f"{time[:19]}Z {self._service} {record.levelname} {message}{below}"
        line = {"time": time, "level": record.levelname.lower(), "service": self._service}
        trace = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(line | self._clean({"message": record.getMessage(), **_ABOUT.get(), **trace}))


def start_logging(service: str, level: str, form: Format | None, clean: Callable[[Any], Any]) -> None:
    """Without a form, a terminal gets text."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(service, form or ("text" if sys.stderr.isatty() else "json"), clean))
    logging.basicConfig(level=level, handlers=[handler])
    logging.captureWarnings(True)
    for name in _CHATTY:
        logging.getLogger(name).setLevel(logging.WARNING)
