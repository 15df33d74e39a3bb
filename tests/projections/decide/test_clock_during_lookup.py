import anyio

from support.bench import simulated
from support.remote import Remote
from support.scripts import DONE, use


@simulated
async def test_a_clock_that_is_set_back_during_a_lookup_does_not_make_it_conclusive(bench):
    remote = Remote(bench, "late commit")
    remote.now = anyio.current_time
    remote.lookup_faults.append(lambda: bench.world.machine.skip(-150) or [])
    await bench.submit([use("send"), DONE], remote.tool("settled"))
    await bench.start_worker()
    await bench.until(lambda task: task.life.is_closed)
    assert remote.effects == ["pay"]
