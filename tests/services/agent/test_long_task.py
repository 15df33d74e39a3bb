"""A long task on each API, under all that a night brings. The model server's record is the judge."""

import json
import re
import shutil
import time
from collections import Counter
from itertools import pairwise

import pytest

from support.asking import CHAT, MESSAGES, RESPONSES, extends
from support.model_server import conversation
from support.rig import eventually
from support.scripts import DONE, shell

TURNS, OUTAGE_AT, OUTAGE_SECONDS = 150, 100, 60

pytestmark = [pytest.mark.matrix, pytest.mark.timeout(300)]


def turn_of(request):
    return 1 + max(map(int, re.findall(r"did step (\d+)\.", json.dumps(conversation(request)))), default=0)


@pytest.mark.parametrize("spec", [CHAT, RESPONSES, MESSAGES])
def test_150_turns_through_compactions_kills_a_wipe_and_an_outage(rig, model, spec):
    answered = Counter()

    def play(request):
        if "tools" not in request:
            return {"text": "a summary"}
        answered[n := turn_of(request)] += 1
        if n == OUTAGE_AT:
            model.outage = {"status": 529, "type": "overloaded_error", "message": "Overloaded"}
        step = shell(f"echo {n} >> steps; seq {n} {n + 150}; echo did step $(tail -1 steps).")
        return (DONE if n == TURNS else step) | {"thinking": f"thought {n}"}

    model.play, model.counts = play, True
    (rig.root / "deadreckon.toml").write_text("compact_at = 20000")
    run = rig.task(spec, tools=None)
    rig.crash("after:model_replied:30", *run)
    rig.crash("after:operation_confirmed:30", *run)
    shutil.rmtree(rig.workspace)
    waiting = rig.start(*run).says("Overloaded; trying again")
    ends = time.monotonic() + OUTAGE_SECONDS
    assert "Overloaded" in eventually(lambda: (task := rig.show())["status"] == "waiting" and task)["reason"]
    waiting.kill()
    last = rig.start("resume", "t", "--json")
    time.sleep(ends - time.monotonic())  # the outage's length is the input here
    model.outage = None
    task = last.wait().json

    assert (task["status"], task["turns"], model.rejected) == ("completed", TURNS, [])
    assert answered == Counter(range(1, TURNS + 1))
    assert (rig.workspace / "steps").read_text().split() == [str(n) for n in range(1, TURNS)]
    summaries = sum("tools" not in request for request in model.requests)
    pairs = [(a, b) for a, b in pairwise(model.requests) if "tools" in a and "tools" in b]
    assert summaries >= 2 and all(extends(later, earlier) for earlier, later in pairs)
    assert task["cached_tokens"] > 0.9 * task["tokens"]["input"]
    after_the_kill = conversation(next(request for request in model.requests if turn_of(request) == 31))
    assert sum(p["type"] in ("reasoning", "thinking") or "reasoning_content" in p for p in after_the_kill) == 30
    position = [event["n"] for event in rig.events() if event["type"] == "model_replied"][-1]
    replayed = rig.cli("replay", "t", "--at", position, "--json").json
    assert (replayed["request"], replayed["sent"]["exact"]) == (model.requests[-1], True)
    assert "did step 149." in rig.cli("replay", "t").out
