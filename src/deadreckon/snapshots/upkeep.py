"""Finds what snapshots still need, verifies it, and moves it out of packs that are to go."""

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from deadreckon.errors import Damaged
from deadreckon.snapshots import tree
from deadreckon.storage.repository import PACKS_PER_MERGE, SMALL_PACK_BYTES, PackWriter, Repository, is_shared

_SPARSE_SHARE = 0.5
_FEW_SMALL_PACKS = PACKS_PER_MERGE // 4


@dataclass
class Reachable:
    """The objects that some snapshots reach."""

    repository: Repository
    objects: set[bytes] = field(default_factory=set)
    _opened: set[bytes] = field(default_factory=set)

    def add(self, snapshot_ids: Iterable[str]) -> None:
        """Raises Damaged if a tree cannot be read, since then nobody knows what it needs."""
        roots = []
        for snapshot_id in snapshot_ids:
            manifest = tree.load_manifest(self.repository, snapshot_id)
            self.objects |= {bytes.fromhex(snapshot_id), manifest.left_out}
            roots.append(manifest.root)
        for node, entries in tree.walk(self.repository, roots, self._opened):
            self.objects.add(node)
            self.objects.update(chunk for entry in entries if entry.kind == "file" for chunk in entry.content)


def newest_intact(repository: Repository, snapshot_ids: Iterable[str]) -> str | None:
    """The first of these whose every object can be read."""
    verified: set[bytes] = set()
    bad: set[bytes] = set()
    for snapshot_id in snapshot_ids:
        marks, reading = Reachable(repository), None
        try:
            marks.add([snapshot_id])
            if marks.objects & bad:
                continue
            pending = sorted(marks.objects - verified, key=repository.locate)
            objects = repository.get_many(pending)
            for reading in pending:
                next(objects)
                verified.add(reading)
        except Damaged:
            bad |= {reading} if reading else set()
            continue
        return snapshot_id
    return None


def wasteful_packs(repository: Repository, live: Collection[bytes], written_before: float) -> list[str]:
    """Packs that are mostly dead, and small ones if there are many."""
    used: Counter[str] = Counter()
    for object_id in live:
        if (location := repository.index.get(object_id)) is not None:
            used[location.pack] += location.length
    own = (pack for pack in repository.trailers if not is_shared(pack))
    old = [pack for pack in own if repository.listed[pack].written_at <= written_before]
    held = {pack: sum(length for _, length in repository.trailers[pack].contents) for pack in old}
    sparse = {pack for pack in old if used[pack] < _SPARSE_SHARE * held[pack]}
    small = {pack for pack in old if pack not in sparse and held[pack] < SMALL_PACK_BYTES}
    return sorted(sparse | (small if len(small) > _FEW_SMALL_PACKS else set()))


def intact_objects(repository: Repository, pack: str, wanted: Collection[bytes]) -> dict[bytes, bytes]:
    """Those of the wanted objects that this pack holds and that verify, still sealed."""
    locations = [item for item in repository.trailers[pack].locations(pack) if item[0] in wanted]
    data = repository.store.get(repository.pack_name(pack)) if locations else None
    intact = {}
    for object_id, at in locations:
        with suppress(Damaged):
            sealed = (data or b"")[at.start : at.start + at.length]
            repository.unseal(pack, sealed, object_id)
            intact[object_id] = sealed
    return intact


def damaged_packs(repository: Repository, live: Collection[bytes]) -> list[str]:
    """Reads every copy of every live object."""
    return [
        pack
        for pack, trailer in sorted(repository.trailers.items())
        if len(intact_objects(repository, pack, live)) < sum(object_id in live for object_id, _ in trailer.contents)
    ]


def evacuate(repository: Repository, live: Collection[bytes]) -> list[str]:
    """See to it that live objects in retired packs have a verified copy elsewhere. Returns the packs that may go.

    A base's pack stays, retired or not, since other tasks read it.
    """
    doomed = {p: trailer for p, trailer in repository.trailers.items() if p in repository.retired and not is_shared(p)}
    needed = {object_id for trailer in doomed.values() for object_id, _ in trailer.contents if object_id in live}
    for pack in {repository.index[object_id].pack for object_id in needed} - repository.retired:
        needed -= intact_objects(repository, pack, needed).keys()
    writer = PackWriter(repository)
    for pack in sorted(doomed, key=lambda pack: repository.listed[pack].written_at):
        for object_id, sealed in intact_objects(repository, pack, needed).items():
            writer.add_sealed(object_id, sealed)
            needed.remove(object_id)
    writer.flush()
    return [pack for pack, trailer in doomed.items() if needed.isdisjoint(dict(trailer.contents))]
