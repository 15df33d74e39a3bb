import json
import os

import pytest

from deadreckon import Rejected
from deadreckon.services.executor.builtin.files import FileTools
from support.rig import ledger
from support.scripts import DONE, shell, use


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in" / "home").mkdir(parents=True)
    (tmp_path / "secret").write_text("secret")
    (tmp_path / "in" / "out").symlink_to(tmp_path)
    (tmp_path / "in" / "dangling").symlink_to(tmp_path / "new")
    os.mkfifo(tmp_path / "in" / "fifo")
    return {tool.name: tool for tool in FileTools(tmp_path / "in", frozenset({b"home"})).tools()}


@pytest.mark.parametrize("path", ["../secret", "out/secret", "dangling", "ABSOLUTE", "home/key", "fifo", ".", "a\0b"])
def test_file_tools_stay_inside_the_workspace(files, tmp_path, path):
    path = path.replace("ABSOLUTE", str(tmp_path / "secret"))
    for name, more in (("read_file", ()), ("write_file", ("x",)), ("edit_file", ("secret", "x"))):
        with pytest.raises(Rejected):
            files[name](path, *more)
    assert (sorted(os.listdir(tmp_path)), (tmp_path / "secret").read_text()) == (["in", "secret"], "secret")


def test_an_edit_needs_one_place_and_keeps_mode_and_line_endings(files, tmp_path):
    path = tmp_path / "in" / "f"
    path.write_bytes(b"\xef\xbb\xbfa\r\nb\r\nb\r\n\xff")
    path.chmod(0o751)
    for old, reason in (("b", "2 places"), ("z", "not in the file"), ("", "not in the file")):
        with pytest.raises(Rejected, match=reason):
            files["edit_file"]("f", old, "x")

    files["edit_file"]("f", "a\nb", "c\nd")

    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"\xef\xbb\xbfc\r\nd\r\nb\r\n\xff", 0o751)


def test_pages_of_a_long_file_split_no_character(files):
    files["write_file"]("deep/f", text := "€" * 20_000)
    read, offset = "", 0
    while offset is not None:
        page, _, more = files["read_file"]("deep/f", offset).partition("\n[")
        read, offset = read + page, int(more.partition("offset=")[2][:-1]) if more else None
    assert read == text


@pytest.mark.slow
def test_commands_get_neither_our_credentials_nor_the_models_key(rig, model):
    model.script = [shell("env; exit 7"), DONE]
    rig.cli(*rig.task("openai:m", tools=None), env={"MINE": "kept", "DEADRECKON_WAIT": "31337"})

    printed = model.results()[0]
    assert "MINE=kept" in printed
    assert printed.endswith("[exit status 7]")
    for withheld in ("openai-secret", "anthropic-secret", "31337", (rig.home / "keys/nats.password").read_text()):
        assert withheld not in printed


@pytest.mark.slow
def test_t4_all_byte_values(rig, model):
    (rig.workspace / "bytes").write_bytes(bytes(range(256)))
    model.script = [shell("cat bytes"), DONE]
    run = rig.cli(*rig.task("openai:m", tools=None))

    assert rig.cli("result", "t", "op-1").data == bytes(range(256))
    assert "ABC" in model.results()[0]
    assert "\\xfe\\xff" in model.results()[0]
    assert "\x1b" not in run.err + rig.cli("show", "t").out
    assert rig.sql("SELECT state, receipt LIKE '%ABC%' AS whole FROM operations") == [
        {"state": "confirmed", "whole": True}
    ]


@pytest.mark.slow
def test_t5_results_that_json_cannot_hold(rig):
    tools = rig.tools("""
class Hostile:
    def __repr__(self):
        raise RuntimeError
loop = []
loop.append(loop)
deep = []
for _ in range(5000):
    deep = [deep]
VALUES = [float("nan"), 2**70, b"\\xff", object(),
          {1: {2}, None: "\\ud800", "b": b"x"}, Hostile(), loop, deep, 10**9999]
@tool(effect="external")
def odd(i: int):
    print("noise on stdout")
    with open("calls", "a") as calls:
        calls.write(str(i))
    return VALUES[i]
""")
    run = rig.task([*(use("odd", i=i) for i in range(9)), DONE], tools=tools, workspace=False)

    assert ledger(rig.cli(*run).json) == ledger(rig.cli(*run).json) == [("odd", "confirmed", 1)] * 9
    assert (rig.root / "calls").read_text() == "012345678"
    receipts = [row["receipt"] for row in rig.sql("SELECT receipt FROM operations ORDER BY op")]
    assert receipts[:2] == ["nan", str(2**70)]
    assert len(rig.events()) > 27


@pytest.mark.slow
def test_t6_large_results_and_arguments_go_by_reference(rig, model):
    tools = rig.tools("""
@tool(effect="external")
def large(size: int, filler: str = ""):
    with open("calls", "a") as calls:
        calls.write(f"{size}+{len(filler)} ")
    return "HEAD" + "m" * (size - 8) + "TAIL"
""")
    sizes = [2**20 + 1, 50 * 2**20]
    model.script = [*(use("large", size=size) for size in sizes), use("large", size=8, filler="f" * 5 * 2**20)]
    model.script += [use("read_result", op="op-2", offset=sizes[1] - 6), DONE]

    rig.cli(*rig.task("openai:m", tools=tools, workspace=False))

    assert (rig.root / "calls").read_text() == f"{sizes[0]}+0 {sizes[1]}+0 8+{5 * 2**20} "
    for result in model.results()[:2]:
        assert result.startswith("HEADm")
        assert "mTAIL" in result
        assert "read_result" in result
    assert model.results()[3] == "mmTAIL"
    assert len(json.dumps(model.requests[-1])) < 100_000
    assert max(len(json.dumps(event)) for event in rig.events()) < 64 * 1024
    assert len(rig.cli("result", "t", "op-2").data) == sizes[1]


def test_t10_a_timeout_leaves_no_descendant(rig):
    children = "sleep 701 & setsid sleep 702 & (env -i sleep 703 &) ; (trap '' TERM; sleep 704) &"
    script = [shell(f"echo so far; {children} sleep 705", timeout=2), shell("sleep 706 & echo left"), DONE]

    task = rig.cli(*rig.task(script, tools=None)).json

    timed_out, left = (op["receipt"] for op in task["operations"])
    assert timed_out.startswith("so far\n")
    assert "timed out after 2 s" in timed_out
    assert left.startswith("left\n")
    assert task["status"] == "completed", "a command that we ended has a known result"
    assert not [process for process in rig.processes() if process.name() == "sleep"]
