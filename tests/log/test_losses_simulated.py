"""The log loses events under running services, at every point, in memory."""

import anyio
import pytest

from deadreckon.projections.views import inbox
from deadreckon.runtime import survey
from support.bench import simulated
from support.remote import Remote
from support.scripts import DONE, use

SCRIPT = [use("send", text="first"), use("send", text="second"), DONE]


async def go_on(bench):
    """As a person who looks at the service would."""
    for _ in range(6):
        await bench.start_worker()
        await anyio.sleep(20)
        bench.worker.kill()
        async with bench.user.context.log.open("t") as task:
            items = inbox.items(task.state, bench.world.machine.now())
        for item in items:
            if item.kind in ("held", "log"):
                await bench.command("repair", note="looked")
                break
            await bench.command("resolve", op=item.op, verdict="happened", note="it is there")
        if not items:
            return task.state
    raise AssertionError(f"it still needs a person: {items}")


@pytest.mark.parametrize("first", range(1, 13))
@pytest.mark.parametrize("count", [None, *(pytest.param(count, marks=pytest.mark.slow) for count in (1, 3))])
@simulated
async def test_whatever_is_lost_nothing_is_done_twice(bench, first, count):
    remote, network = Remote(bench), bench.world.network
    await bench.submit(SCRIPT, remote.tool("bare"))
    assert (await go_on(bench)).life.is_closed
    assert first <= network.last_seq

    network.lose(first, count and first + count - 1)

    await survey.survey(bench.user.context.log)
    async with bench.user.context.log.open("t") as task:
        assert task.state.chain.hold is not None or task.state.chain.strays
    state = await go_on(bench)
    assert (remote.effects, state.life.answer.text) == (["first", "second"], "done")
