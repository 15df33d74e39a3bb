"""Loops to which something happens: `mishaps.py changed old|new`, `mishaps.py silent`, `mishaps.py set-back`."""

import os
import signal
import sys
import time
from contextlib import suppress

from tools import pay, post

import deadreckon


def changed(task, version):
    with suppress(ValueError):
        task.step("parse", int, "no number")
    task.call(version, post, text=version)
    if version == "old":
        os.kill(os.getpid(), signal.SIGKILL)
    task.leave_open()


def silent(task):
    task.step("pause", os.kill, os.getpid(), signal.SIGSTOP)
    task.call("report", post, text="awake")


def set_back(task):
    """Only root may set the machine's clock, so this process sets its own."""
    real = time.time
    time.time = lambda: real() - 3
    task.call("pay", pay, text="rent")


name, *more = sys.argv[1:]
try:
    with deadreckon.connect() as client, client.task(name, description=name, wait_for_person=60) as task:
        globals()[name.replace("-", "_")](task, *more)
        task.answer = "done"
except deadreckon.PathLeft:
    sys.exit(3)
