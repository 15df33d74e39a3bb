"""The tutorial shows what its commands really print. Run with --rewrite to put today's output in it."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from support.docs import ROOT
from support.rig import PATIENCE

PAGE = ROOT / "docs/tutorial.md"
SAVED = re.compile(r"Save this as `([\w.]+)`:\n\n```\w+\n(.*?)^```", re.M | re.S)
STEP = re.compile(r"^\$ (.*)\n(?:(?!\$ |```).*\n)*", re.M)
VARIES = re.compile(r"[0-9a-f-]{12,}|(?:Signed on|Events:) .*|(?:^ +|event |--at )\d+|\d+ s ago|in \d+ min", re.M)
# How far the account of a run gets before the kill is a race.
KILLED = re.compile(r"^(\$ CRASH=1 .*\n)(?:(?!\$ ).*\n)*", re.M)


def in_a_terminal(command, folder, environment):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(["bash", "-c", command], cwd=folder, env=environment, stdout=theirs, stderr=theirs)
    os.close(theirs)
    output = b""
    with open(ours, "rb", buffering=0) as screen, suppress(OSError):
        while part := screen.read(4096):
            output += part
    process.wait(PATIENCE)
    return output.decode().replace("\r\n", "\n")


def steady(text):
    return VARIES.sub("*", KILLED.sub(r"\1", text))


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(rig, request):
    text = PAGE.read_text()
    for name, content in SAVED.findall(text):
        (rig.root / name).write_text(content)
    path = f"{Path(sys.executable).parent}:{rig.env['PATH']}"
    environment = rig.env | {"PATH": path, "DEADRECKON_ACTOR": "operator", "TERM": "dumb", "NO_COLOR": "1"}

    printed = STEP.sub(lambda step: f"$ {step[1]}\n{in_a_terminal(step[1], rig.root, environment)}", text)
    printed = printed.replace(str(rig.root), "~/try").replace(f"on {os.uname().nodename} ", "on laptop ")

    if request.config.getoption("--rewrite"):
        PAGE.write_text(printed)
    assert steady(PAGE.read_text()) == steady(printed)
    first, second = (rig.root / "tickets.txt").read_text().splitlines()
    assert first.endswith("Build is red") and second.endswith("Nightly is red")
