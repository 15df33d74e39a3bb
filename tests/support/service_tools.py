"""One tool for each contract, all calling the service of support/service.py."""

import json
import os
import signal
from urllib.request import ProxyHandler, Request, build_opener

from deadreckon import Call, tool


def request(path="", body=None, headers=()):
    data = json.dumps(body).encode() if body else None
    with build_opener(ProxyHandler({})).open(
        Request(os.environ["SERVICE_URL"] + path, data, dict(headers))
    ) as response:
        return json.load(response)


def post(call, text, keyed=False):
    return request("/", {"text": text, "marker": call.key}, {"Idempotency-Key": call.key} if keyed else {})


def find(call: Call):
    return request(f"/?marker={call.key}")


@tool
def bare(call: Call, text: str):
    return post(call, text)


@tool(key_ttl=3600)
def keyed(call: Call, text: str):
    return post(call, text, keyed=True)


@tool(settle_within=0.2)
def settled(call: Call, text: str):
    return post(call, text)


@tool(effect="external")
def looked_up(call: Call, text: str):
    return post(call, text)


settled.lookup(find)
looked_up.lookup(find)


@tool(key_ttl=3600, approval=True)
def approved(call: Call, text: str):
    return post(call, text, keyed=True)


@keyed.undo
def take_back(call: Call, receipt: dict):
    return post(call, f"undo {receipt['id']}")


@keyed.revoke
def withdraw(call: Call):
    return post(call, "revoke")


@tool(effect="external")
def scribble(call: Call, text: str):
    """Acts outside, and then writes in the workspace."""
    try:
        return post(call, text)
    finally:
        (call.workspace / "scribbled").write_text(text)


@tool(effect="none")
def read(call: Call, text: str):
    return post(call, text)


@tool(effect="workspace")
def append(call: Call, text: str):
    with open(call.workspace / "journal", "a") as journal:
        journal.write(text + "\n")
    post(call, text)


@tool(effect="none")
def lethal(call: Call):
    post(call, "lethal")
    os.kill(os.getpid(), signal.SIGKILL)
