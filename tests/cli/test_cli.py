import re
import signal
import subprocess
import sys
from pathlib import Path

import click
import pytest

import deadreckon.cli
from deadreckon.cli.main import cli
from support.rig import eventually, ledger
from support.scripts import DONE, shell, use, write
from support.trees import contents, wipe


def test_every_command_shows_an_example_and_takes_json():
    for top in (command for command in cli.commands.values() if not command.hidden):
        named = {f"{top.name} {name}": each for name, each in getattr(top, "commands", {}).items()} or {top.name: top}
        for name, command in named.items():
            assert f"deadreckon {name}" in command.help
            assert "--json" in [flag for parameter in command.params for flag in parameter.opts]


def test_help_lists_each_command_once_and_the_everyday_ones_first():
    sections = cli.get_help(click.Context(cli)).partition("\nEveryday:\n")[2]
    listed = re.findall(r"^  (\S+)", sections, re.MULTILINE)

    assert listed[:5] == ["run", "start", "resume", "list", "show"]
    assert sorted(listed) == sorted(name for name, command in cli.commands.items() if not command.hidden)


def test_the_cli_stays_small_since_it_only_parses_and_prints():
    files = Path(deadreckon.cli.__file__).parent.rglob("*.py")
    assert sum(len(file.read_text().splitlines()) for file in files) < 2500, "move a use case to client/"


def test_neither_help_nor_a_scripted_run_imports_the_heavy_libraries():
    check = "import sys, deadreckon.cli.{}; print([name for name in {!r} if name in sys.modules])"
    heavy = ["openai", "anthropic", "duckdb", "boto3"]
    for module, names in (("main", [*heavy, "nats", "msgspec"]), ("foreground", heavy)):
        assert subprocess.check_output([sys.executable, "-c", check.format(module, names)], text=True) == "[]\n"


def test_the_executor_needs_no_extra():
    check = "import sys, deadreckon.services.executor.service; print('deadreckon.mcp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"


@pytest.mark.slow
def test_which_task_a_run_means(rig):
    run = rig.task([write("a", "1"), DONE], id=None, tools=None)
    rig.crash("after:model_replied:1", *run)
    other = rig.cli(*run, "--new")
    resumed, again = rig.cli(*run), rig.cli(*run)

    assert ("started" in other.err, "resumed" in resumed.err, "already finished" in again.err) == (True, True, True)
    assert len({command.json["id"] for command in (other, resumed, again)}) == 3
    refused = rig.cli("run", "another prompt", "--id", resumed.json["id"], status=2)
    assert "another prompt: 'do it'" in refused.err


@pytest.mark.slow
def test_ctrl_c_ends_the_command_and_says_how_to_resume(rig):
    tools = rig.tools("@tool(effect='none')\ndef mine(): return 'recorded'")
    run = rig.start(*rig.task([shell("sleep 801"), use("mine"), DONE], tools=tools))
    eventually(lambda: rig.running("sleep", "801"))
    run.process.send_signal(signal.SIGINT)

    assert "deadreckon resume t" in run.wait(4).err
    assert not rig.running("sleep", "801")
    assert rig.show()["status"] == "waiting"
    assert ledger(rig.cli("resume", "t", "--json").json) == [("shell", "failed", 1), ("mine", "confirmed", 1)]


@pytest.mark.slow
def test_detach_send_and_restore(rig):
    rig.env["DEADRECKON_IDLE_SECONDS"] = "0.5"
    rig.cli(*rig.task([write("a", "1"), DONE, write("a", "2"), {"text": "more"}], "--detach", tools=None))
    assert "completed" in rig.cli("events", "t", "--follow").out
    eventually(lambda: not rig.processes(), "the supervisor's exit")
    first_end = rig.show()["events"]

    assert rig.cli("send", "t", "again", "--resume").out == "more\n"

    rig.cli("restore", "t", "--to", "early", "--at", first_end)
    assert contents(rig.root / "early") == {"a": "1"}
    assert "not empty" in rig.cli("restore", "t", "--to", "early", status=1).err


def test_tools_and_script_that_live_in_the_workspace_come_back_with_it(rig):
    tools = rig.tools("@tool(effect='none')\ndef mine(): return 1").rename(rig.workspace / "tools.py")
    run = rig.task(rig.script([use("mine"), DONE], "workspace/script"), tools=tools)
    rig.crash("after:model_replied:1", *run)
    wipe(rig.workspace)

    assert ledger(rig.cli(*run).json) == [("mine", "confirmed", 1)]


BAD_INPUT = [
    (["--model", "openai:m"], {}, 1, "OPENAI_API_KEY"),
    (["--model", "anthropic:m"], {}, 1, "ANTHROPIC_API_KEY"),
    (["--model", "gpt"], {}, 2, "openai:NAME"),
    (["--model", "script:tools.py"], {}, 2, "is not valid"),
    (["--tools", "tools.py"], {}, 1, "line 2 do not load: ModuleNotFoundError"),
    (["--tools", "absent.py"], {}, 1, "cannot read the tools file"),
    (["--id", "a.b"], {}, 2, "not a valid id"),
    (["--max-turns", "0"], {}, 2, "--max-turns"),
    (["--from", "absent"], {}, 2, "neither a folder nor a Git URL"),
    (["--workspace", "tools.py"], {}, 2, "not a folder"),
    ([], {"DEADRECKON_NATS_URL": "nats://user:hunter2@CLOSED"}, 1, "cannot reach the NATS server"),
    ([], {"DEADRECKON_NATS_URL": "http://x:y"}, 2, "not a NATS address"),
    ([], {"DEADRECKON_HOME": "tools.py/home"}, 1, "DEADRECKON_HOME"),
]


@pytest.mark.slow
def test_bad_input_gets_one_message_and_makes_no_task(rig, closed_port):
    rig.tools("import absent")
    model = rig.script([DONE])
    for flags, env, status, message in BAD_INPUT:
        env = {name: value.replace("CLOSED", f"127.0.0.1:{closed_port}") for name, value in env.items()}
        done = rig.cli("run", "x", "--json", "--model", model, *flags, env=env, status=status)
        assert message in done.err
        assert len(done.err.splitlines()) == 1
        assert message in done.json["error"]["message"]
        assert "hunter2" not in done.err
    assert "there is no task t" in rig.cli("show", "t", status=1).err
    assert rig.cli("list", "--json").json == []


def test_a_store_that_takes_no_more_loses_nothing(rig):
    tools = rig.tools("""
import os, resource
@tool(effect="external")
def pay(call: Call):
    with open("calls", "a") as calls:
        calls.write("paid")
    (call.workspace / "large").write_bytes(os.urandom(500_000))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    return "receipt"
""")
    run = rig.task([use("pay"), DONE], "--wait", 0, tools=tools)

    assert "cannot write to the store" in rig.cli(*run, status=1).err

    task = rig.cli(*run).json
    assert (task["operations"][0]["receipt"], (rig.root / "calls").read_text()) == ("receipt", "paid")
    assert task["snapshot"]["size"] == 500_000


@pytest.mark.slow
def test_exclusions_and_the_rollout_mode_as_flags_and_settings(rig):
    (rig.workspace / "__pycache__").mkdir()
    for name in ("__pycache__/a", "a.log", "kept"):
        (rig.workspace / name).write_text("x")
    for task, env, expected in (
        ("a", {}, ["kept"]),
        ("b", {"DEADRECKON_DEFAULT_EXCLUDES": "false"}, ["__pycache__/a", "kept"]),
    ):
        rig.cli(*rig.task([DONE], "--exclude", "*.log", id=task, tools=None), env=env)
        rig.cli("restore", task, "--to", task)
        assert sorted(contents(rig.root / task)) == expected

    assert rig.cli(*rig.task([DONE], "--snapshots", "disabled", tools=None)).json["snapshot"]["git_only"]
    assert rig.cli("gc", "--dry-run", "--json").json["dry_run"]


def test_a_command_needs_no_stdin(stack):
    assert stack.cli("list", "--json", prefix=["sh", "-c", 'exec "$@" <&-', "sh"]).json is not None
