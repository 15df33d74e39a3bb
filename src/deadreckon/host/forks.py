"""A worker's children that forked and ran no new program. Their environment shows no tag, so each signs a list."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from deadreckon.host import system


def sign(folder: Path) -> None:
    with suppress(FileNotFoundError):  # the home was deleted
        folder.mkdir(mode=0o700, exist_ok=True)
        (folder / str(os.getpid())).write_text(system.process_stamp(os.getpid()))


def signed(folder: Path) -> list[psutil.Process]:
    """Those that are still there."""
    found = []
    for path in folder.glob("[0-9]*"):
        with suppress(psutil.Error, FileNotFoundError):
            process = psutil.Process(int(path.name))
            if path.read_text() == system.process_stamp(process.pid):
                found.append(process)
    return found
