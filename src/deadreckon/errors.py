"""Errors that a user can act on. Each message gives the subject, the facts and the way out."""

from typing import ClassVar


class DeadreckonError(Exception):
    code: ClassVar[str] = "error"


class UsageError(DeadreckonError):
    """A flag, setting or command is not valid."""

    code = "invalid"


class NotFound(DeadreckonError):
    code = "not_found"


class Refused(DeadreckonError):
    """The command is valid, but not for the task as it stands."""

    code = "refused"


class Unauthenticated(DeadreckonError):
    """There is no token, or it is not valid."""

    code = "unauthenticated"


class Forbidden(DeadreckonError):
    """The caller is known, and lacks the right."""

    code = "forbidden"


class Overloaded(DeadreckonError):
    """Past a limit of rate or backlog. Nothing was done."""

    code = "overloaded"

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Unavailable(DeadreckonError):
    """The server or a service does not answer. Trying again is safe."""

    code = "unavailable"


class StoreError(DeadreckonError):
    """The store cannot be read or written just now."""

    code = "store"


class Denied(StoreError):
    """The store, or control, does not allow this access."""

    code = "denied"


class Damaged(DeadreckonError):
    """Stored data is missing, altered, or not for this key."""

    code = "damaged"


class WorkspaceError(DeadreckonError):
    code = "workspace"


class WorkspaceGone(WorkspaceError):
    """The folder was deleted or replaced under a live task."""

    code = "workspace_gone"


class ToolError(DeadreckonError):
    """A tool cannot be defined or loaded."""

    code = "tool"


class ModelError(DeadreckonError):
    code = "model"


class Stopped(Refused):
    """A person stopped the task."""

    code = "stopped"


class LeaseLost(Refused):
    """Another run has the task, or its workspace went. Running the program again is safe."""

    code = "lease_lost"


class Busy(Refused):
    """Another worker has the task's lease."""

    code = "busy"


class TaskBusy(Refused):
    """Another run has the task."""


class CallFailed(DeadreckonError):
    """A named call did not happen: it was refused, denied, or caught as a repeat."""

    code = "call_failed"
    repeats: str | None = None
    """The operation that it would have repeated."""
    reworded = False
    """It is not identical to that one, which happened while the model could not know."""
    items: tuple[int, ...] = ()
    """Of a batch that failed in part: those that happened, counted from 1."""

    def __init__(self, message: str, *, name: str = "", op: str = "", state: str = "", for_model: str = "") -> None:
        super().__init__(message)
        self.name, self.op, self.state, self.for_model = name, op, state, for_model


class ChildFailed(CallFailed):
    """A child failed, or was stopped. `state` says which."""

    code = "child_failed"
    child = ""


class NoResult(DeadreckonError):
    """The task failed or was stopped."""

    code = "no_result"


class WaitTimeout(DeadreckonError, TimeoutError):
    """No message or result came in time. Later runs get this too."""

    code = "wait_timeout"
    name = ""


class BadMessage(DeadreckonError, ValueError):
    """A message does not fit the type that its receiver asked for. It is taken all the same, and is in `content`."""

    code = "bad_message"

    def __init__(self, message: str, content: object = None) -> None:
        super().__init__(message)
        self.content = content


class BatchFailed(ExceptionGroup[Exception]):
    """Some items of a `map` or a `gather` failed. All the others were carried out."""

    results: list[object]
    """One for each item: its result, or its error."""

    @property
    def failures(self) -> dict[int, BaseException]:
        return {index: each for index, each in enumerate(self.results) if isinstance(each, BaseException)}


class NeedsDecision(BaseException):
    """The task cannot go on without a person. It is no Exception, so that a retry loop does not swallow it."""

    def __init__(self, message: str, *, task: str = "", op: str | None = None) -> None:
        super().__init__(message)
        self.task, self.op = task, op


class ApprovalNeeded(NeedsDecision):
    pass


class PathLeft(NeedsDecision):
    """The program went another way than an earlier run, and was stopped before a new outside action."""


class OutcomeUnknown(NeedsDecision):
    """An outside action may or may not have happened."""

    for_model: str | None = None
    """Set if a person or the tool's contract lets the task go on with the doubt: what to tell a model."""
    verdict_at: float | None = None
    """When its contract will have settled it with no person, in seconds since 1970."""


def from_code(code: str, message: str, retry_after: float | None = None) -> DeadreckonError:
    """The error that another process reported."""
    if code == Overloaded.code:
        return Overloaded(message, retry_after)
    kinds: tuple[type[DeadreckonError], ...] = (
        *DeadreckonError.__subclasses__(),
        *Refused.__subclasses__(),
        WorkspaceGone,
        Denied,
    )
    return next((kind for kind in kinds if kind.code == code), DeadreckonError)(message)


def first_error(error: BaseException) -> BaseException:
    """Out of any groups that it is wrapped in."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def describe(error: BaseException) -> str:
    """An exception from a user's code, on one line, even if its own __str__ is broken."""
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
