"""Troubles after which a job is tried again."""


class Passing(Exception):
    """It counts as one of the job's attempts."""


class RateLimited(Exception):
    """It does not count: the job only waits."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"The Hub's rate limit is reached, and it asks to wait {seconds:.0f} s.")
        self.seconds = seconds
