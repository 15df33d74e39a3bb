"""The model is asked while the files are taken, copied or restored. A gate holds that work until the test opens it."""

import shutil
import sys

import anyio
import pytest

from deadreckon import Call, tool
from deadreckon.errors import Damaged
from deadreckon.projections.audit import promises
from deadreckon.projections.views.spans import Place, SpanFold
from deadreckon.schemas import work
from deadreckon.services.executor import head_start, recovery
from deadreckon.services.snapshotter.service import Snapshotter
from deadreckon.snapshots.restore import restore
from support.bench import simulated
from support.rig import eventually
from support.scripts import DONE, call, shell, turn, use, write
from support.trees import contents, wipe

READ = use("read_file", path="a")


class Gate:
    def __init__(self):
        self.opened, self.is_reached = None, False

    def close(self):
        self.opened, self.is_reached = anyio.Event(), False

    def open(self):
        self.opened.set()

    async def hold(self, request):
        is_first = isinstance(request, work.Checkpoint) and request.place.is_new
        if self.opened and (is_first or isinstance(request, work.Seed | work.Restore)):
            self.is_reached = True
            await self.opened.wait()


@pytest.fixture
def gate(monkeypatch):
    gate, handle = Gate(), Snapshotter._handle

    async def held(self, request, message):
        await gate.hold(request)
        return await handle(self, request, message)

    monkeypatch.setattr(Snapshotter, "_handle", held)
    return gate


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    monkeypatch.setattr(head_start, "LARGE_ENTRIES", 1)


async def stands_still(bench, turns):
    """Once the model has replied so often, and all else that can happen has."""
    await bench.until(lambda task: task.memory.turns == turns)
    await anyio.sleep(20)
    await bench.until(lambda _: True)
    assert (bench.task.memory.turns, bench.standing.status) == (turns, "running")


async def ends(bench, gate, status="completed"):
    gate.open()
    assert await bench.rest() == status
    checker = promises.Checker()
    for event in bench.events():
        checker.see(event)
    assert not checker.breaches


async def begin(bench, gate, script, *tools, **setup):
    (bench.workspace / "a").write_text("given")
    gate.close()
    await bench.submit(script, *tools, **setup or {"workspace": True})
    await bench.start_worker()


async def wipe_and_send(bench, gate, script, *tools, host="home", **setup):
    """A task has finished, its files are lost, and it gets a message. `script` is what the model says from then on."""
    assert await bench.run([write("a", "1"), DONE, *script], *tools, **setup or {"workspace": True}) == "completed"
    bench.worker.kill()
    shutil.rmtree(bench.task.files.path)
    gate.close()
    await bench.command("send", text="go on")
    await bench.start_worker(host)


@simulated
async def test_reads_run_during_the_first_snapshot_and_a_write_waits(bench, gate):
    both = turn(call("read_file", path="a"), call("write_file", path="a", content="new"), call("read_file", path="a"))
    await begin(bench, gate, [READ, both, DONE])

    await stands_still(bench, turns=2)
    assert [state for _, state, _ in bench.ledger] == ["confirmed", "confirmed", "intended", "intended"]
    await ends(bench, gate)

    first = next(iter(bench.task.files.snapshots.values())).snapshot
    assert contents(await bench.export(first)) == {"a": "given"}
    assert [bench.results()[n] for n in (0, 1, 3)] == ["given", "given", "new"]


@simulated
async def test_an_answer_ends_the_task_only_with_its_first_snapshot(bench, gate):
    await begin(bench, gate, [DONE])

    await stands_still(bench, turns=1)
    await ends(bench, gate)

    assert (len(bench.requests), bench.types().count("tools_loaded")) == (1, 1)


@simulated
async def test_a_read_waits_for_the_copy_of_a_source(bench, gate):
    await begin(bench, gate, [READ, DONE], source=str(bench.workspace))

    await stands_still(bench, turns=1)
    assert bench.ledger == [("read_file", "intended", 0)]
    await ends(bench, gate)

    assert bench.results() == ["given"]


@simulated
async def test_a_read_waits_for_a_restore(bench, gate):
    async def slowly(_):
        await anyio.sleep(1)
        return READ

    await wipe_and_send(bench, gate, [slowly, DONE])

    await stands_still(bench, turns=3)
    assert bench.ledger[-1] == ("read_file", "intended", 0)
    await ends(bench, gate)

    assert bench.results()[-1] == "1"
    assert await bench.sql("SELECT workspace, outcome FROM recoveries") == [["restored", "recovered"]]
    fold = SpanFold("t", Place(bytes(16)))
    spans = [span for stored in bench.world.network.messages["t"] for span in fold.accept(stored.seq, stored.data)]
    (restored,), chats = ([span for span in spans if span.name.startswith(name)] for name in ("restore", "chat"))
    assert restored.start <= chats[2].start <= chats[2].end < restored.end


@pytest.mark.parametrize("is_slow", [False, True])
@simulated
async def test_a_small_workspace_is_waited_for_unless_it_is_slow(bench, gate, monkeypatch, is_slow):
    monkeypatch.setattr(head_start, "LARGE_ENTRIES", 2)
    await begin(bench, gate, [DONE])

    await (stands_still(bench, turns=1) if is_slow else bench.until(lambda _: True))
    await ends(bench, gate)

    assert ("workspace_pending" in bench.types()) == is_slow


@simulated
async def test_the_model_first_hears_what_will_not_come_back_and_that_the_folder_moved(bench, gate):
    (bench.workspace / "a").write_text("given")

    @tool(effect="workspace")
    def build(call: Call):
        (call.workspace / "out").write_text("x")

    setup = {"source": str(bench.workspace), "exclude": ("out",)}
    assert await bench.run([use("build"), DONE, DONE], build, **setup) == "completed"
    bench.worker.kill()
    gate.close()
    await bench.command("send", text="go on")
    await bench.start_worker("other")

    await stands_still(bench, turns=3)
    assert "Not brought back: out (excluded)." in bench.heard()
    assert "The workspace moved from" in bench.heard()
    await ends(bench, gate)

    assert (len(bench.requests), bench.task.memory.unread) == (3, [])


@simulated
async def test_the_model_first_hears_that_a_cut_off_actions_files_are_lost(bench, gate):
    @tool
    def deploy(call: Call):
        (call.workspace / "log").write_text("x")
        return "deployed"

    await bench.submit([write("a", "1"), use("deploy"), DONE], deploy, workspace=True)
    await bench.start_worker()
    bench.kill_at("before", "operation_confirmed", 2)
    await bench.death()
    await bench.until(lambda task: task.ledger.operations["op-2"].state == "unknown")
    await bench.command("resolve", op="op-2", verdict="happened", note="seen")
    wipe(bench.workspace)
    gate.close()
    await bench.start_worker()

    await stands_still(bench, turns=3)
    assert bench.heard().count("Any files written by op-2 (deploy) are lost.") == 1
    await ends(bench, gate)

    assert (len(bench.requests), bench.task.memory.unread) == (3, [])


@pytest.mark.parametrize("reply_is_late", [False, True])
@simulated
async def test_an_answer_does_not_count_if_the_restore_brings_news(bench, gate, monkeypatch, reply_is_late):
    async def early(_):
        if reply_is_late:
            gate.open()
            await bench.until(lambda task: task.leases.current.ready)
        return {"text": "too soon"}

    monkeypatch.setattr("deadreckon.services.snapshotter.folder.restore", dropping("the owner of a"))
    await wipe_and_send(bench, gate, [early, {"text": "now I know"}])

    await bench.until(lambda task: task.memory.turns >= 3)
    await ends(bench, gate)

    assert bench.task.life.answer.text == "now I know"
    assert "Not brought back: the owner of a." in bench.heard()
    assert bench.types().count("exchange_closed") == 2


def dropping(what):
    return lambda *args, **options: [*restore(*args, **options), what]


@simulated
async def test_an_answer_does_not_count_if_the_tools_come_back_changed(bench, gate):
    @tool(effect="none")
    def before():
        pass

    @tool(effect="none")
    def after():
        pass

    await wipe_and_send(bench, gate, [{"text": "I lack the tool"}, use("after"), DONE], before)
    await stands_still(bench, turns=3)
    bench.deploy(after)
    await ends(bench, gate)

    assert bench.ledger[-1] == ("after", "confirmed", 1)


@simulated
async def test_a_policy_in_the_workspace_binds_a_call_that_was_made_during_the_restore(bench, gate):
    bench.config = bench.workspace / "deadreckon.toml"
    bench.config.write_text('[policy]\nrequire_approval = ["edit_file"]\n')
    await wipe_and_send(bench, gate, [use("edit_file", path="a", old="1", new="2")])

    await stands_still(bench, turns=3)
    await ends(bench, gate, "needs_decision")

    assert (bench.inbox[0].kind, bench.task.authority.withheld) == ("approval", {})


@pytest.mark.parametrize("work_under_way", ["snapshot", "restore"])
@simulated
async def test_a_kill_in_the_middle_loses_no_reply_and_repeats_no_note(bench, gate, work_under_way):
    (bench.workspace / "out").write_text("x")
    script, setup = [write("b", "2"), DONE], {"workspace": True, "exclude": ("out",)}
    is_restore = work_under_way == "restore"
    await (wipe_and_send if is_restore else begin)(bench, gate, script, **setup)
    await stands_still(bench, turns=1 + 2 * is_restore)

    bench.worker.kill()
    await bench.start_worker()
    await bench.until(
        lambda task: task.leases.current and task.leases.current.pending and task.leases.epoch > 1 + is_restore
    )
    await ends(bench, gate)

    assert (bench.workspace / "b").read_text() == "2"
    assert (len(bench.requests), bench.heard().count("Not brought back")) == (2 + 2 * is_restore, is_restore)


@simulated
async def test_the_model_hears_that_what_it_read_was_never_stored(bench, gate):
    await begin(bench, gate, [READ, {"text": "a is there"}, {"text": "a is gone"}])
    await stands_still(bench, turns=2)

    bench.worker.kill()
    wipe(bench.workspace)
    await bench.start_worker()
    await ends(bench, gate)

    assert "Files that you read may have changed or gone." in bench.heard()
    assert bench.task.life.answer.text == "a is gone"


@simulated
async def test_damage_that_shows_late_goes_to_a_person_and_then_to_the_model(bench, gate, monkeypatch):
    def damaged(*_, **__):
        raise Damaged("a chunk is missing")

    await wipe_and_send(bench, gate, [{"text": "too soon"}, {"text": "now I know"}])
    await stands_still(bench, turns=3)
    with monkeypatch.context() as patch:
        patch.setattr("deadreckon.services.snapshotter.folder.restore", damaged)
        await ends(bench, gate, "needs_decision")
    faults = [damaged, restore]  # the last commit fails again, and the fallback does not
    monkeypatch.setattr("deadreckon.services.snapshotter.folder.restore", lambda *a, **k: faults.pop(0)(*a, **k))

    assert await bench.restart(files="snapshot") == "completed"
    assert "a person accepted an older one" in bench.heard()
    assert bench.task.life.answer.text == "now I know"


@simulated
async def test_a_stop_in_the_middle_runs_nothing_and_keeps_the_first_snapshot(bench, gate):
    await begin(bench, gate, [write("a", "new")])
    await stands_still(bench, turns=1)

    await bench.command("stop")
    await ends(bench, gate, "stopped")

    assert contents(await bench.export(bench.task.files.snapshot)) == contents(bench.workspace) == {"a": "given"}


@simulated
async def test_a_store_that_fails_in_the_middle_lets_a_claimed_read_end(bench, gate):
    @tool(effect="none")
    async def look():
        bench.world.store.full = True
        gate.open()
        await bench.until(lambda _: "phases_recorded" in bench.types())
        return "seen"

    await begin(bench, gate, [use("look"), write("a", "new"), DONE], look)
    assert await bench.rest() == "failed"
    assert bench.ledger == [("look", "confirmed", 1)]

    bench.world.store.full = False
    assert await bench.restart() == "completed"
    assert contents(bench.workspace) == {"a": "new"}


@pytest.mark.parametrize("cause", ["rewind", "rollback"])
@simulated
async def test_the_model_waits_for_a_rewind_and_a_rollback(bench, gate, cause):
    await bench.submit([write("a", "1"), write("a", "2"), DONE], workspace=True)
    await bench.start_worker()
    bench.kill_at("before" if cause == "rollback" else "after", "operation_confirmed", 2)
    await bench.death()
    await bench.until(lambda task: task.leases.current is None)
    if cause == "rewind":
        await bench.command("rewind", to=bench.types().index("operation_confirmed") + 1)
    gate.close()
    await bench.command("resume")
    await bench.start_worker()

    await stands_still(bench, turns=2)
    assert gate.is_reached
    assert "workspace_pending" not in bench.types()
    await ends(bench, gate)


HELD_RESTORE = """
import os, time
from deadreckon.cli.main import main
from deadreckon.services.snapshotter import folder

def held(*args, restore=folder.restore, **options):
    while not os.path.exists("go"):
        time.sleep(0.01)
    return restore(*args, **options)

folder.restore = held
main()
"""


@pytest.mark.slow
def test_after_a_kill_in_a_command_and_a_wipe_the_model_is_asked_during_the_restore(rig):
    (rig.workspace / "large").write_bytes(bytes(head_start.LARGE_BYTES))
    script = [shell("touch ../began; sleep 600"), {"text": "still here"} | shell("wc -c < large"), DONE]
    rig.start(*rig.task(script, tools=None))
    eventually((rig.root / "began").exists)
    rig.kill_everything()
    wipe(rig.workspace)

    resumed = rig.launch([sys.executable, "-c", HELD_RESTORE, "resume", "t"]).says("still here")
    assert not (rig.workspace / "large").exists()
    (rig.root / "go").touch()

    assert f"op-2 shell  {head_start.LARGE_BYTES}" in resumed.wait().err


@simulated
async def test_a_recovery_is_made_again_if_access_comes_back_while_it_runs(bench, monkeypatch):
    began, may_go_on, load = anyio.Event(), anyio.Event(), recovery.load_policy

    async def held(lease):
        began.set()
        await may_go_on.wait()
        await load(lease)

    monkeypatch.setattr(recovery, "load_policy", held)
    await bench.submit([write("a", "1"), DONE], workspace=True)
    await bench.command("stop", scope="all")
    await bench.start_worker()
    await began.wait()
    await bench.command("send", text="go on")
    await anyio.sleep(1)
    may_go_on.set()

    assert await bench.rest() == "completed"
    assert contents(await bench.export(bench.task.files.snapshot)) == {"a": "1"}
