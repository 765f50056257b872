"""The redactor's time on a text with 16,000 secrets, and on one with ten times as many.

Exits with 1 if the larger takes over 20 times as long. Quadratic time would make that 100.
"""

import json
import sys
import time

from evomesh.core.redaction import Redactor
from evomesh.core.secret_patterns import REDACTED

FORMS = {
    "same_secret": "DB_PASS=plum-tree-river-0042\n",
    "different_secrets": "DB_PASS=plum-tree-{:08d}\n",
    "json": '{{"api_key": "plum-tree-{:08d}"}}, ',
}


def seconds(form: str, count: int) -> float:
    text = "".join(form.format(number) for number in range(count))
    started = time.perf_counter()
    cleaned = Redactor({}).clean(text)
    elapsed = time.perf_counter() - started
    assert cleaned.count(REDACTED) == count
    return elapsed


def main() -> None:
    figures = {}
    for name, form in FORMS.items():
        small = seconds(form, 16_000)
        large = seconds(form, 160_000)
        figures[name] = {"seconds": round(small, 2), "ratio": round(large / small, 1)}
    print(json.dumps(figures))
    sys.exit(any(one["ratio"] > 20 for one in figures.values()))


if __name__ == "__main__":
    main()
