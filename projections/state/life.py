"""A task's life, as one table. An exchange is the work that a prompt or a message begins."""

from typing import Literal

from msgspec import Struct

from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import Payload

Stage = Literal["working", "forking", "paused", "ending", "ended", "erased"]
Trigger = Literal["fork begun", "taken back", "over", "closed", "reopened", "continued", "erased"]

# A trigger that a stage does not list leaves it as it is.
TRANSITIONS: dict[Stage, dict[Trigger, Stage]] = {
    "working": {"fork begun": "forking", "over": "ending", "taken back": "paused", "erased": "erased"},
    # Its inheritance is not whole yet.
    "forking": {"taken back": "paused", "erased": "erased"},
    # The model is not asked until a person resumes the task or sends it a message.
    "paused": {"continued": "working", "over": "ending", "erased": "erased"},
    # It has an answer, a failure or a stop. The last lookups and the last commit are still to come.
    "ending": {"closed": "ended", "continued": "working", "taken back": "paused", "erased": "erased"},
    "ended": {"reopened": "ending", "continued": "working", "taken back": "paused", "erased": "erased"},
    "erased": {},
}


class Life(Struct):
    stage: Stage = "working"
    answer: Payload | None = None
    failure: ev.TaskFailed | None = None
    stopped: bool = False
    stopped_by: str = ""
    """Who stopped it last, and why."""
    erasure: Event | None = None

    @property
    def is_over(self) -> bool:
        return self.stage in ("ending", "ended")

    @property
    def is_closed(self) -> bool:
        return self.stage == "ended"

    @property
    def pruned(self) -> ev.Pruned | None:
        return self.erasure.body.pruned if self.erasure and isinstance(self.erasure.body, ev.TaskErased) else None

    @property
    def removal(self) -> str:
        """The word for what left its tombstone."""
        return "pruned" if self.pruned else "erased"

    def move(self, trigger: Trigger) -> None:
        self.stage = TRANSITIONS[self.stage].get(trigger, self.stage)

    def finish(self, answer: Payload) -> None:
        self.answer = answer
        self.move("over")

    def fail(self, failure: ev.TaskFailed) -> None:
        self.failure = failure
        self.move("over")

    def stop(self, by: str, *, has_children_at_work: bool = False) -> None:
        if self.answer is None or not self.is_closed or has_children_at_work:
            self.stopped, self.stopped_by = True, by
            self.move("over")

    def resume(self, *, keeps_failure: bool) -> None:
        """It does not undo a stop."""
        if self.failure is not None and not keeps_failure:
            self.failure = None
            self.move("reopened")
        self._continue_if_free()

    def drop_answer(self) -> None:
        """A program has gone on, or the model has yet to hear something."""
        self.answer = None
        self.move("reopened")
        self._continue_if_free()

    def begin_exchange(self) -> None:
        self.answer, self.failure, self.stopped = None, None, False
        self.move("continued")

    def take_back(self, answer: Payload | None) -> None:
        self.answer, self.failure, self.stopped = None, None, False
        self.move("taken back")
        if answer is not None:
            self.finish(answer)

    def erase(self, erasure: Event) -> "Life":
        self.move("erased")
        return Life(self.stage, erasure=erasure)

    def _continue_if_free(self) -> None:
        if self.answer is None and self.failure is None and not self.stopped:
            self.move("continued")
