"""Notes and progress, on standard error. Their text is escaped, so that it never acts as a terminal's command."""

import sys

from evomesh.core.run_metrics import Metric, score_text
from evomesh.core.text import printable


def say(text: str) -> None:
    """Print progress or an error, on standard error."""
    print(printable(text), file=sys.stderr, flush=True)


class StatusLine:
    """For a loop that polls: a line is printed only if it differs from the last."""

    _last = ""

    def say(self, line: str) -> None:
        if line != self._last:
            say(line)
            self._last = line


def format_score(metric: Metric, value: float | None, tasks: float | None = None) -> str:
    return "-" if value is None else score_text(metric, value, tasks)
