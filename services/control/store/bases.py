"""Which bases a task gets, and their removal once no task has them."""

import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from pathlib import Path

from deadreckon.errors import Damaged, StoreError
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import envelope
from deadreckon.schemas.addresses import recordable
from deadreckon.schemas.work import Base, Shared
from deadreckon.services.control.store import sharing
from deadreckon.services.control.store.keys import Keys
from deadreckon.storage import files, locations
from deadreckon.storage.cipher import KEY_BYTES
from deadreckon.storage.store import FolderStore, Store, bytes_under

MOST_INHERITED = 6
# After this a tree is stored anew, so that pruning comes to free what has left it.
HANDED_ON_SECONDS = 30 * 86_400
_SMALL_BYTES = 1024 * 1024


def _new_base() -> Base:
    return Base(secrets.token_hex(8), os.urandom(KEY_BYTES))


class Bases:
    """Its methods block."""

    def __init__(self, context: Context, keys: Keys, store: Callable[[], Store]) -> None:
        self._store = store
        self._context, self._keys, self._latest = context, keys, context.home.keys / "trees"

    def _anew(self, owner: str) -> Shared:
        now = self._context.machine.now()
        return Shared(owner, secrets.token_hex(8), os.urandom(KEY_BYTES), now, (), _new_base(), _new_base())

    def _latest_on_tree_of(self, task: Task) -> Path:
        """It names a task, and only saves room. What one task excludes, it must not read in another's base."""
        setup = task.setup
        place = setup.workspace or recordable(setup.source or "")
        tree = task.owner, place, setup.exclude, setup.cachedir_tag, self._context.store_location
        return self._latest / envelope.digest(ascii(tree).encode())[:32]

    def _worth_having(self, theirs: Shared) -> tuple[Base, ...]:
        """The largest that a task started from. None at all if changes have come to outweigh the tree."""
        offered = [*theirs.inherited, *([theirs.first] if theirs.first else [])]
        sizes = {base: bytes_under(self._store(), locations.base_prefix(theirs.tree, base.name)) for base in offered}
        if sum(sizes.values()) > 2 * next(filter(None, sizes.values()), 0) + _SMALL_BYTES:
            return ()
        kept = sorted(filter(sizes.__getitem__, offered), key=sizes.__getitem__)[-MOST_INHERITED:]
        return tuple(base for base in offered if base in kept)

    def _may_share_with(self, other: str) -> bool:
        """The original of a copied home would remove the base without knowing of us."""
        return not sharing.is_also_the_originals(self._context, other)

    def _offer(self, task: Task) -> tuple[str, Shared, tuple[Base, ...]] | None:
        """The last task of its owner on the same tree, what that has, and which of it to inherit."""
        with suppress(OSError, ValueError, Damaged, StoreError):  # it then stores the tree anew
            other, tree = self._latest_on_tree_of(task).read_text().split()
            theirs = self._keys.get(other)[1]
            if theirs is None or (theirs.owner, theirs.tree) != (task.owner, tree) or not self._may_share_with(other):
                return None
            if self._context.machine.now() - theirs.since < HANDED_ON_SECONDS and (bases := self._worth_having(theirs)):
                return other, theirs, bases
        return None

    def give_to_new_task(self, task: Task) -> None:
        """Before anyone gets its keys."""
        if (own := self._keys.get(task.id)[1]) is not None and own.owner == task.owner:
            return
        other, seen, inherited = self._offer(task) or (None, None, ())

        def choose(own: Shared | None, theirs: Shared | None) -> Shared:
            if own is not None and own.owner == task.owner:
                return own
            if theirs is None or theirs != seen:
                return self._anew(task.owner)
            return Shared(task.owner, theirs.tree, theirs.naming_key, theirs.since, inherited, _new_base(), _new_base())

        self._keys.share(task.id, choose, other)
        if (given := self._keys.get(task.id)[1]) is not None:
            files.write_file(self._latest_on_tree_of(task), f"{task.id} {given.tree}".encode(), durable=False)

    def give_to_offshoot(self, task: str, owner: str, parent: str) -> None:
        """For a fork or a child. With another owner, or from a task of release 0.1.0, it shares nothing."""

        def choose(own: Shared | None, theirs: Shared | None) -> Shared:
            if theirs is None or theirs.owner != owner or not self._may_share_with(parent):
                return own if own and own.owner == owner and not own.inherited else self._anew(owner)
            if own is not None and own.owner == owner and theirs.frozen in own.inherited:
                return own
            return Shared(owner, theirs.tree, theirs.naming_key, theirs.since, tuple(theirs.bases), None, _new_base())

        self._keys.share(task, choose, parent)

    def hand_on_no_more(self, shared: Shared | None) -> None:
        """After an erasure or damage. The next task on that tree stores it anew."""
        if shared is not None:
            self.forget({shared.tree})

    def forget(self, tasks_or_trees: Set[str]) -> None:
        for path in self._latest.glob("[!.]*"):
            with suppress(OSError, ValueError):
                if not tasks_or_trees.isdisjoint(path.read_text().split()):
                    path.unlink()

    def bytes_held_only_by(self, tasks: Set[str]) -> Counter[str]:
        """Each base counts for one of them."""
        prefixes, found = dict[str, str](), Counter[str]()
        for task in tasks:
            with suppress(Damaged):
                prefixes |= locations.base_prefixes(self._keys.get(task)[1])
        for name, holders in (self._keys.holders(prefixes.keys()) if prefixes else {}).items():
            if holders and tasks >= set(holders):
                found[holders[0]] += bytes_under(self._store(), prefixes[name])
        return found

    def remove_unheld(self, prefixes: Iterable[str]) -> tuple[int, list[str]]:
        """Returns how many objects went, and the tasks for which some of these bases stay."""
        by_name = {prefix.split("/")[2]: prefix for prefix in prefixes}
        store, removed, holders = self._store(), 0, set[str]()
        for name, tasks in (self._keys.holders(by_name.keys()) if by_name else {}).items():
            listing = store.listing(by_name[name])
            holders.update(tasks if listing else ())
            for each in () if tasks else listing:
                store.delete(each)
                removed += 1
            if isinstance(store, FolderStore) and not tasks:
                store.remove_if_empty(by_name[name])
                store.remove_if_empty(by_name[name].removesuffix(f"{name}/"))
        return removed, sorted(holders)
