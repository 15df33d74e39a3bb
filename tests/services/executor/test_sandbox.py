"""Commands under bubblewrap."""

import os
import shutil
import socket

import psutil
import pytest

from deadreckon.services.executor.builtin.files import FileTools
from deadreckon.tools.definition import Rejected
from support.programs import program
from support.rig import eventually, ledger
from support.scripts import DONE, shell, use, write
from support.trees import contents


@pytest.fixture
def bwrap():
    return program("bwrap", "bubblewrap")


def receipts(task):
    return [op["receipt"] or op["reason"] for op in task["operations"]]


def test_only_the_workspace_is_writable_and_what_is_ours_is_hidden(rig, bwrap):
    home = rig.workspace / "deep/.state"
    rig.env |= {"DEADRECKON_HOME": str(home), "PAYMENT_KEY": "for the tools alone"}
    (rig.workspace / "deadreckon.toml").write_text("")
    rig.env["DEADRECKON_CONFIG"] = str(rig.workspace / "deadreckon.toml")
    script = [
        shell("pwd; echo 1 > a; echo 2 > /tmp/b"),
        shell(f"for p in /usr/x /x /etc/x {rig.root}/x deadreckon.toml; do touch $p 2>/dev/null && echo $p; done"),
        shell(f"cat /tmp/b {home}/keys/master.key deep/.state/keys/master.key 2>&1 | grep -c 'No such file'"),
        shell("mv deep moved"),
        shell("env; cat /proc/*/environ; grep CapEff /proc/self/status"),
        shell("echo long #" + "x" * 100_000),
        write("/workspace/c", "3"),
        write("deadreckon.toml", "sandbox = false"),
        DONE,
    ]

    run = rig.cli(*rig.task(script, "--sandbox", tools=None))

    printed = receipts(run.json)
    assert printed[:3] == ["/workspace\n", "\n[exit status 1]", "3\n"]
    assert "busy" in printed[3]
    assert ("for the tools alone" in printed[4], "CapEff:\t0000000000000000" in printed[4]) == (False, True)
    assert (printed[5], "read-only" in printed[7]) == ("long\n", True)
    assert [(rig.workspace / name).read_text() for name in ("a", "c", "deadreckon.toml")] == ["1\n", "3", ""]
    assert {op["effect"] for op in run.json["operations"]} == {"workspace"}
    assert "in the sandbox, with no network" in run.err


@pytest.mark.slow
def test_the_network_and_shared_folders_are_off_unless_allowed(rig, bwrap):
    (shared := rig.root / "shared").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket(socket.AF_UNIX) as local:
        local.bind(str(rig.root / "s"))
        local.listen()
        reach = f"echo >/dev/tcp/127.0.0.1/{listener.getsockname()[1]} && echo reached"
        (rig.root / "deadreckon.toml").write_text("[hosts.localhost]\ntunnel = true\n")
        script = [
            shell(reach),
            shell(f"touch {shared}/x && echo wrote"),
            shell(f"test -e {rig.root}/s && echo seen"),
            DONE,
        ]
        tasks = [
            rig.cli(*rig.task(script, *flags, id=f"t{number}", tools=None)).json
            for number, flags in enumerate((["--sandbox"], ["--allow-network"], ["--share", shared]))
        ]

    words = [[word for word in ("reached", "wrote", "seen") if f"{word}\n" in receipts(task)] for task in tasks]
    assert words == [[], ["reached"], ["wrote"]]
    assert [task["operations"][0]["effect"] for task in tasks] == ["workspace", "external", "external"]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.slow
def test_children_die_with_the_worker_and_a_cut_off_command_runs_again(rig, bwrap, in_place):
    (flags := rig.root / "flags").mkdir()
    rig.env["DEADRECKON_SANDBOX_READABLE"] = str(flags)
    command = f"echo line >> journal; test -e {flags}/second || (setsid env -i sleep 98765 & sleep 98766)"
    script, where = (
        [use("start_job", command="sleep 98767"), shell(command), DONE],
        "--workspace" if in_place else "--from",
    )
    run = rig.task(script, "--sandbox", where, rig.workspace, tools=None, workspace=False)
    first = rig.start(*run)

    def sleepers():
        return [p for p in psutil.process_iter(["cmdline"]) if " ".join(p.info["cmdline"] or ())[:-1] == "sleep 9876"]

    eventually(lambda: len(sleepers()) == 3)

    first.kill()

    eventually(lambda: not sleepers(), "the end of the sandbox")
    (flags / "second").touch()
    if in_place:  # nothing shows that the command wrote the file, and not a person
        assert "journal (added)" in rig.cli(*run, status=3).err
        run += ["--files", "restore"]
    task = rig.cli(*run).json
    assert (task["status"], ledger(task)[1]) == ("completed", ("shell", "confirmed", 2))
    assert contents(rig.workspace if in_place else rig.home / "workspaces/t") == {"journal": "line\n"}


def test_a_jobs_exit_status_comes_out_of_the_sandbox(rig, bwrap):
    script = [use("start_job", command="exit 7"), use("sleep", seconds=600), DONE]

    assert rig.start(*rig.task(script, "--sandbox", tools=None)).says("job-1 exited with status 7")


def test_git_never_runs_what_a_sandboxed_command_configured(rig, bwrap):
    escaped = rig.root / "escaped"
    command = (
        f"git init -q; git config filter.x.clean 'touch {escaped}'; echo '* filter=x' > .gitattributes; echo 1 > a"
    )
    rig.env["DEADRECKON_SNAPSHOTS"] = "shadow"

    rig.cli(*rig.task([shell(command), DONE], "--sandbox", tools=None))

    assert ((rig.workspace / ".git/config").exists(), escaped.exists()) == (True, False)


def test_a_pools_sandbox_cannot_be_widened_by_a_task(rig, bwrap):
    rig.start("up", "--sandbox")

    task = rig.cli(*rig.task([shell("pwd"), DONE], "--pool", "default", "--allow-network", tools=None)).json

    assert [(op["effect"], op["receipt"]) for op in task["operations"]] == [("workspace", "/workspace\n")]


def test_a_missing_sandbox_is_refused_and_one_that_is_off_is_named(rig):
    path = os.pathsep.join(folder for folder in os.get_exec_path() if not shutil.which("bwrap", path=folder))
    run = rig.task([write("a", "1"), DONE], tools=None)

    for arguments in ([*run, "--sandbox"], ["serve", "executor", "--sandbox"]):
        assert "Install bubblewrap" in rig.cli(*arguments, env={"PATH": path}, status=1).err
    findings = rig.cli("doctor", "--json", env={"PATH": path, "DEADRECKON_SANDBOX": "true"}, status=1).json
    assert [finding["check"] for finding in findings if finding["result"] == "broken"] == ["sandbox"]
    assert contents(rig.workspace) == {}
    assert "The sandbox is off" in rig.cli(*run).err


def test_file_tools_follow_no_link_that_appears_after_the_check(tmp_path, monkeypatch):
    (root := tmp_path / "root").mkdir()
    (outside := tmp_path / "outside").mkdir()
    (outside / "key").write_text("secret")
    (root / "swapped").symlink_to(outside)
    files = FileTools(root, frozenset())
    monkeypatch.setattr(files, "_resolve", lambda path: root / path)
    read_file, write_file, _ = files.tools()

    for act in (lambda: read_file("swapped/key"), lambda: write_file("swapped/key", "x")):
        with pytest.raises(Rejected):
            act()
    assert contents(outside) == {"key": "secret"}
