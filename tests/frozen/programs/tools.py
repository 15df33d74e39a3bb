"""A user's tools. The outside world is the file that OUTSIDE names, with a line for each effect."""

import json
import os
import signal
from pathlib import Path

from deadreckon import Call, Rejected, Uncertain, tool


def effects():
    return [json.loads(line) for line in Path(os.environ["OUTSIDE"]).read_text().splitlines()]


def act(call, text):
    with open(os.environ["OUTSIDE"], "a") as outside:
        print(json.dumps({"task": call.task, "key": call.key, "text": text}), file=outside)
    if text == os.environ.get("DIE_AFTER"):
        os.kill(os.getpid(), signal.SIGKILL)
    return {"posted": text}


@tool(effect="external")
def post(call: Call, text: str):
    if text == "forbidden":
        raise Rejected("the service says no")
    if text == "later" and call.attempt == 1:
        raise Rejected("the service is busy", retry_after=0.01)
    return act(call, text)


@post.lookup
def find(call: Call):
    return [{"posted": effect["text"]} for effect in effects() if effect["key"] == call.key]


@post.undo
def take_back(call: Call, receipt: dict):
    return act(call, f"undo {receipt['posted']}")


@post.revoke
def withdraw(call: Call):
    return act(call, "revoke")


@tool(effect="external")
def mail(call: Call, text: str):
    act(call, text)
    raise Uncertain("no answer came")


@tool(effect="external", approval=True)
def pay(call: Call, text: str):
    return act(call, text)


@tool(effect="none")
def repeat(text: str, times: int):
    return text * times
