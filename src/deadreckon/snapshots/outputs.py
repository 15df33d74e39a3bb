"""Files that a command writes for its user."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from deadreckon.errors import Refused, UsageError
from deadreckon.snapshots import tree
from deadreckon.storage import files


def new_file(path: Path, may_be: str) -> AbstractContextManager[BinaryIO]:
    """It replaces nothing, appears only when it is whole, and only its owner can read it."""
    if path.exists():
        raise Refused(f"{path} exists, and may be {may_be}. Name a new file.")
    if not path.parent.is_dir():
        raise UsageError(f"there is no folder {path.parent}. Make it, or name another file.")
    return files.appearing(path)


def shown(path: Path) -> str:
    """A name need not be UTF-8, and JSON must be."""
    return tree.shown(os.fsencode(path))
