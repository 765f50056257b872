"""Errors whose message is meant for the user: it names the cause and, where there is one, the fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class EvomeshError(Exception):
    status = 500  # as HTTP and the replies to NATS requests report it


class Invalid(EvomeshError):
    status = 422


class TooLarge(Invalid):
    status = 413


class Damaged(Invalid):
    """A stored file is not as it was written."""


class NotFound(EvomeshError):
    status = 404


class Conflict(EvomeshError):
    status = 409


class Full(Conflict):
    """There is no room now. An event that meets this is rejected, and can be replayed."""

    status = 429


class Unavailable(EvomeshError):
    """Something that we depend on is down. Trying again later may work."""

    status = 503


class Superseded(Unavailable):
    """Another copy of the service has taken its lease."""


class Fault(EvomeshError):
    """The environment broke its contract, or its server gave an error. The model's reply may have caused that."""


class Outage(Fault):
    """Something is down, whatever the model replied."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Prefix the message of an `Invalid` with the bad input's location."""
    try:
        yield
    except Invalid as error:
        raise type(error)(f"{place}: {error}") from error
