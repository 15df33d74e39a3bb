"""Files that hold what the folds made of the stream. One counts only if it is whole, and from the same code."""

import zlib
from functools import cache
from importlib import resources
from pathlib import Path


@cache
def code_version() -> int:
    """Of all the code that folds, so that nobody has to remember to raise it."""
    folders = (Path(str(resources.files(f"deadreckon.{name}"))) for name in ("schemas", "projections"))
    sources = (file for folder in folders for file in folder.rglob("*.py"))
    return zlib.crc32(b"".join(sorted(file.read_bytes() for file in sources)))


def heading(body: bytes) -> bytes:
    """The line that goes before the body."""
    return b"%08x %08x\n" % (code_version(), zlib.crc32(body))


def read(path: Path) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            first, body = file.read(len(heading(b""))), file.read()
    except OSError:
        return None
    return body if first == heading(body) else None
