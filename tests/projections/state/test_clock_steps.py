"""A time of day that is stepped proves nothing. Virtual time is the real time here."""

import anyio
import pytest

from deadreckon import Call, Uncertain, tool
from support.bench import simulated
from support.scripts import DONE, use


def real_time():
    return anyio.current_time()


@pytest.mark.parametrize(("step", "down", "sends"), [(-3600, 3000, 1), (-3600, 7000, 1), (-100, 60, 2), (0, 60, 2)])
@simulated
async def test_a_key_is_not_resent_once_it_has_really_expired(bench, step, down, sends):
    sent = []

    @tool(key_ttl=600 if down < 5000 else 5000, timeout=5)
    async def pay():
        sent.append(real_time())
        if len(sent) == 1:
            await anyio.sleep_forever()

    await bench.submit([use("pay"), DONE], pay)
    await bench.start_worker()
    await bench.until(lambda _: sent)
    bench.worker.kill()
    await anyio.sleep(down)
    bench.world.machine.skip(step)

    assert (await bench.restart(), len(sent)) == ("completed" if sends == 2 else "needs_decision", sends)


@pytest.mark.parametrize("step", [60, 100_000, -60])
@simulated
async def test_an_empty_lookup_counts_only_after_the_lag_has_really_passed(bench, step):
    sent = []

    @tool(settle_within=50)
    def file():
        sent.append(real_time())
        raise Uncertain("no reply")

    @file.lookup
    def find(call: Call):
        return [at for at in sent if real_time() >= at + 45]

    await bench.submit([use("file"), DONE], file)
    await bench.start_worker()
    await bench.until(lambda task: task.ledger.operations and task.ledger.operations["op-1"].lookups)
    bench.world.machine.skip(step)

    assert (await bench.rest(), len(sent)) == ("completed", 1)


@simulated
async def test_lookups_keep_their_pace_after_a_reboot(bench):
    looked = []

    @tool(settle_within=50)
    def file():
        raise Uncertain("no reply")

    @file.lookup
    def find(call: Call):
        looked.append(real_time())
        raise ConnectionError("down")

    await bench.submit([use("file"), DONE], file)
    await bench.start_worker()
    await anyio.sleep(60)
    bench.worker.kill()
    bench.world.machine.boot, before = "another", len(looked)
    await bench.command("resume")
    await bench.start_worker()
    await bench.until(lambda _: len(looked) > before)
    await anyio.sleep(1)

    assert len(looked) <= before + 2


@simulated
async def test_after_a_reboot_the_lag_is_waited_out_anew(bench):
    sent = []

    @tool(settle_within=50)
    def file():
        sent.append(real_time())
        if len(sent) == 1:
            raise Uncertain("no reply")

    @file.lookup
    def find():
        return []

    await bench.submit([use("file"), DONE], file)
    await bench.start_worker()
    await bench.until(lambda task: task.ledger.operations and task.ledger.operations["op-1"].lookups)
    bench.world.machine.boot = "another"
    bench.world.machine.skip(3600)

    assert await bench.restart() == "completed"
    assert 50 <= sent[1] - sent[0] < 120


@simulated
async def test_an_approval_that_has_really_expired_is_asked_for_again(bench):
    sent = []
    await bench.run([use("pay"), DONE], tool(approval=True, name="pay")(lambda: sent.append(1)))
    bench.worker.kill()
    await bench.command("approve", op="op-1", expires_in=600)
    await anyio.sleep(900)
    bench.world.machine.skip(-800)

    assert (await bench.restart(), sent) == ("needs_decision", [])
