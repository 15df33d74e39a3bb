"""Who a caller is, whether their roles cover a request, and whether they are within their rate."""

from dataclasses import dataclass
from typing import get_args

import anyio

from deadreckon.bus.ports import Message
from deadreckon.errors import Forbidden, Overloaded, Unauthenticated, UsageError
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import commands as cmd
from deadreckon.schemas import limits, subjects, work
from deadreckon.schemas.values import ActorRole
from deadreckon.services.control.auth.tokens import Tokens

Request = cmd.AnyCommand | work.Authenticated

# The role that covers a request on any task, and the one that covers it on the caller's own. `administer` covers all.
_NEEDS: dict[type, tuple[ActorRole, ActorRole | None]] = {
    cmd.Submit: ("submit", None),
    cmd.AddSchedule: ("submit", None),
    cmd.RemoveSchedule: ("administer", "submit"),
    cmd.Resume: ("administer", "submit"),
    cmd.Send: ("administer", "submit"),
    cmd.Rewind: ("administer", "submit"),
    work.Fork: ("administer", "submit"),
    cmd.Pin: ("audit", "submit"),
    cmd.Stop: ("approve", "submit"),
    cmd.Revoke: ("approve", "submit"),
    cmd.Approve: ("approve", None),
    cmd.Deny: ("approve", None),
    cmd.Resolve: ("approve", None),
    cmd.Undo: ("approve", None),
    cmd.UndoByHand: ("approve", None),
    cmd.Release: ("approve", None),
    cmd.Accept: ("approve", None),
    **dict.fromkeys(cmd.WORKER_COMMANDS, ("administer", "submit")),
    work.GrantAccess: ("audit", "submit"),
    work.Query: ("audit", None),
    work.Attest: ("audit", None),
    work.ShowAuditKey: ("audit", None),
}
_BUCKETS_KEPT = 10_000


def sees_all(roles: tuple[ActorRole, ...]) -> bool:
    """These roles act on other people's tasks. `submit` does not, and sees only its own."""
    return not {"approve", "audit", "administer"}.isdisjoint(roles)


@dataclass(frozen=True)
class Sender:
    actor: str
    roles: tuple[ActorRole, ...]
    login: str = "local"
    """The id of its token."""

    def refusal(self, kind: type, owner: str | None = None) -> str | None:
        anywhere, own = _NEEDS.get(kind, ("administer", None))
        if not {"administer", anywhere}.isdisjoint(self.roles) or (own in self.roles and owner == self.actor):
            return None
        otherwise = f", or the role {own} and a task of one's own" if own else ""
        return f"this needs the role {anywhere}{otherwise}. The token of {self.actor} has: {', '.join(self.roles)}."

    def require(self, request: Request, owner: str | None = None) -> None:
        if (refusal := self.refusal(type(request), owner)) is not None:
            raise Forbidden(refusal)

    def require_free_or_own(self, task: Task) -> None:
        """For an id that is to be a new task's. Even the reply to a repeated request tells how a task stands."""
        if task.exists and task.owner != self.actor and not sees_all(self.roles):
            raise Forbidden(f"the id {task.id} is taken, and not by {self.actor}. Choose another id.")


class Admission:
    def __init__(self, context: Context, tokens: Tokens) -> None:
        self._context, self._tokens = context, tokens
        self._paid_until: dict[str, float] = {}

    def admit(self, request: Request, message: Message) -> Sender:
        caller = self._identify(request, message)
        self._charge(caller.actor)
        return caller

    def _identify(self, request: Request, message: Message) -> Sender:
        if request.token is not None:
            token = self._tokens.check(request.token, self._context.machine.now())
            return Sender(token.actor, token.roles, token.id)
        if self._context.settings.require_tokens or subjects.CROSSED_HEADER in message.headers:
            raise Unauthenticated('this needs a token. Set DEADRECKON_TOKEN, or the field "token" of a command.')
        if request.actor is None and isinstance(request, cmd.AnyCommand):
            raise UsageError('a command needs the field "token", or else "actor"')
        return Sender(request.actor or "owner", get_args(ActorRole))

    def _charge(self, actor: str) -> None:
        rate, now = self._context.settings.rate_limit, anyio.current_time()
        if len(self._paid_until) > _BUCKETS_KEPT:
            self._paid_until = {name: until for name, until in self._paid_until.items() if until > now}
        until = max(now, self._paid_until.get(actor, now)) + 1 / rate
        if (excess := until - now - limits.BURST_SECONDS) > 0:
            raise Overloaded(
                f"{actor} is past the limit of {rate:g} requests a second. Slow down, or raise rate_limit.",
                round(excess + 0.001, 3),
            )
        self._paid_until[actor] = until
