"""Threads for blocking work. There is no limit, so a tool that hangs starves nothing, and none blocks our exit."""

import contextvars
import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from deadreckon.host import WORK_THREAD

_IDLE_SECONDS = 5.0

Report = Callable[[Any, BaseException | None], object]
"""Is given a result, or an error."""
_Job = tuple[Callable[[], Any], Report]

_idle: list[SimpleQueue[_Job]] = []
os.register_at_fork(after_in_child=_idle.clear)


def start(function: Callable[[], Any], report: Report) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name=WORK_THREAD, daemon=True).start()
    inbox.put((function, report))


def _serve(inbox: SimpleQueue[_Job]) -> None:
    _do(inbox, *inbox.get())
    while True:
        try:
            _do(inbox, *inbox.get(timeout=_IDLE_SECONDS))
        except Empty:
            try:
                return _idle.remove(inbox)
            except ValueError:  # it was taken just now
                continue


def _do(inbox: SimpleQueue[_Job], function: Callable[[], Any], report: Report) -> None:
    thread, result, failure = threading.current_thread(), None, None
    thread.name = WORK_THREAD
    try:
        result = contextvars.Context().run(function)
    except BaseException as error:
        failure = error
    thread.name = "deadreckon-idle"
    _idle.append(inbox)
    report(result, failure)
