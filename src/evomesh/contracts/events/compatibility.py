"""Checks that the schemas in `contracts/` are backward compatible with each earlier version in git.

Run `python -m evomesh.contracts.events.compatibility`. It exits with 1 on a breaking change.
New fields, new values of an enumeration and wider limits are compatible.
A setting that is derived from the data may lose its default.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

from evomesh.core.run_config import DERIVED
from evomesh.core.validation import inline_refs

Schema = dict[str, Any]

_UPPER = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_FIXED = ("pattern", "format", "const", "default", "multipleOf", "uniqueItems")
_ENVELOPE = {"envelope": {"schema": "schemas/envelope.schema.json"}}


def breaks(read_old: Callable[[str], str], read_new: Callable[[str], str]) -> Iterator[str]:
    """Each function gives a file's text, by its path inside `contracts/`."""
    old_topics = json.loads(read_old("topics.json"))["topics"] | _ENVELOPE
    new_topics = json.loads(read_new("topics.json"))["topics"] | _ENVELOPE
    for subject, topic in old_topics.items():
        if new_topics.get(subject) != topic:
            yield f"{subject}: it is gone, or its schema has moved"
            continue
        old = inline_refs(json.loads(read_old(topic["schema"])))
        new = inline_refs(json.loads(read_new(topic["schema"])))
        yield from compare(old, new, subject)


def compare(old: Schema, new: Schema, place: str) -> Iterator[str]:
    if "anyOf" in old or "anyOf" in new:
        before = _options_by_type(old)
        after = _options_by_type(new)
        if before.keys() != after.keys():
            yield f"{place}: its types were {sorted(before)}, and are {sorted(after)}"
        for kind in before.keys() & after.keys():
            yield from compare(before[kind], after[kind], place)
    elif old.get("type") != new.get("type"):
        yield f"{place}: its type was {old.get('type')}, and is {new.get('type')}"

    for key in _FIXED:
        became_derived = key == "default" and key not in new and place.rpartition(".")[2] in DERIVED
        if old.get(key) != new.get(key) and not became_derived:
            yield f"{place}: its {key} has changed"
    for key in _UPPER:
        if new.get(key, inf) < old.get(key, inf):
            yield f"{place}: its {key} is tighter"
    for key in _LOWER:
        if new.get(key, -inf) > old.get(key, -inf):
            yield f"{place}: its {key} is tighter"
    if "enum" in new and ("enum" not in old or any(value not in new["enum"] for value in old["enum"])):
        yield f"{place}: it has lost a value"

    for name in sorted(set(old.get("required", ())) ^ set(new.get("required", ()))):
        yield f"{place}.{name}: it is {'now' if name in new.get('required', ()) else 'no longer'} required"
    for section in ("properties", "patternProperties"):
        for name, field in old.get(section, {}).items():
            if name in new.get(section, {}):
                yield from compare(field, new[section][name], f"{place}.{name}")
            else:
                yield f"{place}.{name}: it is gone"
    for key in ("items", "additionalProperties", "propertyNames"):
        was = old.get(key, True)
        now = new.get(key, True)
        if now is False and was is not False:
            yield f"{place}: it no longer takes other keys"
        elif was is not False and (was, now) != (True, True):
            yield from compare({} if was is True else was, {} if now is True else now, f"{place}.*")


def _options_by_type(schema: Schema) -> dict[str, Schema]:
    return {str(option.get("type")): option for option in schema.get("anyOf", [schema])}


def _git(*words: str) -> str:
    return subprocess.run(["git", *words], check=True, capture_output=True, text=True).stdout


def _read_at(commit: str, path: str) -> str:
    return _git("show", f"{commit}:contracts/{path}")


def _read_current(path: str) -> str:
    return Path("contracts", path).read_text()


def main() -> None:
    if _git("rev-parse", "--is-shallow-repository").strip() == "true":
        print("This clone is shallow, so older versions of contracts/ are not checked.", file=sys.stderr)
    first = _git("log", "--format=%H", "--diff-filter=A", "--", "*/events/compatibility.py").split()[-1]
    commits = [first, *_git("log", "--format=%H", f"{first}..HEAD", "--", "contracts").split()]
    found = {problem: commit[:7] for commit in commits for problem in breaks(partial(_read_at, commit), _read_current)}
    for problem, commit in found.items():
        print(f"{problem} (since {commit})", file=sys.stderr)
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
