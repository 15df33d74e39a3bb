"""Real processes, real SIGKILL. Each story counts effects at the service and walks the tree."""

import os
import signal

import pytest

from support.rig import eventually, ledger
from support.scripts import DONE, call, shell, turn, use, write
from support.trees import contents, git, walk, wipe

BUILD = shell(
    "mkdir -p out/deep; for i in 1 2 3 4 5; do head -c 9999 /dev/urandom >out/deep/$i; done; ln -s deep out/l"
)


def story(tool):
    return [write("notes.txt", "one"), BUILD, use(tool, text="pay"), DONE]


def lose_everything(rig):
    """Kill what is left, and delete the workspace. Returns what was in it."""
    rig.kill_everything()
    before = walk(rig.workspace)
    wipe(rig.workspace)
    return before


@pytest.mark.slow
def test_during_the_model_request(rig, service, model):
    model.script, gate, run = story("bare"), model.hold(4), rig.task("openai:m")
    rig.start(*run)
    gate.reached()
    before = lose_everything(rig)

    task = rig.cli(*run).json

    assert (task["status"], task["answer"], task["tokens"]) == ("completed", "done", {"input": 400, "output": 40})
    assert service.texts() == ["pay"]
    assert walk(rig.workspace) == before
    assert len(model.requests) == 5, "only the turn that was cut off is asked again"
    assert model.requests[4] == model.requests[3], "and with the same memory"


@pytest.mark.parametrize(
    ("point", "tool", "attempts"),
    [
        ("before:attempt_started:3", "bare", 1),
        ("after:attempt_started:3", "keyed", 2),
        ("after:attempt_started:3", "settled", 2),
        ("before:operation_confirmed:3", "keyed", 2),
        ("before:operation_confirmed:3", "looked_up", 1),
        ("after:operation_confirmed:3", "bare", 1),
        ("after:model_replied:4", "bare", 1),
        ("after:exchange_closed:1", "bare", 1),
    ],
)
@pytest.mark.slow
def test_around_dispatch_result_and_completion(rig, service, point, tool, attempts):
    run = rig.task(story(tool), id=None)
    rig.crash(point, *run)
    before = lose_everything(rig)

    task = rig.cli(*run).json

    assert ledger(task) == [("write_file", "confirmed", 1), ("shell", "confirmed", 1), (tool, "confirmed", attempts)]
    assert service.texts() == ["pay"]
    assert walk(rig.workspace) == before


@pytest.mark.parametrize(("tool", "requests"), [("keyed", 2), ("settled", 1), ("looked_up", 1)])
def test_after_the_service_accepted(rig, service, tool, requests):
    gate, run = service.hold("pay", "after"), rig.task(story(tool))
    rig.start(*run)
    gate.reached()
    before = lose_everything(rig)

    task = rig.cli(*run).json

    assert task["operations"][2]["receipt"] == service.effects[0]
    assert (service.texts(), len(service.requests)) == (["pay"], requests)
    assert walk(rig.workspace) == before


@pytest.mark.slow
@pytest.mark.parametrize(("moment", "verdict"), [("after", ["happened"]), ("before", ["not-happened", "--retry"])])
def test_a_tool_with_no_contract_waits_for_a_person(rig, service, moment, verdict):
    gate, run = service.hold("pay", moment), rig.task(story("bare"))
    rig.start(*run)
    gate.reached()
    before = lose_everything(rig)

    held = rig.cli(*run, status=3)
    assert (held.json["status"], ledger(held.json)[2]) == ("needs_decision", ("bare", "unknown", 1))
    assert "deadreckon resolve t op-3 --as" in held.err
    assert ledger(rig.cli(*run, status=3).json)[2] == ("bare", "unknown", 1), "a restart settles nothing"
    assert len(service.requests) == 1

    assert "deadreckon resume t" in rig.cli("resolve", "t", "op-3", "--as", *verdict, "--note", "checked").err
    assert rig.cli("resume", "t", "--json").json["status"] == "completed"
    assert service.texts() == ["pay"]
    assert walk(rig.workspace) == before


@pytest.mark.parametrize("point", ["before:pack:3", "after:pack:3"])
@pytest.mark.slow
def test_during_a_checkpoint(rig, service, point):
    run = rig.task([use("bare", text="pay"), write("a", "1"), write("b", "2"), DONE])
    rig.crash(point, *run)
    assert contents(rig.workspace) == {"a": "1", "b": "2"}
    lose_everything(rig)

    task = rig.cli(*run).json

    assert ledger(task) == [("bare", "confirmed", 1), ("write_file", "confirmed", 1), ("write_file", "confirmed", 2)]
    assert service.texts() == ["pay"]
    assert contents(rig.workspace) == {"a": "1", "b": "2"}


@pytest.mark.slow
def test_during_a_restore(rig, service):
    run = rig.task(story("bare"))
    rig.crash("after:operation_confirmed:3", *run)
    before = lose_everything(rig)
    rig.crash("before:restored_file:3", *run)
    rig.kill_everything()
    assert walk(rig.workspace) not in ({}, before), "the restore was cut in half"

    assert rig.cli(*run).json["status"] == "completed"
    assert service.texts() == ["pay"]
    assert walk(rig.workspace) == before


@pytest.mark.parametrize("task_id", ["t", None])
@pytest.mark.slow
def test_after_completion(rig, service, task_id):
    run = rig.task(story("bare"), id=task_id)
    first = rig.cli(*run).json
    before = lose_everything(rig)

    again = rig.cli(*run)

    assert "already finished" in again.err
    assert (again.json["id"], again.json["turns"]) == (first["id"], 4)
    assert service.texts() == ["pay"]
    assert walk(rig.workspace) == before


@pytest.mark.slow
def test_t1_three_calls_in_one_turn(rig, service, model):
    model.script = [
        turn(call("bare", text="first"), call("looked_up", text="second"), call("bare", text="third")),
        DONE,
    ]
    gate, run = service.hold("second", "after"), rig.task("openai:m")
    rig.start(*run)
    gate.reached()
    lose_everything(rig)

    rig.cli(*run)

    assert [request["text"] for request in service.requests] == service.texts() == ["first", "second", "third"]
    assert [text in result for text, result in zip(service.texts(), model.results(), strict=True)] == [True] * 3
    assert model.answered == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["openai", pytest.param("anthropic", marks=pytest.mark.matrix)])
def test_t2_a_kill_at_every_boundary_of_a_call_leaves_a_request_that_the_provider_accepts(
    rig, service, model, provider
):
    model.script, run = [*(shell(f"echo {n} >>log") for n in range(4)), DONE], rig.task(f"{provider}:m")
    for point in (
        "before:attempt_started",
        "after:attempt_started",
        "before:operation_confirmed",
        "after:operation_confirmed",
    ):
        rig.crash(f"{point}:1", *run)

    task = rig.cli(*run).json

    assert model.rejected == []
    assert model.answered == [1, 2, 3, 4, 5]
    assert task["status"] == "completed"
    assert [op["state"] for op in task["operations"]] == ["failed", "failed", "confirmed", "confirmed"]
    assert all("cut off" in filler and "may have changed files" in filler for filler in model.results()[:2])
    assert contents(rig.workspace) == {"log": "1\n2\n3\n"}


def test_t3_what_a_watcher_was_shown_is_in_the_log(rig, service):
    service.hold("never", "before")
    run = rig.start(*rig.task([shell("echo shown-$((6*7))"), use("bare", text="never"), DONE]))
    run.says("shown-42")
    rig.kill_everything()

    assert rig.show()["operations"][0]["receipt"] == "shown-42\n"


@pytest.mark.slow
def test_t9_a_tool_that_kills_its_worker_is_parked(rig, service):
    run = rig.task([use("lethal"), DONE], workspace=False)
    for _ in range(5):
        rig.cli(*run, status=-signal.SIGKILL)
    assert rig.cli(*rig.task([use("bare", text="other"), DONE], id="other")).json["status"] == "completed"

    parked = rig.cli(*run, status=3).json

    assert ledger(parked) == [("lethal", "unknown", 5)]
    assert service.texts() == ["lethal"] * 5 + ["other"]


def test_a_cut_off_command_is_ended_and_the_model_hears_what_it_printed(rig, model):
    model.script = [shell("echo half-$((1+1)); echo x >partial; setsid sleep 611 & sleep 612"), DONE]
    run = rig.task("openai:m", tools=None)
    worker = rig.start(*run)
    eventually(lambda: rig.running("sleep", "611") and rig.running("sleep", "612"))
    worker.kill()

    task = rig.cli(*run).json

    assert ledger(task) == [("shell", "failed", 1)]
    assert not rig.running("sleep", "611")
    assert not rig.running("sleep", "612")
    assert "half-2" in model.results()[0]
    assert "partial (added)" in model.requests[-1]["messages"][-1]["content"]


def test_strict_holds_the_task_after_a_cut_off_command(rig):
    run = rig.task([shell("true"), DONE], "--strict", tools=None)
    rig.crash("before:operation_confirmed:1", *run)

    assert rig.cli(*run, status=3).json["status"] == "needs_decision"


def test_a_cut_off_workspace_tool_is_rolled_back_and_run_again(rig, service):
    gate, run = service.hold("two", "after"), rig.task([use("append", text="one"), use("append", text="two"), DONE])
    rig.start(*run)
    gate.reached()
    rig.kill_everything()

    again = rig.cli(*run)

    assert contents(rig.workspace) == {"journal": "one\ntwo\n"}
    assert ledger(again.json) == [("append", "confirmed", 1), ("append", "confirmed", 2)]
    assert again.json["saved"][0] in again.err


@pytest.mark.slow
def test_w11_a_persons_work_after_a_kill_stands(rig, model):
    git(rig.workspace, "init", "-q")
    model.script, run = [shell("echo agent >a.txt; sleep 613"), DONE], rig.task("openai:m", tools=None)
    rig.start(*run)
    eventually(lambda: rig.running("sleep", "613"))
    rig.kill_everything()
    (rig.workspace / "a.txt").write_text("a person's\n")
    (rig.workspace / "b.txt").write_text("more\n")
    git(rig.workspace, "add", ".")
    git(rig.workspace, "commit", "-qm", "Two days of work")
    theirs = walk(rig.workspace)

    rig.cli(*run)

    assert walk(rig.workspace) == theirs
    told = model.requests[-1]["messages"][-1]["content"]
    assert "a.txt" in told
    assert "b.txt" in told
    rig.cli("restore", "t", "--to", rig.root / "copy")
    assert walk(rig.root / "copy") == theirs


def test_w5_git_is_as_it_was(rig):
    ws, remote = rig.workspace, rig.root / "remote"
    git(rig.root, "init", "-q", "--bare", remote)
    git(ws, "init", "-q", "-b", "main")
    git(ws, "remote", "add", "origin", str(remote))
    commands = """set -e
        commit() { echo $1 >f; git add f; git commit -qm $1; }
        commit base; git push -q origin main
        git checkout -qb topic; commit topic; git checkout -q main; commit main
        echo stashed >f; git stash -q
        git checkout -q topic; git rebase main || true
        echo staged >g; git add g
        git init -q nested; cd nested; commit inner"""
    run = rig.task([shell(commands), DONE], tools=None)
    rig.crash("after:operation_confirmed:1", *run)
    wipe(remote)

    def views():
        return git(ws, "--no-optional-locks", "status"), git(ws, "stash", "list"), git(ws / "nested", "log")

    seen = views()
    assert "rebase in progress" in seen[0]
    before = lose_everything(rig)

    rig.cli(*run)

    assert walk(ws) == before
    assert views() == seen
    git(ws, "fsck", "--strict")
    git(ws / "nested", "fsck", "--strict")


@pytest.mark.slow
def test_a_clone_of_this_repository_with_a_venv_survives_kills_and_wipes(rig, pytestconfig):
    if not (pytestconfig.rootpath / ".git").exists():
        pytest.skip("this is no Git checkout")
    script = [
        shell("python3 -m venv --without-pip .venv && echo 'VALUE = 42' >$(echo .venv/lib/*/site-packages)/made.py"),
        shell("mkdir dist && tar cf dist/source.tar schemas services && git check-ignore dist .venv"),
        use("edit_file", path="pyproject.toml", old='name = "deadreckon"\nversion', new='name = "renamed"\nversion'),
        shell("git commit -qam 'Rename the project'"),
        shell(".venv/bin/python -c 'import made; print(made.VALUE)'"),
        DONE,
    ]
    run = rig.task(script, "--from", f"file://{pytestconfig.rootpath}", tools=None, workspace=False)
    rig.workspace = rig.home / "workspaces" / "t"
    for _ in range(4):
        rig.crash("after:operation_confirmed:1", *run)
        before = lose_everything(rig)

    task = rig.cli(*run).json

    assert [op["attempts"] for op in task["operations"]] == [1] * 5
    assert task["operations"][4]["receipt"] == "42\n"
    assert walk(rig.workspace, times=False, ignore=["__pycache__"]) == {p: (m, 0, c) for p, (m, _, c) in before.items()}
    git(rig.workspace, "fsck", "--strict")
    assert git(rig.workspace, "log", "-1", "--format=%s") == "Rename the project\n"
    assert git(rig.workspace, "status", "--porcelain") == ""


def test_a_paused_worker_is_fenced_and_its_late_receipt_is_evidence(rig, service):
    rig.env["DEADRECKON_LEASE_SECONDS"] = "2"
    gate, run = service.hold("pay", "after"), rig.task([use("looked_up", text="pay"), write("after", "x"), DONE])
    paused = rig.start(*run)
    gate.reached()
    os.kill(paused.process.pid, signal.SIGSTOP)
    assert rig.cli(*run).json["status"] == "completed"
    finished, before = rig.events(), walk(rig.workspace)

    gate.open()
    os.kill(paused.process.pid, signal.SIGCONT)
    paused.wait()

    assert {event["type"] for event in rig.events()[len(finished) :]} <= {"evidence_recorded"}
    assert service.texts() == ["pay"]
    assert walk(rig.workspace) == before
