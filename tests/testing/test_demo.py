"""`deadreckon demo`, on machines as users have them."""

import json
import re
import subprocess
import sys

import pytest

from deadreckon.errors import DeadreckonError
from deadreckon.gateway import seccomp
from deadreckon.testing.demo import runner
from support.docs import blocks
from support.rig import eventually


def without_ports(text):
    return re.sub(r":\d+/", ":PORT/", text)


def test_it_prints_what_the_readme_shows_whatever_proxy_the_user_has(rig, closed_port):
    proxy = f"127.0.0.1:{closed_port}"
    (rig.root / ".curlrc").write_text(f"proxy = {proxy}\n")
    settings = {"http_proxy": f"http://{proxy}", "ALL_PROXY": f"socks5://{proxy}", "CURL_HOME": str(rig.root)}

    printed = rig.cli("demo", env=settings | {"no_proxy": "", "NO_PROXY": ""}).out

    assert without_ports(printed) == without_ports(blocks("README.md", "text")[0])
    eventually(lambda: not rig.processes(), "the end of the demo's processes")


@pytest.mark.slow
def test_with_no_watch_there_is_still_one_ticket_and_no_question(rig):
    other_watcher = seccomp.Filter(lambda held: other_watcher.answer(held))
    command = [sys.executable, "-m", "deadreckon", "demo", "--json"]
    try:
        demo = other_watcher.launch(
            lambda: subprocess.Popen(command, env=rig.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        )
        printed, said = demo.communicate()
    finally:
        other_watcher.close()

    outcome = json.loads(printed)
    assert (demo.returncode, outcome["tickets"], outcome["task"]["status"]) == (0, 1, "completed_with_doubts")
    assert b"The connection watch cannot be had here" in said


@pytest.mark.slow
def test_with_the_gateway_off_it_counts_two_tickets_and_fails(monkeypatch):
    monkeypatch.setattr(runner, "_RUN", (*runner._RUN, "--no-gateway"))

    outcome = runner.play(print)

    assert (outcome.ok, outcome.tickets) == (False, 2)


def test_it_names_the_program_that_is_missing(tmp_path, monkeypatch):
    (tmp_path / "git").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(DeadreckonError, match="Install curl, and try again"):
        runner.play(print)
