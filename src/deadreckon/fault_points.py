"""Named moments at which a rehearsal or a test may kill this process, such as `before:attempt_started`.

The names are the types of events, around their appends, and `pack`, `restored_file`, `segment`, `projection`,
`notification`, and `removal` of an event. Only `testing/crash.py` adds a watcher. No setting or variable does, so an
ordinary process has none.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

watchers: list[Callable[[str, bytes], None]] = []
"""Each is given the point, and the event if it is an append."""


@contextmanager
def around(name: str, event: bytes = b"") -> Iterator[None]:
    """A block or a function. If it raises, the point after it is not reached."""
    for watcher in watchers:
        watcher(f"before:{name}", event)
    yield
    for watcher in watchers:
        watcher(f"after:{name}", event)
