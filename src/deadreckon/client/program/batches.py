"""`gather` and `map`: each item is seen to its end, and failures are reported item by item."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from deadreckon.client.program.branches import Branches
from deadreckon.errors import BatchFailed, LeaseLost, OutcomeUnknown, Stopped, UsageError, describe
from deadreckon.schemas import limits

_SHOWN = 3


def checked_items(name: str, items: Iterable[Mapping[str, Any]], concurrency: int) -> list[Mapping[str, Any]]:
    if not (isinstance(concurrency, int) and 0 < concurrency <= limits.MOST_CALLS_AT_ONCE):
        raise UsageError(f"concurrency is a whole number from 1 to {limits.MOST_CALLS_AT_ONCE}, not {concurrency!r}")
    if isinstance(items, set | frozenset | Mapping | str):
        raise UsageError(f"the items of {name!r} are a list, so that they have the same order in every run")
    listed = list(items)
    if odd := [each for each in listed if not isinstance(each, Mapping)]:
        raise UsageError(f'each item of {name!r} is a dict of arguments, as in [{{"n": 1}}], not {odd[0]!r:.60}')
    return listed


def close_unbegun(branches: Sequence[Any]) -> None:
    """Python would warn that the program forgot to await them."""
    for each in filter(inspect.iscoroutine, branches):
        if inspect.getcoroutinestate(each) == inspect.CORO_CREATED:
            each.close()


def checked_branches(given: Sequence[Any], is_fit: Callable[[Any], bool], example: str) -> None:
    if not all(map(is_fit, given)):
        close_unbegun(given)
        raise UsageError(f"gather takes its branches one by one, as in: task.gather({example}, ...)")


class Batch:
    def __init__(self, name: str, size: int, *, return_exceptions: bool) -> None:
        self._name, self._return_exceptions = name, return_exceptions
        self._results: list[Any] = [None] * size
        self._indexes = iter(range(size))
        self._halt: BaseException | None = None
        """What is not one item's own failure, such as a question for a person. No further item begins."""

    def _next(self) -> int | None:
        return None if self._halt is not None else next(self._indexes, None)

    @contextmanager
    def _item(self, index: int) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            is_carried = isinstance(error, OutcomeUnknown) and error.for_model is not None
            if is_carried or (isinstance(error, Exception) and not isinstance(error, LeaseLost | Stopped)):
                self._results[index] = error
            elif isinstance(error, asyncio.CancelledError):
                self._halt = self._halt or error
                raise
            else:
                self._halt = self._halt or error

    def _outcome(self) -> list[Any]:
        if self._halt is not None:
            raise self._halt
        failed = {index: each for index, each in enumerate(self._results) if isinstance(each, BaseException)}
        if not failed or self._return_exceptions:
            return self._results
        if not (errors := [each for each in failed.values() if isinstance(each, Exception)]):
            raise next(iter(failed.values()))
        shown = "; ".join(f"item {index}: {describe(failed[index])}" for index in list(failed)[:_SHOWN])
        error = BatchFailed(f"{len(failed)} of the {len(self._results)} items of {self._name} failed ({shown})", errors)
        error.results = self._results
        raise error

    async def on_loop(self, item: Callable[[int], Awaitable[Any]], concurrency: int) -> list[Any]:
        async def work() -> None:
            while (index := self._next()) is not None:
                with self._item(index):
                    self._results[index] = await item(index)

        await asyncio.gather(*(work() for _ in range(min(concurrency, len(self._results)))), return_exceptions=True)
        return self._outcome()

    def on_threads(self, item: Callable[[int], Any], concurrency: int, branches: Branches) -> list[Any]:
        count, lock = min(concurrency, len(self._results)), threading.Lock()
        left = count

        def work() -> None:
            nonlocal left
            with suppress(asyncio.CancelledError):
                while (index := self._next()) is not None:
                    with self._item(index):
                        self._results[index] = item(index)
            with lock:
                left -= 1
                branches.add_threads(-1 if left else 0)  # the last one hands back to the caller

        branches.add_threads(max(count - 1, 0))
        threads = [
            threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True) for _ in range(count)
        ]
        for thread in threads:
            thread.start()
        try:
            for thread in threads:
                thread.join()
        except BaseException as error:  # Ctrl-C
            self._halt = error
        return self._outcome()
