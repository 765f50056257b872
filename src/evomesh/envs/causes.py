"""Telling an outage from an error that the model's reply caused."""

import errno
import re
import socket

from evomesh.core.errors import Fault, Outage, Unavailable
from evomesh.core.tasks import Cause

OUTAGE_STATUSES = (408, 429, 502, 503, 504)
_OUTAGE_ERRNOS = (errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.ENETUNREACH, errno.EHOSTUNREACH)
# Clients' exceptions share no base class, and the user's code may use any client. So their names decide.
_MAY_BE_AN_OUTAGE = re.compile(
    r"Connect(?:ion)?Error|Connection[A-Z]|(?:Network|Transport)Error|Unavailable|RateLimit|Timeout"
)


def cause_of(error: BaseException) -> Cause:
    """What caused an error after a reply. The errors that it was raised from count too, since frameworks wrap them."""
    causes: set[Cause] = set()
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        seen.append(link)
        causes.add(_own_cause(link))
        link = link.__cause__ or link.__context__
    if "outage" in causes:
        return "outage"
    return "unclear" if "unclear" in causes else "reply"


def _own_cause(error: BaseException) -> Cause:
    if isinstance(error, Outage | Unavailable | ConnectionError | socket.gaierror):
        return "outage"
    if isinstance(error, OSError) and error.errno in _OUTAGE_ERRNOS:
        return "outage"
    if isinstance(error, Fault | MemoryError):  # like a timeout, the reply may have asked for too much
        return "unclear"
    status = _http_status(error)
    if status is not None:
        return "outage" if status in OUTAGE_STATUSES else "unclear"
    if any(_MAY_BE_AN_OUTAGE.search(error_class.__name__) for error_class in type(error).__mro__):
        return "unclear"
    return "reply"


def _http_status(error: BaseException) -> int | None:
    """The HTTP status in an error of httpx, requests, openai, aiohttp or urllib."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            status = getattr(holder, name, None)
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return None
