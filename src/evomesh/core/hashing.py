"""Content hashes."""

import hashlib
import json
from pathlib import Path


def digest(*values: object) -> str:
    """128 bits that depend on the content alone, and not on the order of keys."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_fraction(*values: object) -> float:
    """A number from 0 up to 1 that is as good as random, and always the same for these values."""
    return int(digest(*values)[:13], 16) / 16**13
