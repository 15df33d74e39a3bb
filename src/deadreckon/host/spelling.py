"""On a disk that folds case or normalises Unicode, one file answers to many spellings. One of them is listed."""

import os
import unicodedata
from contextlib import suppress
from pathlib import Path


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())


def as_listed(path: Path) -> Path:
    """The absolute path, with each part that exists spelt as its folder lists it."""
    listed = Path(path.anchor)
    for name in path.parts[1:]:
        with suppress(OSError):
            status = os.lstat(listed / name)
            others = {name.swapcase(), *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))} - {name}
            if any(os.path.lexists(listed / other) for other in others) and name not in (names := os.listdir(listed)):
                alike = (other for other in names if _folded(other) == _folded(name))
                name = next((other for other in alike if os.path.samestat(status, os.lstat(listed / other))), name)
        listed /= name
    return listed
