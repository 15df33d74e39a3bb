"""The keys and the store, as only control may use them, and the shares of them that it grants."""

from functools import cached_property

from deadreckon.errors import Refused
from deadreckon.runtime.context import Context
from deadreckon.schemas import work
from deadreckon.services.control.store import credentials as issuing
from deadreckon.services.control.store import sharing
from deadreckon.services.control.store.keys import Keys
from deadreckon.storage import locations
from deadreckon.storage.repository import Repository
from deadreckon.storage.store import Store


class StoreAccess:
    def __init__(self, context: Context) -> None:
        self._context, self.keys = context, Keys(context.home)
        self.location, role = context.store_location, context.settings.store_role
        self.issuer = issuing.Issuer(self.location, role) if role and locations.is_s3(self.location) else None
        sharing.note_location(context)

    @cached_property
    def store(self) -> Store:
        """With control's own credentials, which alone may delete."""
        return self._context.open_store(self.location, None)

    def repository(self, task: str) -> Repository:
        return Repository(self.store, task, self.keys.get(task))

    def check_store(self, named: str | None) -> None:
        if named not in (None, self.location):
            raise Refused(
                f"this command names the store {named}, but control runs with {self.location}. "
                "Give all that share a home or a server the same DEADRECKON_STORE."
            )

    async def access(self, request: work.GrantAccess) -> work.Access:
        def access() -> work.Access:
            if request.role != "read":
                sharing.check_may_write(self._context, request.task)
            credentials = self.issuer.issue(request.task, request.role) if self.issuer else None
            return work.Access(self.keys.get(request.task), self.location, credentials)

        return await self._context.machine.in_thread(access)
