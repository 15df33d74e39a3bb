"""Windows on long lists."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from deadreckon.schemas import limits

T = TypeVar("T")


def window(total: int, end: int | None, size: int = limits.CONSOLE_ROWS) -> slice:
    """Counted from the oldest, so that a page stays as it is while the list grows. With no `end`, the latest."""
    stop = total if end is None else min(max(end, size), total)
    return slice(max(0, stop - size), stop)


def described(shown: slice, total: int, rows: Sequence[object], size: int = limits.CONSOLE_ROWS) -> dict[str, Any]:
    return {"rows": rows, "start": shown.start, "end": shown.stop, "total": total, "size": size}


def page(items: Sequence[T], end: int | None, show: Callable[[T], object] = lambda item: item) -> dict[str, Any]:
    shown = window(len(items), end)
    return described(shown, len(items), [show(item) for item in items[shown]])
