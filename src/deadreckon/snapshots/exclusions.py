"""Which paths a snapshot leaves out. No restore touches them either."""

import fnmatch
import os
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

_CACHEDIR_SIGNATURE = b"Signature: 8a477f597d28d172789f06886806bc55"


@dataclass(frozen=True)
class Exclusions:
    patterns: tuple[str, ...] = ()
    """Globs. One with a slash matches a path from the root; one without matches a name at any depth."""
    private: frozenset[bytes] = frozenset()
    """Paths of our own, such as the home, which are never read, restored or removed."""
    cachedir_tag: bool = False
    """Also leave out folders that hold a CACHEDIR.TAG."""

    @cached_property
    def terms(self) -> str:
        return ascii((self.patterns, sorted(self.private), self.cachedir_tag))

    @cached_property
    def _matchers(self) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
        # Some disks list a name in another Unicode form than it was typed in.
        given = {*self.patterns, *(unicodedata.normalize(f, each) for each in self.patterns for f in ("NFC", "NFD"))}
        patterns = {pattern.rstrip("/") for pattern in given}
        paths = {pattern.removeprefix("./").lstrip("/") for pattern in patterns if "/" in pattern}
        paths |= {re.sub(r"(^|/)\*\*/", r"\1", pattern) for pattern in paths}
        return _matcher({pattern for pattern in patterns if "/" not in pattern}), _matcher(paths)

    def matches(self, path: bytes) -> bool:
        names, paths = self._matchers
        return bool(names.match(path.rpartition(b"/")[2]) or paths.match(path))

    def is_tagged(self, folder: bytes, parent: int | None = None) -> bool:
        if not self.cachedir_tag:
            return False
        try:
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(folder + b"/CACHEDIR.TAG", flags, dir_fd=parent), "rb") as tag:
                return tag.read(len(_CACHEDIR_SIGNATURE)) == _CACHEDIR_SIGNATURE
        except OSError:
            return False

    def outermost(self, root: Path, path: bytes) -> bytes | None:
        """The excluded path that this one is, or lies in."""
        names = path.split(b"/")
        on_the_way = (b"/".join(names[: depth + 1]) for depth in range(len(names)))
        return next((p for p in on_the_way if self.matches(p) or self.is_tagged(os.fsencode(root) + b"/" + p)), None)


def _matcher(patterns: set[str]) -> re.Pattern[bytes]:
    return re.compile(os.fsencode("|".join(map(fnmatch.translate, patterns)) or "(?!)"))
