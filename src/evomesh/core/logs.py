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

_NOISY_LOGGERS = (
    "alembic",
    "boto3",
    "botocore",
    "httpcore",
    "httpcore2",
    "httpx",
    "httpx2",
    "s3transfer",
    "urllib3",
    "uvicorn",
)
_CONTEXT: ContextVar[Mapping[str, str]] = ContextVar("log_context", default=MappingProxyType({}))


@contextmanager
def log_context(run_id: str | None, correlation_id: str | None) -> Iterator[Mapping[str, str]]:
    """Add these ids to every line that is logged inside, also by the tasks and threads that start there."""
    fields = dict(_CONTEXT.get())
    if run_id:
        fields["run_id"] = run_id
    if correlation_id:
        fields["correlation_id"] = correlation_id
    token = _CONTEXT.set(fields)
    try:
        yield fields
    finally:
        _CONTEXT.reset(token)


class _Formatter(logging.Formatter):
    def __init__(self, service: str, log_format: Format, redact: Callable[[Any], Any]) -> None:
        super().__init__()
        self._service = service
        self._log_format = log_format
        self._redact = redact

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        if self._log_format == "text":
            message = printable(self._redact(record.getMessage()))
            line = f"{time[:19]}Z {self._service} {record.levelname} {message}"
            if record.exc_info:
                line += indented(self._redact(self.formatException(record.exc_info)))
            return line

        content = {"message": record.getMessage(), **_CONTEXT.get()}
        if record.exc_info:
            content["exception"] = self.formatException(record.exc_info)
        header = {"time": time, "level": record.levelname.lower(), "service": self._service}
        return json.dumps(header | self._redact(content))


def start_logging(service: str, level: str, log_format: Format | None, redact: Callable[[Any], Any]) -> None:
    if log_format is None:
        log_format = "text" if sys.stderr.isatty() else "json"
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(service, log_format, redact))
    logging.basicConfig(level=level, handlers=[handler])
    logging.captureWarnings(True)
    for name in _NOISY_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
