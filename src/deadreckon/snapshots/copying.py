"""Hands a snapshot to another task: by freezing it into a base that both read, or else as a copy."""

import io
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from deadreckon.schemas.values import Snapshot
from deadreckon.snapshots import git_state, reading, tree, upkeep
from deadreckon.snapshots.archive import PieceReader
from deadreckon.snapshots.tree import Entry
from deadreckon.storage.repository import PackWriter, Repository, is_shared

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
            return replace(entry, content=tuple(copied[node] for node in entry.content))
        return replace(entry, content=contents.get((entry.content, entry.holes), ())) if entry.kind == "file" else entry

    pending = list(root.content)
    while pending:  # children first, with no recursion: a tree may be deeper than the stack
        entries = nodes[pending[-1]]
        if missing := {node for e in entries if e.kind == "folder" for node in e.content if node not in copied}:
            pending += missing
        else:
            copied[pending.pop()] = writer.add(msgspec.msgpack.encode(list(map(renamed, entries))))
    return renamed(root)


def _freeze(snapshot: Snapshot, source: Repository) -> int:
    """Copies what only the task's own packs hold of it to a base. Returns the bytes that this took."""
    assert source.shared is not None
    source.refresh_index()
    needed, writer = upkeep.Reachable(source), PackWriter(source, source.shared.frozen.name)
    with source.reading_a_whole_tree():
        needed.add([snapshot.id])
        private = sorted(
            (each for each in needed.objects if not is_shared(source.locate(each).pack)), key=source.locate
        )
        for object_id, data in zip(private, source.get_many(private), strict=True):
            writer.add_sealed(object_id, source.seal(data, object_id, writer.base))
    writer.flush()
    return writer.added_bytes


def _copy(snapshot: Snapshot, source: Repository, target: Repository) -> tuple[str, int]:
    """As a scan of the same files there would store it."""
    source.refresh_index()
    target.refresh_index()
    manifest, writer = tree.load_manifest(source, snapshot.id), PackWriter(target, target.first_base)
    with source.reading_a_whole_tree():
        root = _copy_tree(source, writer, manifest.root)
    left_out = writer.add(source.get(manifest.left_out))
    snapshot_id = writer.add(
        msgspec.msgpack.encode(tree.Manifest(tree.FORMAT_VERSION, root, left_out, manifest.unstable))
    )
    writer.flush()
    return snapshot_id.hex(), writer.added_bytes


def hand_over(snapshot: Snapshot, source: Repository, target: Repository) -> Snapshot:
    git = snapshot.git and git_state.copy(snapshot.git, source, target)
    if snapshot.git_only and git is not None:
        return git_state.pointer(git, generation=0)
    if source.shared and target.shared and source.shared.frozen in target.shared.inherited:
        snapshot_id, added = snapshot.id, _freeze(snapshot, source)
    else:
        snapshot_id, added = _copy(snapshot, source, target)
    return replace(snapshot, id=snapshot_id, git=git, generation=0, added_bytes=added, stored_bytes=target.stored_bytes)
