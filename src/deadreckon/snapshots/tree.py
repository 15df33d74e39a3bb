"""What a snapshot is made of: a manifest, a tree of folder nodes, and chunks."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from deadreckon.errors import Damaged
from deadreckon.schemas import limits
from deadreckon.schemas.values import shorten
from deadreckon.storage.jsonable import as_text
from deadreckon.storage.repository import PackWriter, Repository

FORMAT_VERSION = 2

T = TypeVar("T")
Offset = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Entry(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    name: bytes
    kind: Literal["file", "folder", "link"]
    mode: Annotated[int, Meta(ge=0, lt=2**16)]
    mtime_ns: int
    size: Offset = 0
    """A file's length, or the total below a folder."""
    content: tuple[bytes, ...] = ()
    """A file's chunk ids, a folder's node ids, or a link's target."""
    below: int = 0
    """The number of entries below a folder."""
    xattrs: tuple[tuple[bytes, bytes], ...] = ()
    holes: tuple[tuple[Offset, Offset], ...] = ()
    """Start and length of each hole. The chunks hold only what lies between."""
    inode: bytes = b""
    """For a file with several names in the tree: the first of them."""


class LeftOut(Struct, frozen=True):
    excluded: tuple[bytes, ...] = ()
    skipped: tuple[tuple[bytes, str], ...] = ()


class Manifest(Struct, frozen=True):
    version: int
    root: Entry
    left_out: bytes
    """The id of a LeftOut. It seldom changes, so most snapshots share one."""
    unstable: tuple[bytes, ...] = ()


class Difference(NamedTuple):
    path: bytes
    old: Entry | None
    new: Entry | None

    @property
    def kind(self) -> Literal["added", "changed", "removed"]:
        return "removed" if self.new is None else "changed" if self.old else "added"


def join(folder: bytes, name: bytes) -> bytes:
    return folder + b"/" + name if folder else name


def lineage(path: bytes) -> Iterator[bytes]:
    """The path and each folder above it, short of the root."""
    while path:
        yield path
        path = path.rpartition(b"/")[0]


def shown(path: bytes | str | Path) -> str:
    """A name need not be UTF-8, and JSON must be."""
    return shorten(as_text(os.fsencode(path) or b"."), 300)


def sample(lines: list[str]) -> tuple[str, ...]:
    more = len(lines) - limits.LISTED_PATHS
    return (*lines[: limits.LISTED_PATHS], *([f"and {more} more"] if more > 0 else []))


def _decoded(data: bytes, shape: type[T], problem: str) -> T:
    try:
        return msgspec.msgpack.decode(data, type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Damaged(f"{problem}: {error}") from error


def load_left_out(repository: Repository, manifest: Manifest) -> LeftOut:
    return _decoded(repository.get(manifest.left_out), LeftOut, "the snapshot has no valid list of what it left out")


def load_manifest(repository: Repository, snapshot_id: str) -> Manifest:
    data, problem = repository.get(bytes.fromhex(snapshot_id)), f"snapshot {snapshot_id[:12]} has no valid manifest"
    if (version := _decoded(data, dict[str, object], problem).get("version")) not in (1, FORMAT_VERSION):
        raise Damaged(f"snapshot {snapshot_id[:12]} has format {version}. Upgrade deadreckon to read it.")
    manifest = _decoded(data, Manifest, problem)
    if manifest.root.kind != "folder" or _is_malformed(manifest.root):
        raise Damaged(f"{problem}: its root is not a folder")
    return manifest


def _is_malformed(entry: Entry) -> bool:
    if entry.kind != "file" and not entry.content:
        return True
    if entry.kind == "link" and (len(entry.content) != 1 or b"\0" in entry.content[0]):
        return True
    return bool(entry.xattrs) and any(b"\0" in name for name, _ in entry.xattrs)


def _children(node: bytes) -> dict[bytes, Entry]:
    """No name that passes can lead outside its folder."""
    entries = _decoded(node, list[Entry], "a folder in the snapshot has no valid node")
    by_name = {entry.name: entry for entry in entries}
    for entry in entries:
        unsafe = entry.name in (b"", b".", b"..") or b"/" in entry.name or b"\0" in entry.name
        if unsafe or by_name[entry.name] is not entry or _is_malformed(entry):
            raise Damaged(f"the snapshot holds an entry that no folder can have: {entry.name!r}")
    return by_name


def _read_nodes(repository: Repository, nodes: Iterable[bytes]) -> Iterator[tuple[bytes, dict[bytes, Entry]]]:
    """Each distinct node's id and entries, read in the order in which they are stored."""
    in_order = sorted(set(nodes), key=repository.locate)
    return zip(in_order, map(_children, repository.get_many(in_order)), strict=True)


def _nodes_of(entry: Entry | None) -> tuple[bytes, ...]:
    return entry.content if entry is not None and entry.kind == "folder" else ()


def _joined(nodes: list[dict[bytes, Entry]]) -> dict[bytes, Entry]:
    if len(nodes) == 1:
        return nodes[0]
    entries = {name: entry for node in nodes for name, entry in node.items()}
    if len(entries) < sum(map(len, nodes)):
        raise Damaged("the snapshot holds a folder that has one name twice")
    return entries


def children(repository: Repository, folder: Entry) -> dict[bytes, Entry]:
    return _joined([entries for _, entries in _read_nodes(repository, folder.content)])


def walk(repository: Repository, roots: list[Entry], opened: set[bytes]) -> Iterator[tuple[bytes, list[Entry]]]:
    """The id and entries of each node from these folders down that is not yet in `opened`, to which it is added."""
    level = roots
    while level:
        fresh, level = [node for folder in level for node in folder.content if node not in opened], []
        for node, entries in _read_nodes(repository, fresh):
            opened.add(node)
            level += (entry for entry in entries.values() if entry.kind == "folder")
            yield node, list(entries.values())


def _unshared(difference: Difference) -> tuple[set[bytes], set[bytes]]:
    old, new = set(_nodes_of(difference.old)), set(_nodes_of(difference.new))
    return old - new, new - old


def differences(repository: Repository, old: Entry | None, new: Entry | None) -> Iterator[Difference]:
    """Every path whose entry differs, level by level and folder by folder. Equal nodes are not opened."""
    level = [Difference(b"", old, new)] if old != new else []
    opened: set[bytes] = set()
    depth = 0
    while level:
        if depth > len(opened):
            raise Damaged("the snapshot holds a folder that contains itself")
        yield from level
        differing = [(d.path, _unshared(d)) for d in level if _nodes_of(d.old) != _nodes_of(d.new)]
        nodes = dict(_read_nodes(repository, (node for _, sides in differing for side in sides for node in side)))
        opened.update(nodes)
        level, depth = [], depth + 1
        for path, sides in differing:
            before, after = (_joined([nodes[node] for node in side]) for side in sides)
            for name in sorted(before.keys() | after.keys()):
                if before.get(name) != after.get(name):
                    level.append(Difference(join(path, name), before.get(name), after.get(name)))


def emptied(repository: Repository, folder: Entry) -> Entry:
    """The same folder with nothing in it."""
    writer = PackWriter(repository)
    node = writer.add(msgspec.msgpack.encode([]))
    writer.flush()
    return msgspec.structs.replace(folder, content=(node,), size=0, below=0)


def only_touched(difference: Difference) -> bool:
    """Whether this is a folder that differs only through its contents or its time."""
    _, old, new = difference
    if old is None or new is None or old.kind != "folder" or new.kind != "folder":
        return False
    return (old.mode, old.xattrs) == (new.mode, new.xattrs)
