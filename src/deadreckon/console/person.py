"""Who uses the console, and so what is worth offering. Control has the last word."""

from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

import anyio

from deadreckon.client.control import ControlClient
from deadreckon.errors import DeadreckonError
from deadreckon.projections.decide import commands
from deadreckon.projections.state.task import Task
from deadreckon.schemas import work
from deadreckon.schemas.values import ActorRole
from deadreckon.services.control.auth.admission import Sender

_ANSWER_SECONDS = 2.0


@dataclass
class Person:
    can_host: bool
    """Whether the console's machine can run a task that has no pool."""
    sender: Sender | None = None
    """None until control has said whose the token is. Everything is offered meanwhile."""

    async def identify(self, client: ControlClient) -> None:
        """A token's actor and roles never change, so one answer is enough."""
        settings = client.context.settings
        if not settings.token:
            self.sender = Sender(settings.actor, get_args(ActorRole))
        elif self.sender is None:
            with anyio.move_on_after(_ANSWER_SECONDS), suppress(DeadreckonError):
                self.sender = Sender(*await client.ask_control(work.Identify(), tuple[str, tuple[ActorRole, ...]]))

    def may(self, kind: type, owner: str | None = None) -> bool:
        return self.sender is None or self.sender.refusal(kind, owner) is None

    def refusal(self, kind: type, task: Task) -> str | None:
        """What control would say to this kind of request: by the roles, or by the task's approvers."""
        if self.sender is None:
            return None
        return self.sender.refusal(kind, task.owner) or commands.approver_refusal(task, kind, self.sender.actor)
