"""Telling an outage from an error that the model's reply caused."""

import errno
import socket

from evomesh.environments.base import Cause, Fault, Outage
from evomesh.errors import Unavailable

OUTAGE_STATUSES = (408, 429, 502, 503, 504)
_OUTAGE_ERRNOS = (errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.ENETUNREACH, errno.EHOSTUNREACH)
# Clients' exceptions share no base class, and the user's code may use any client. So their names decide.
_OUTAGE_WORDS = ("Connect", "Network", "Transport", "Unavailable", "RateLimit")


def cause_of(error: BaseException) -> Cause:
    """For an error after a reply. The errors that it was raised from count too, since frameworks wrap them."""
    causes = set()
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
    if isinstance(error, Fault | MemoryError):
        return "unclear"
    status = getattr(getattr(error, "response", error), "status_code", None)
    if status is not None:
        return "outage" if status in OUTAGE_STATUSES else "unclear"
    for kind in type(error).__mro__:
        if "Timeout" in kind.__name__:  # the reply may have asked for work without an end
            return "unclear"
        if any(word in kind.__name__ for word in _OUTAGE_WORDS):
            return "outage"
    return "reply"
