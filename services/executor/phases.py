"""Times the phases of a recovery, and says which part of the work an error belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from deadreckon.errors import DeadreckonError, Unavailable, WorkspaceGone
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import shorten


class PhaseFailed(Exception):
    def __init__(self, phase: ev.Phase, error: Exception) -> None:
        super().__init__(str(error))
        self.phase: ev.Phase = phase


@contextmanager
def phase(name: ev.Phase) -> Iterator[None]:
    try:
        yield
    except (Unavailable, WorkspaceGone):
        raise  # neither fails a task: the one is waited out, the other recovered from
    except (DeadreckonError, OSError) as error:
        raise PhaseFailed(name, error) from error


class NeedsPerson(DeadreckonError):
    code = "needs_person"

    def __init__(self, question: ev.WorkspaceQuestioned) -> None:
        super().__init__(question.reason)
        self.question = question


@contextmanager
def timed(records: list[ev.PhaseRecord], name: ev.RecoveryPhase) -> Iterator[None]:
    started, failure, reason = anyio.current_time(), None, None
    try:
        yield
    except DeadreckonError as error:
        failure, reason = error.code, shorten(str(error))
        raise
    finally:
        records.append(ev.PhaseRecord(name, round(anyio.current_time() - started, 4), failure, reason))
