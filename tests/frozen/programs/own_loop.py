"""A user's own loop: `own_loop.py TASK WORKSPACE [die]`."""

import os
import signal
import sys
from pathlib import Path

from tools import post

import deadreckon

with deadreckon.connect() as client, client.task(sys.argv[1], workspace=sys.argv[2], description="A loop") as task:
    task.step("write", Path(sys.argv[2], "log").write_text, "red")
    task.record("colour", {"is": "red"})
    reply = task.turn("ask", lambda: {"text": "post it"})
    first = task.call("first", post, text=reply["text"])
    if sys.argv[3:]:
        os.kill(os.getpid(), signal.SIGKILL)
    second = task.call("second", post, text=task.recall("colour")["is"])
    task.answer = f"{first['posted']}, {second['posted']}"
