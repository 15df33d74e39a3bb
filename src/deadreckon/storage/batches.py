"""Spreads blocking work over a few threads."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from deadreckon.storage.store import Store

T = TypeVar("T")

_MOST_THREADS = 8
_BATCH_BYTES = 8 * 1024 * 1024
_BATCH_FILES = 256


def _batches(items: Sequence[T], size_of: Callable[[T], int]) -> Iterator[Sequence[T]]:
    start = size = 0
    for end, item in enumerate(items, 1):
        size += size_of(item)
        if size >= _BATCH_BYTES or end - start >= _BATCH_FILES or end == len(items):
            yield items[start:end]
            start, size = end, 0


def in_batches(
    items: Sequence[T], size_of: Callable[[T], int], work: Callable[[Sequence[T]], None], store: Store
) -> None:
    """Run `work` over runs of neighbouring items, in threads if there is more than one run."""
    # One more makes up for waits on the network. With none to make up for, it would only fight for the GIL.
    threads = min(_MOST_THREADS, (os.cpu_count() or 1) + (store.folder is None))
    batches = list(_batches(items, size_of))[::-1]
    errors: list[BaseException] = []

    def drain() -> None:
        while not errors:
            try:
                batch = batches.pop()
            except IndexError:
                return
            try:
                work(batch)
            except BaseException as error:
                errors.append(error)

    helpers = [threading.Thread(target=drain, daemon=True) for _ in range(min(threads, len(batches)) - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
