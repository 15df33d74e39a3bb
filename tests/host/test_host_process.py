"""As a library, we leave the host's logging, garbage collector and signal handlers alone."""

import os
import subprocess
import sys

PROGRAM = """
import asyncio, gc, logging, signal, sys

def state():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    changed = {
        each.name: (each.level, each.handlers[:], each.filters[:], each.propagate)
        for each in loggers
        if isinstance(each, logging.Logger) and (each.level or each.handlers or each.filters or not each.propagate)
    }
    return changed, logging.root.manager.disable, [*map(signal.getsignal, signal.valid_signals())]

calls = []
for name in ("disable", "enable", "freeze", "unfreeze", "set_threshold"):
    setattr(gc, name, lambda *_, name=name: calls.append((name, sys._getframe(1).f_code.co_filename)))
before = state()

import deadreckon

@deadreckon.tool(effect="none")
def double(n: int) -> int:
    return 2 * n

for run in range(2):  # the second reads the first one's history
    with deadreckon.connect() as client, client.task("guest") as task:
        assert task.perform("first", double, {"n": 2}) == 4
        task.leave_open()
        assert state() == before, state()
assert state() == before, state()
assert calls == [], calls
"""


def test_importing_connecting_and_running_a_task_change_nothing(tmp_path):
    environ = os.environ | {"DEADRECKON_HOME": str(tmp_path / "home"), "DEADRECKON_IDLE_SECONDS": "1"}
    (tmp_path / "work").mkdir()
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path / "work", env=environ, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
