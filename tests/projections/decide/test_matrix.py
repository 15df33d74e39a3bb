"""Every contract against every fault, over the real services, judged by the service's history of effects."""

import anyio
import pytest

from deadreckon import Call, Rejected, tool
from support.bench import simulated
from support.remote import CONTRACTS, Remote
from support.scripts import DONE, use
from support.trees import contents

pytestmark = pytest.mark.slow

WINDOWS = {
    "kill before the claim": ("before", "attempt_started"),
    "kill after the claim": ("after", "attempt_started"),
    "kill after the effect": ("before", "operation_confirmed"),
    "kill after the commit": ("after", "operation_confirmed"),
}

# A cell is the outcome and the number of effects: done, asks a person, done with a duplicate on record.
TABLE = """
fault                  keyed   keyed+lookup  settled  lookup   bare
request lost           done 1  done 1        done 1   asks 0   asks 0
reply lost             done 1  done 1        done 1   done 1   asks 1
500 before             done 1  done 1        done 1   asks 0   asks 0
500 after              done 1  done 1        done 1   done 1   asks 1
late commit            done 1  done 1        done 1   asks 1   asks 1
duplicate delivery     done 1  done 1        twice 2  twice 2  done 2
429                    done 1  done 1        done 1   done 1   done 1
outage                 done 1  done 1        done 1   done 1   done 1
kill before the claim  done 1  done 1        done 1   done 1   done 1
kill after the claim   done 1  done 1        done 1   asks 0   asks 0
kill after the effect  done 1  done 1        done 1   done 1   asks 1
kill after the commit  done 1  done 1        done 1   done 1   done 1
"""
ROWS = [[cell.strip() for cell in line.split("  ") if cell] for line in TABLE.strip().splitlines()[1:]]
CELLS = [(row[0], contract, *cell.split()) for row in ROWS for contract, cell in zip(CONTRACTS, row[1:], strict=True)]
OUTCOMES = {
    "done": ("completed", "confirmed"),
    "asks": ("needs_decision", "unknown"),
    "twice": ("completed_with_doubts", "confirmed"),
}


async def play(bench, fault, *tools, **setup):
    await bench.submit([use("send"), DONE], *tools, **setup)
    await bench.start_worker()
    if fault not in WINDOWS:
        return await bench.rest()
    bench.kill_at(*WINDOWS[fault])
    await bench.death()
    return await bench.restart()


def faults(fault):
    return [] if fault in WINDOWS else [fault] * (3 if fault == "outage" else 1)


@pytest.mark.parametrize(("fault", "contract", "outcome", "effects"), CELLS)
@simulated
async def test_outside_actions(bench, fault, contract, outcome, effects):
    remote = Remote(bench, *faults(fault))

    status = await play(bench, fault, remote.tool(contract))

    assert (status, bench.ledger[0][1]) == OUTCOMES[outcome]
    assert len({key for _, key in remote.requests}) <= 1, "every attempt has the same key"
    await anyio.sleep(200)
    assert len(remote.effects) == int(effects)
    if (fault, contract) == ("late commit", "lookup"):
        await bench.until(lambda task: task.life.is_closed)
        assert bench.ledger == [("send", "confirmed", 1)], "it went on looking after it had asked"


@pytest.mark.parametrize("fault", [row[0] for row in ROWS])
@pytest.mark.parametrize("effect", ["none", "workspace"])
@simulated
async def test_tools_that_act_on_nothing_outside_never_need_a_person(bench, effect, fault):
    remote = Remote(bench, *faults(fault))

    @tool(effect=effect, timeout=20)
    async def send(call: Call):
        await remote.post(call.key, "read", keyed=False)
        if effect == "workspace":
            with open(call.workspace / "journal", "a") as journal:
                journal.write("once")

    assert await play(bench, fault, send, workspace=True) == "completed"
    known_error = fault in ("500 before", "500 after", "late commit") or (effect == "workspace" and "lost" in fault)
    assert bench.ledger[0][1] == ("failed" if known_error else "confirmed")
    assert contents(bench.workspace) == ({"journal": "once"} if effect == "workspace" and not known_error else {})


@simulated
async def test_a_plain_refusal_is_a_failure_and_is_not_tried_again(bench):
    @tool(key_ttl=60)
    def send():
        raise Rejected("no such account")

    assert await play(bench, None, send) == "completed"
    assert (bench.ledger, bench.results()) == ([("send", "failed", 1)], ["Error: no such account"])
