"""Cutting a stream into pieces that fit in memory, or in a request."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batched(items: Iterable[T], most: int, weigh: Callable[[T], int] = lambda _: 0, room: int = 0) -> Iterator[list[T]]:
    """Lists of at most `most` items, which weigh at most `room` unless one alone is heavier."""
    batch, load = list[T](), 0
    for item in items:
        weight = weigh(item)
        if batch and (len(batch) == most or load + weight > room):
            yield batch
            batch, load = [], 0
        batch.append(item)
        load += weight
    if batch:
        yield batch
