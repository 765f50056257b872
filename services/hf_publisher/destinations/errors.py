"""Troubles with the Hub."""

from evomesh.core.errors import Invalid


class AccessDenied(Invalid):
    """The token is at fault, so trying again is no use."""


class TransientError(Exception):
    """The job is tried again. This counts as one of its attempts."""


class RateLimited(Exception):
    """It does not count: the job only waits."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"The Hub's rate limit is reached, and it asks to wait {seconds:.0f} s.")
        self.seconds = seconds
