"""A restore works or says what is wrong, and changes nothing outside its folder.

An input is the plaintext of a pack: a list of objects, whose ids are their indexes, and then what to put in place of
its trailer, if anything. The harness seals it under a test key. Objects 0 and 1 are manifests, restored in turn.
In the seeds one has format 1, and the other format 2, with folders in several parts.
"""

import io
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import msgpack

from deadreckon.errors import Damaged, WorkspaceError
from deadreckon.snapshots import archive, tree
from deadreckon.snapshots.cache import StatCache
from deadreckon.snapshots.exclusions import Exclusions
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.restore import restore
from deadreckon.snapshots.tree import Entry, LeftOut, Manifest
from deadreckon.storage.repository import Repository
from deadreckon.testing.simulator.store import MemoryStore
from fuzz import mutation
from support.trees import walk

PATHS = (b"", b".", b"..", b"../outside", b"../outside/kept", b"/", b"/kept", b"link/kept", b"a\0", b"x" * 300)
EXTREMES = (*mutation.NUMBERS, *PATHS, *(bytes([n]) for n in range(10)), "file", "folder", "link", None, [], [[0, 1]])
DEPTH, TAR_BYTES = 8, 100_000


def _entry(name, kind, *content, **more):
    return Entry(name, kind, 0o750, 10**18, content=content, **more)


def seeds():
    file = _entry(b"a", "file", b"\5", size=4, inode=b"a", xattrs=((b"user.a", b"b"),))
    sparse = _entry(b"kept", "file", b"\5", size=14, holes=((0, 10),))
    objects = [
        Manifest(1, _entry(b"", "folder", b"\2"), b"\6"),
        Manifest(2, _entry(b"", "folder", b"\3", b"\7"), b"\6"),
        [file, _entry(b"link", "link", b"../outside"), _entry(b"sub", "folder", b"\4")],
        [file, _entry(b"link", "folder", b"\4"), _entry(b"sub", "link", b"../outside")],
        [msgspec.structs.replace(file, name=b"b"), sparse],
        b"data",
        LeftOut((b"cache",), ((b"pipe", "a FIFO"),)),
        [_entry(b"wide", "folder", b"\4", b"\10")],
        [_entry(b"z", "link", b"../../outside")],
    ]
    cipher = _repository().cipher
    trailer = [[(bytes([n]), len(cipher.seal(_plain(each), b""))) for n, each in enumerate(objects)], ["merged"]]
    backwards = [objects[1], objects[0], *objects[2:]]
    return [msgpack.encode(each) for each in ([objects, None], [objects, trailer], [backwards, None])]


def mutate(data, random):
    with suppress(ValueError, RecursionError):
        document = msgpack.decode(data)
        mutation.change(document, random, EXTREMES)
        return msgpack.encode(document)
    return data


def _repository():
    return Repository(MemoryStore(), "t", bytes(32))


def _plain(value):
    return value if isinstance(value, bytes) else msgpack.encode(value)


def _rooted(value, outside):
    """Absolute paths lead to the watched folder, so that even a faulty restore harms nothing."""
    if isinstance(value, list):
        return [_rooted(each, outside) for each in value]
    if isinstance(value, dict):
        return {key: _rooted(each, outside) for key, each in value.items()}
    return outside + value if isinstance(value, bytes) and value.startswith(b"/") else value


def pack(objects, trailer):
    repository = _repository()
    seal = repository.cipher.seal
    sealed = {bytes([n]): seal(_plain(each), bytes([n])) for n, each in enumerate(objects[:256])}
    if trailer is None:
        repository.put_pack(sealed)
    else:
        tail = seal(_plain(trailer), b"pack m0")
        repository.store.put(repository.pack_name("m0"), b"".join((*sealed.values(), tail, len(tail).to_bytes(4))))
    return repository


def _restore_both(repository, folder):
    current = None
    repository.refresh_index()
    for snapshot_id in ("00", "01"):
        manifest = tree.load_manifest(repository, snapshot_id)
        restore(repository, folder, manifest, current, StatCache(), Exclusions(), Progress())
        tree.load_left_out(repository, current := manifest)


def as_tar(repository):
    output = io.BytesIO()
    manifest = tree.load_manifest(repository, "00")
    if all(new.size < TAR_BYTES for *_, new in tree.differences(repository, None, manifest.root)):
        archive.write_tar(repository, manifest, output, Progress())
    return output.getvalue()


def _remove(folder):
    folder.chmod(0o700)
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree(folder)


def check(data):
    """Returns the refusal, if there was one."""
    try:
        objects, trailer = msgpack.decode(data, type=tuple[list, object])
    except (ValueError, RecursionError) as error:
        return error
    if data.count(b"..") >= DEPTH:
        return ValueError("it could lead above the watched folder")
    root = Path(tempfile.mkdtemp(prefix="deadreckon-fuzz-"))
    try:
        parent = root.joinpath(*"d" * DEPTH)
        (folder := parent / "restored").mkdir(parents=True)
        (outside := parent / "outside").mkdir()
        (outside / "kept").write_text("kept")
        before, refusal = walk(root, ignore=["restored"]), None
        repository = pack(_rooted(objects, bytes(outside)), trailer)
        with suppress(Damaged):
            as_tar(repository)
        try:
            _restore_both(repository, folder)
        except (Damaged, WorkspaceError) as error:
            refusal = error
        assert walk(root, ignore=["restored"]) == before, "a restore wrote outside its folder"
        assert (outside / "kept").stat().st_nlink == 1, "a restore linked to a file outside its folder"
        return refusal
    finally:
        _remove(root)
