"""Public data for benchmarks, which the repository does not hold."""

import os
from pathlib import Path

import httpx


def public_file(local: str, url: str) -> bytes:
    """From `local` under the folder that BENCH_DATA names, or else from its source."""
    folder = os.environ.get("BENCH_DATA")
    if folder and Path(folder, local).exists():
        return Path(folder, local).read_bytes()
    return httpx.get(url, follow_redirects=True, timeout=60).raise_for_status().content
