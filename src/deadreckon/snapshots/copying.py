"""Copies a snapshot to another task's repository, as a scan of the same files there would store it."""

import io
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from deadreckon.schemas.values import Snapshot
from deadreckon.snapshots import git_state, reading, tree
from deadreckon.snapshots.archive import PieceReader
from deadreckon.snapshots.tree import Entry
from deadreckon.storage.repository import PackWriter, Repository

_Content = tuple[tuple[bytes, ...], tuple[tuple[int, int], ...]]


class _Part:
    """The next so many bytes of a stream."""

    def __init__(self, stream: reading.Source, length: int) -> None:
        self._stream, self._left = stream, length

    def read(self, n: int) -> bytes:
        data = self._stream.read(min(n, self._left))
        self._left -= len(data)
        return data


def _copy_files(source: Repository, writer: PackWriter, files: Iterator[Entry]) -> dict[_Content, tuple[bytes, ...]]:
    """Each key cuts chunks at other places, so files are cut anew."""
    distinct = {(file.content, file.holes): file for file in files if file.content}
    in_order = sorted(distinct.values(), key=lambda file: source.locate(file.content[0]))
    stream = io.BufferedReader(PieceReader(source.get_many(chunk for file in in_order for chunk in file.content)))
    return {
        (file.content, file.holes): tuple(
            chunk
            for start, end in reading.data_ranges(file.size, file.holes)
            for chunk in reading.chunks(_Part(stream, end - start), end - start, writer)
        )
        for file in in_order
    }


def _copy_tree(source: Repository, writer: PackWriter, root: Entry) -> Entry:
    nodes = dict(tree.walk(source, [root], set()))
    contents = _copy_files(source, writer, (e for entries in nodes.values() for e in entries if e.kind == "file"))
    copied: dict[bytes, bytes] = {}

    def renamed(entry: Entry) -> Entry:
        if entry.kind == "folder":
            return replace(entry, content=(copied[entry.content[0]],))
        return replace(entry, content=contents.get((entry.content, entry.holes), ())) if entry.kind == "file" else entry

    pending = [root.content[0]]
    while pending:  # children first, with no recursion: a tree may be deeper than the stack
        entries = nodes[pending[-1]]
        if missing := {e.content[0] for e in entries if e.kind == "folder" and e.content[0] not in copied}:
            pending += missing
        else:
            copied[pending.pop()] = writer.add(msgspec.msgpack.encode(list(map(renamed, entries))))
    return renamed(root)


def copy(snapshot: Snapshot, source: Repository, target: Repository) -> Snapshot:
    git = snapshot.git and git_state.copy(snapshot.git, source, target)
    if snapshot.git_only and git is not None:
        return git_state.pointer(git, generation=0)
    source.refresh_index()
    target.refresh_index()
    manifest, writer = tree.load_manifest(source, snapshot.id), PackWriter(target)
    with source.reading_a_whole_tree():
        root = _copy_tree(source, writer, manifest.root)
    copied = replace(manifest, root=root, left_out=writer.add(source.get(manifest.left_out)))
    snapshot_id = writer.add(msgspec.msgpack.encode(copied)).hex()
    writer.flush()
    sizes = {"added_bytes": writer.added_bytes, "stored_bytes": target.stored_bytes}
    return replace(snapshot, id=snapshot_id, git=git, generation=0, **sizes)
