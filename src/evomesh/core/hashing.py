"""Content hashes."""

import hashlib
import json


def digest(*values: object) -> str:
    """128 bits that depend on the content alone, and not on the order of keys."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]
