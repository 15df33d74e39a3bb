"""The keys and the store, as only control may use them, and the shares of them that it grants."""

from functools import cached_property

from msgspec.structs import replace

from deadreckon.errors import Refused
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import work
from deadreckon.schemas.values import Snapshot
from deadreckon.services.control.store import credentials as issuing
from deadreckon.services.control.store import sharing
from deadreckon.services.control.store.bases import Bases
from deadreckon.services.control.store.keys import Keys
from deadreckon.snapshots import copying
from deadreckon.storage import locations
from deadreckon.storage.repository import Repository
from deadreckon.storage.store import Store


class StoreAccess:
    def __init__(self, context: Context) -> None:
        self._context, self.keys = context, Keys(context.home)
        self.location, role = context.store_location, context.settings.store_role
        self.issuer = issuing.Issuer(self.location, role) if role and locations.is_s3(self.location) else None
        self.bases = Bases(context, self.keys, lambda: self.store)
        sharing.note_location(context)

    @cached_property
    def store(self) -> Store:
        """With control's own credentials, which alone may delete."""
        return self._context.open_store(self.location, None)

    def repository(self, task: str) -> Repository:
        return Repository(self.store, task, *self.keys.get(task))

    def hand_over(self, snapshot: Snapshot, parent: Task, task: str, owner: str) -> Snapshot:
        """The first snapshot of a fork or a child. No clean-up may run meanwhile."""
        self.bases.give_to_offshoot(task, owner, parent.id)
        given = copying.hand_over(snapshot, self.repository(parent.id), self.repository(task))
        return replace(given, copied_from=given.copied_from or parent.files.path)

    def check_store(self, named: str | None) -> None:
        if named not in (None, self.location):
            raise Refused(
                f"this command names the store {named}, but control runs with {self.location}. "
                "Give all that share a home or a server the same DEADRECKON_STORE."
            )

    async def access(self, request: work.GrantAccess, task: Task) -> work.Access:
        has_no_snapshot = task.setup.has_workspace and not task.files.snapshots and task.readable
        fills_base = has_no_snapshot and request.role == "snapshots"

        def access() -> work.Access:
            if request.role != "read":
                sharing.check_may_write(self._context, task.id)
            if has_no_snapshot and request.role != "values":
                self.bases.give_to_new_task(task)
            key, shared = self.keys.get(task.id)
            shared = None if request.role == "values" else shared
            credentials = self.issuer.issue(task.id, request.role, shared, fills_base) if self.issuer else None
            return work.Access(key, self.location, credentials, shared, fills_base)

        return await self._context.machine.in_thread(access)
