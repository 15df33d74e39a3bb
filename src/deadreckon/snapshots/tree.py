"""What a snapshot is made of: a manifest, a tree of folder nodes, and chunks."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from deadreckon.errors import Damaged
from deadreckon.schemas import limits
from deadreckon.schemas.values import Snapshot, shorten
from deadreckon.storage.jsonable import as_text
from deadreckon.storage.repository import Repository

FORMAT_VERSION = 1


class Entry(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    name: bytes
    kind: Literal["file", "folder", "link"]
    mode: int
    mtime_ns: int
    size: int = 0
    """A file's length, or the total below a folder."""
    content: tuple[bytes, ...] = ()
    """A file's chunk ids, a folder's node id, or a link's target."""
    below: int = 0
    """The number of entries below a folder."""
    xattrs: tuple[tuple[bytes, bytes], ...] = ()
    holes: tuple[tuple[int, int], ...] = ()
    """Start and length of each hole. The chunks hold only what lies between."""
    inode: bytes = b""
    """For a file with several names in the tree: the first of them."""


class Manifest(Struct, frozen=True):
    version: int
    root: Entry
    excluded: tuple[bytes, ...] = ()
    skipped: tuple[tuple[bytes, str], ...] = ()
    unstable: tuple[bytes, ...] = ()


class Difference(NamedTuple):
    path: bytes
    old: Entry | None
    new: Entry | None


_NODE = msgspec.msgpack.Decoder(list[Entry])


def join(folder: bytes, name: bytes) -> bytes:
    return folder + b"/" + name if folder else name


def shown(path: bytes) -> str:
    return shorten(as_text(path or b"."), 300)


def sample(lines: list[str]) -> tuple[str, ...]:
    more = len(lines) - limits.LISTED_PATHS
    return (*lines[: limits.LISTED_PATHS], *([f"and {more} more"] if more > 0 else []))


def pointer(snapshot_id: bytes, manifest: Manifest, added_bytes: int = 0) -> Snapshot:
    return Snapshot(
        id=snapshot_id.hex(),
        entries=manifest.root.below,
        size=manifest.root.size,
        added_bytes=added_bytes,
        excluded=len(manifest.excluded),
        skipped=sample([f"{shown(path)} ({why})" for path, why in manifest.skipped]),
        unstable=sample([shown(path) for path in manifest.unstable]),
    )


def load_manifest(repository: Repository, snapshot_id: str) -> Manifest:
    data = repository.get(bytes.fromhex(snapshot_id))
    try:
        version = msgspec.msgpack.decode(data, type=dict[str, object]).get("version")
        if version != FORMAT_VERSION:
            raise Damaged(f"snapshot {snapshot_id[:12]} has format {version}. Upgrade deadreckon to read it.")
        return msgspec.msgpack.decode(data, type=Manifest)
    except msgspec.DecodeError as error:
        raise Damaged(f"snapshot {snapshot_id[:12]} has no valid manifest: {error}") from error


def children(repository: Repository, folder: Entry | None) -> dict[bytes, Entry]:
    """A folder's entries. No name that passes can lead outside the folder."""
    if folder is None or folder.kind != "folder":
        return {}
    try:
        entries = _NODE.decode(repository.get(folder.content[0]))
    except (msgspec.DecodeError, IndexError) as error:
        raise Damaged(f"the folder {shown(folder.name)} in the snapshot has no valid node: {error}") from error
    by_name = {entry.name: entry for entry in entries}
    for entry in entries:
        unsafe = entry.name in (b"", b".", b"..") or b"/" in entry.name or b"\0" in entry.name
        if unsafe or by_name[entry.name] is not entry or (entry.kind != "file" and len(entry.content) != 1):
            raise Damaged(f"the snapshot holds an entry that no folder can have: {entry.name!r}")
    return by_name


def differences(repository: Repository, old: Entry | None, new: Entry | None) -> Iterator[Difference]:
    """Every path whose entry differs, parents first. Equal folders are not opened."""
    pending = [Difference(b"", old, new)] if old != new else []
    while pending:
        difference = pending.pop()
        yield difference
        path, old, new = difference
        if old is not None and new is not None and old.content == new.content:
            continue
        before, after = children(repository, old), children(repository, new)
        for name in sorted(before.keys() | after.keys(), reverse=True):
            if before.get(name) != after.get(name):
                pending.append(Difference(join(path, name), before.get(name), after.get(name)))


def only_touched(difference: Difference) -> bool:
    """Whether this is a folder that differs only through its contents or its time."""
    _, old, new = difference
    if old is None or new is None or old.kind != "folder" or new.kind != "folder":
        return False
    return (old.mode, old.xattrs) == (new.mode, new.xattrs)
