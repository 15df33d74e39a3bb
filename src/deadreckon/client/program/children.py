"""What `spawn` gives: a child that is at work, and whose result the parent may wait for."""

from collections.abc import Callable, Coroutine
from itertools import count
from typing import Any

from deadreckon.projections.decide import wants


class _Spawned:
    def __init__(self, name: str, task_id: str) -> None:
        self.id, self._name, self._tries = task_id, name, count(1)

    def __repr__(self) -> str:
        return f"<child {self.id}>"

    def _next_wait(self, timeout: float | None) -> wants.Wait:
        """Each has a name of its own, so that one may follow a timeout or a failure."""
        again = f"-{number}" if (number := next(self._tries)) > 1 else ""
        return wants.Wait(f"{self._name}.result{again}", timeout, child=self.id)


class Child(_Spawned):
    def __init__(self, name: str, task_id: str, wait: Callable[[wants.Wait], Coroutine[Any, Any, Any]]) -> None:
        super().__init__(name, task_id)
        self._wait = wait

    def result(self, timeout: float | None = None) -> Coroutine[Any, Any, Any]:
        """What the program returned, or the agent's answer. Raises ChildFailed, or WaitTimeout."""
        return self._wait(self._next_wait(timeout))


class BlockingChild(_Spawned):
    def __init__(self, name: str, task_id: str, wait: Callable[[wants.Wait], Any]) -> None:
        super().__init__(name, task_id)
        self._wait = wait

    def result(self, timeout: float | None = None) -> Any:
        return self._wait(self._next_wait(timeout))
