"""Splitting a stream into batches that fit in memory, or in a request."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import ceil
from typing import TypeVar

T = TypeVar("T")


def batched(
    items: Iterable[T], max_items: int, size_of: Callable[[T], int] = lambda _: 0, max_size: int = 0
) -> Iterator[list[T]]:
    """Lists of at most `max_items` items and `max_size` in all. An item that is larger than that comes alone."""
    batch: list[T] = []
    batch_size = 0
    for item in items:
        size = size_of(item)
        if batch and (len(batch) == max_items or batch_size + size > max_size):
            yield batch
            batch = []
            batch_size = 0
        batch.append(item)
        batch_size += size
    if batch:
        yield batch


def even_batches(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """Batches of at most `size`, with no small one left over."""
    count = ceil(len(items) / size)
    return [items[len(items) * index // count : len(items) * (index + 1) // count] for index in range(count)]
