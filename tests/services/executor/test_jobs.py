"""Foreground and background, with real processes."""

import anyio
import pytest

from support.bench import simulated
from support.rig import eventually, ledger
from support.scripts import DONE, call, shell, turn, use
from support.trees import wipe

TREES = {"job-1": "901", "job-2": "902", "exchange": "903"}


def tree(seconds):
    """A command with a child, and a grandchild that has left its session and lost its parent."""
    return f"echo began; (setsid sleep {seconds} &); sleep {seconds}"


def alive(rig):
    return {name: count for name, seconds in TREES.items() if (count := len(rig.running("sleep", seconds)))}


def start(rig, *later):
    jobs = turn(*(call("start_job", command=tree(TREES[job])) for job in ("job-1", "job-2")))
    arguments = rig.task([jobs, shell(tree(TREES["exchange"])), *later], tools=None)
    run = rig.start(*arguments)
    eventually(lambda: alive(rig) == dict.fromkeys(TREES, 2))
    return run, arguments


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "left"), [([], ["job-1", "job-2"]), (["--job", "job-1"], ["job-2", "exchange"]), (["--all"], [])]
)
def test_each_stop_ends_exactly_what_it_says_and_that_holds_after_a_restart(rig, flags, left):
    run, arguments = start(rig, DONE)

    stopped = rig.cli("stop", "t", "--json", *flags).json

    assert alive(rig) == dict.fromkeys(left, 2)
    jobs = [name for name in left if name != "exchange"]
    assert [job["id"] for job in stopped["still_running"]] == jobs
    assert [op["tool"] for op in stopped["in_flight"]] == ([] if "exchange" in left else ["shell"])
    if "exchange" in left:
        run.kill()
    else:
        assert "began" in run.wait(1).json["operations"][2]["receipt"]

    task = rig.cli(*arguments, status=0 if "exchange" in left else 1).json

    assert task["status"] == ("completed" if "exchange" in left else "stopped")
    assert alive(rig) == dict.fromkeys(jobs, 2)
    assert [job["id"] for job in task["jobs"] if job["state"] == "running"] == jobs


@pytest.mark.slow
def test_the_three_stops_work_when_every_process_of_ours_was_killed(rig):
    start(rig)
    ours = [p for p in rig.processes() if p.name() == "nats-server" or "deadreckon" in p.cmdline()]
    for action in ("suspend", "kill"):
        for process in ours:
            getattr(process, action)()

    rig.cli("stop", "t", "--job", "job-1")
    assert "job-2" in alive(rig)
    assert "job-1" not in alive(rig)
    assert "still running: job-2" in rig.cli("stop", "t").out
    assert alive(rig) == {"job-2": 2}
    assert "ended: job-2" in rig.cli("stop", "t", "--all").out
    assert alive(rig) == {}


@pytest.mark.slow
def test_after_a_lost_host_the_model_is_told_which_jobs_are_gone(rig, model):
    model.script = [use("start_job", command="sleep 904"), DONE, use("job_output", job="job-1"), DONE]
    run = rig.task("openai:m", tools=None)
    assert "job-1 is still running" in rig.cli(*run).err
    assert rig.running("sleep", "904"), "it outlives the exchange"
    rig.kill_everything()
    wipe(rig.workspace)
    (rig.home / "host").unlink()

    rig.cli("send", "t", "go on", "--resume")

    assert any("job-1 is gone" in str(message["content"]) for message in model.requests[2]["messages"])
    assert "is gone" in model.results()[1]


def test_the_model_reads_and_stops_its_jobs(rig):
    script = [
        turn(call("start_job", command="echo out; exit 3"), call("start_job", command="sleep 905")),
        shell('while [ ! -e "$SPOOL/job-1.exit" ]; do sleep 0.01; done'),
        turn(call("stop_job", job="job-2"), call("stop_job", job="job-9")),
        use("job_output", job="job-1"),
        DONE,
    ]
    task = rig.cli(*rig.task(script, tools=None), env={"SPOOL": str(rig.home / "spool/t")}).json

    assert task["operations"][-1]["receipt"] == "job-1 exited with status 3.\nout\n"
    assert ledger(task)[3:5] == [("stop_job", "confirmed", 1), ("stop_job", "failed", 1)]
    assert ([job["state"] for job in task["jobs"]], rig.running("sleep", "905")) == (["exited", "stopped"], [])


@simulated
async def test_a_sleep_keeps_its_deadline_across_restarts(bench):
    await bench.submit([use("sleep", seconds=1000), DONE])
    for _ in range(3):
        await bench.start_worker()
        await anyio.sleep(300)
        await bench.until(lambda task: task.ledger.operations)
        assert (bench.standing.status, bench.standing.waits_for) == ("waiting", "timer")
        bench.worker.kill()

    assert await bench.restart() == "completed"
    assert 1000 <= bench.task.updated_at - bench.task.created_at < 1002


@simulated
async def test_a_stop_ends_a_model_request_and_a_sleep(bench):
    async def never(_):
        bench.script[0] = use("sleep", seconds=9999)
        await anyio.sleep_forever()

    await bench.submit([never, DONE])
    await bench.start_worker()
    for turns in (0, 1):
        await anyio.sleep(5)
        await bench.command("stop")
        assert (await bench.rest(), bench.task.memory.turns) == ("stopped", turns)
        await bench.command("send", text="go on")

    assert (await bench.rest(), bench.results()) == ("completed", ["Not run: tester stopped the task"])
