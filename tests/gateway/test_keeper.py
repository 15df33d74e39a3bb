"""Jobs under their keepers, and the desk through which those reach the ledger."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from deadreckon.gateway import desk
from deadreckon.gateway.desk import DeskClient
from deadreckon.host import processes
from deadreckon.schemas.gateway import Address, Advertised, Answered, Missed, Passage, Reaching, Sending
from deadreckon.schemas.values import Host, Policy
from support.escorted import dial, python
from support.http_server import Server
from support.rig import PATIENCE, SUPPORT, eventually, lives

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the watch needs Linux")
API = Address("api.test:443")
WRITE = Sending(API, "https", "POST", "/pay", "digest", 1)


def worker(yard, then):
    """A process with a desk, which has run `then` when this returns."""
    code = f"""import os, pathlib, sys
from support.escorted import Yard
(yard := Yard(pathlib.Path({str(yard.root)!r}))).desk()
print({then}, flush=True)
sys.stdin.read()"""
    environ = os.environ | {"PYTHONPATH": os.pathsep.join([str(SUPPORT.parent), *sys.path])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = yard.enter_context(subprocess.Popen([sys.executable, "-c", code], env=environ, text=True, **pipes))
    yard.callback(process.kill)
    return process, process.stdout.readline().strip()


@on_linux
@pytest.mark.parametrize("sandboxed", [False, True])
def test_a_job_claims_through_the_desk_and_its_keeper_ends_with_it(yard, sandboxed):
    free, held = yard.greeter(), yard.greeter()
    yard.policy = Policy(hosts={"localhost": Host(tunnel=True)})
    yard.answer = lambda report: Passage("it is held." if report.address.name == held.name else None)
    yard.desk()

    job = yard.job(f"{dial(free.port)}; {dial(held.port)}; exit 3", yard.jail(network=True) if sandboxed else None)

    assert (job.keeper.wait(PATIENCE), processes.exit_status(job.command.stem)) == (0, 3)
    assert (free.calls, held.calls, yard.claimed) == (1, 0, [free.name, held.name])
    assert job.out.count(f"[A connection to {held.name} was refused: it is held.]") == 1


@on_linux
def test_a_job_outlives_its_worker_and_what_it_reached_meanwhile_is_reported_after_its_end(yard):
    server = yard.greeter()
    text = f"{yard.pause('dead')}; {dial(server.port)}"
    process, owner = worker(yard, f"yard.job({text!r}).command.owner")
    yard.callback(processes.end, owner)
    (keeper,) = psutil.Process(process.pid).children()
    process.kill()
    process.wait()
    assert keeper not in processes.owned(owner)

    yard.go("dead")
    eventually(lambda: not lives(keeper), "the keeper's end")
    assert (server.calls, processes.owned(owner)) == (1, [])
    yard.desk().close()
    yard.desk()

    assert yard.claimed == [server.name]


@on_linux
def test_a_jobs_daemon_keeps_its_watch_and_is_ended_with_the_job(yard):
    server = yard.greeter()
    daemon = f"{yard.pause('later')}; {dial(server.port)} >got; exec sleep 600"
    job = yard.job(f"env -i setsid bash -c '{daemon}' >/dev/null 2>&1 &")
    eventually(lambda: processes.exit_status(job.command.stem) == 0)
    yard.go("later")
    eventually(lambda: server.calls == 1)

    assert processes.end(job.command.owner) >= 1
    assert job.keeper.wait(PATIENCE) == 0


@on_linux
def test_a_job_is_asked_about_again_when_a_hold_ends_or_the_policy_changes(yard):
    server, yard.answer = yard.greeter(), lambda _: Passage("it is held.")
    first = yard.desk()
    job = yard.job(f"until {dial(server.port)}; do sleep 0.1; done; {yard.pause('denied')}; {dial(server.port)}")
    job.says("it is held")
    yard.answer = lambda _: Passage()
    job.says("hello")
    yard.policy = Policy(deny_hosts=("localhost",))
    first.close()
    yard.go("denied")

    job.says("The policy denies")
    assert server.calls == 1


@pytest.mark.parametrize(
    "later", [Policy(deny_hosts=("localhost",)), Policy(hosts={"localhost": Host(approval=("POST",))})]
)
def test_a_jobs_gateway_follows_a_later_policy(yard, plain, later):
    yard.policy, post = Policy(hosts={"localhost": Host(reads=("POST",))}), f"curl -s -d 1 {plain.url}"
    desk = yard.desk()
    job = yard.job(f"{post}; {yard.pause('changed')}; {post}").says("receipt 1")
    yard.policy = later
    desk.close()
    yard.go("changed")
    job.keeper.wait(PATIENCE)

    assert len(plain.writes) == 1


def test_a_jobs_writes_wait_for_its_task_and_its_reads_do_not(yard):
    with Server() as server:
        received = []
        server.handle = lambda exchange: (received.append(exchange.command), exchange.reply("ok"))
        get, post = f"curl -s {server.url}", f"curl -s -d 1 {server.url}"
        job = yard.job(f"{get}; {post}; echo; echo tried; {yard.pause('back')}; {post}").says("tried")
        assert (received, "writes are held" in job.out) == (["GET"], True)
        yard.desk()
        yard.go("back")
        job.keeper.wait(PATIENCE)

    assert (received, [type(each) for each in yard.reports]) == (["GET", "POST"], [Reaching, Sending, Answered])


def test_a_job_that_cannot_start_says_why(yard):
    with pytest.raises(ValueError, match="null byte"):
        yard.job("echo \0")
    yard.folder.rmdir()

    job = yard.job(python("pass"))

    job.keeper.wait(PATIENCE)
    assert ("could not be started" in job.out, processes.exit_status(job.command.stem)) == (True, 126)


def test_with_no_desk_the_last_policy_decides_and_reports_are_kept_in_order(yard):
    policy = Policy(deny_hosts=("denied.test",), hosts={"api.test": Host(approval=("POST /pay",))})
    accounts = DeskClient(yard.spool, "op-job", policy)
    kept = [Reaching(API, "read"), Answered("op-2", 1, 200, b"\xff"), Missed("op-2")]
    refused = [WRITE, Reaching(API, "connection"), Reaching(Address("denied.test:22"), "read")]

    assert [accounts(each).refusal for each in (*kept, Advertised(API, "/r", {}))] == [None] * 4
    assert all(accounts(each).refusal for each in refused)
    yard.desk()

    assert (yard.reports, desk.kept(yard.spool)) == ([Reaching(API, "read", is_past=True), *kept[1:]], [])


def test_an_answer_that_a_fenced_worker_could_not_record_goes_to_the_next(yard):
    yard.answer, answered = lambda _: Passage("the lease is lost"), Answered("op-2", 1, 200)
    fenced = yard.desk()
    DeskClient(yard.spool, "op-job", Policy())(answered)
    eventually(lambda: len(yard.reports) == 2, "the second offer")
    yard.answer, yard.reports = lambda _: Passage(op="op-3"), []

    yard.desk()
    fenced.close()

    assert DeskClient(yard.spool, "op-job", Policy())(WRITE).op == "op-3"
    assert yard.reports == [answered, WRITE]


def test_a_paused_worker_is_given_up_once_another_has_the_task(yard):
    process, _ = worker(yard, f"setattr(yard, 'answer', lambda _: os.kill(os.getpid(), {signal.SIGSTOP:d}))")
    code = "from deadreckon.gateway.desk import *; from deadreckon.schemas.gateway import Missed; import sys\n"
    code += "DeskClient(Path(sys.argv[1]), 'op-job', Policy())(Missed('op-2'))"
    with subprocess.Popen([sys.executable, "-c", code, yard.spool]):
        eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        yard.desk()

    assert yard.reports == [Missed("op-2")]


def test_the_desk_hears_nobody_without_its_secret(yard):
    yard.desk()
    notice, question = desk._notice(yard.spool), desk._framed(desk._Question("op-job", WRITE))

    for secret, heard in ((bytes(32), []), (notice.secret, [WRITE])):
        with socket.create_connection(("127.0.0.1", notice.port)) as caller:
            caller.sendall(secret + question)
            with pytest.raises(ConnectionResetError):
                desk._exactly(caller, 2**20, bool)
        assert yard.reports == heard
    assert (yard.spool / "desk.notice").stat().st_mode & 0o777 == 0o600
