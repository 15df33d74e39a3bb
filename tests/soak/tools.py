"""The soak's tools. They dawdle, so that kills land before, between and after their effects."""

import random
import subprocess
import time

from deadreckon import Call, tool
from support.service_tools import find, request

# The service drops a request that is older, which keeps `settle_within` true on a busy machine.
FRESH_SECONDS = 1.0


def _dawdle():
    time.sleep(random.uniform(0, 0.1))


def _post(call, text, headers=()):
    _dawdle()
    receipt = request("/", {"text": text, "marker": call.key, "expires": time.time() + FRESH_SECONDS}, headers)
    _dawdle()
    return receipt


@tool(key_ttl=86_400)
def keyed(call: Call, text: str):
    return _post(call, text, {"Idempotency-Key": call.key})


@tool(settle_within=1.5 * FRESH_SECONDS)
def settled(call: Call, text: str):
    return _post(call, text)


settled.lookup(find)


@tool
def bare(call: Call, text: str):
    return _post(call, text)


@tool(effect="workspace")
def append(call: Call, text: str):
    """Cut off, it leaves half a line. Run twice, it leaves two."""
    for part in (text, "\n"):
        with open(call.workspace / "journal", "a") as journal:
            journal.write(part)
        _dawdle()


@tool(effect="workspace")
def run(call: Call, command: str):
    """Its process can outlive the worker. Unlike the built-in `shell`, it is rolled back and run again."""
    subprocess.run(command, shell=True, cwd=call.workspace, check=True)
