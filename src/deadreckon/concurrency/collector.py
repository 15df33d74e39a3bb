"""The garbage collector is tuned only in a process that is ours. As a library, we leave it as the host set it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_is_ours = False


def take_over() -> None:
    """What the imports made stays for good, and a turn leaves hardly any cycles to collect."""
    global _is_ours
    _is_ours = True
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def freeze(frozen: bool) -> None:
    if _is_ours:
        gc.freeze() if frozen else gc.unfreeze()


@contextmanager
def paused() -> Iterator[None]:
    """For making many objects that all live on. Looking through them again and again takes longer than that."""
    if was_on := _is_ours and gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
