"""A copied home whose store lies outside it shares that store with the original, under the very same keys.

Neither's log says what the other needs, and no key tells their objects apart. So the copy gives way.
"""

import os
from pathlib import Path

from deadreckon.errors import Refused
from deadreckon.host import copies
from deadreckon.runtime.context import Context
from deadreckon.storage import locations


def _location(context: Context) -> bytes:
    location = context.store_location
    return os.fsencode(location if locations.is_s3(location) else os.path.realpath(location))


def note_location(context: Context) -> None:
    copies.note_store(context.home, _location(context))


def is_also_the_originals(context: Context, task: str) -> bool:
    home, location = context.home, _location(context)
    if context.settings.nats_url or (copied := copies.read(home)) is None:
        return False
    came_along = Path(os.fsdecode(location)).is_relative_to(os.path.realpath(home.path))
    inherited = not copied.key_files.isdisjoint((task, home.task_key(task).name))
    return inherited and not came_along and copied.store in (None, location)


def explanation(context: Context, task: str) -> str:
    return (
        f"this home is a copy, and its original keeps {task} in {context.store_location} too. "
        f"Copy the store and set DEADRECKON_STORE to that; or, if the original is gone, delete {context.home.copied}."
    )


def check_may_write(context: Context, task: str) -> None:
    """The original's janitor would take what the copy writes for garbage."""
    copied = copies.read(context.home)
    if copied and copies.original_in_sight(context.home, copied) and is_also_the_originals(context, task):
        raise Refused(explanation(context, task))
