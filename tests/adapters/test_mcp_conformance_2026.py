"""The MCP project's suite for 2026-07-28, against one server: directly, and through the proxy. It needs Node 22."""

import json
import re
import subprocess
import sys

import pytest

from support.rig import SUPPORT

pytestmark = [pytest.mark.matrix, pytest.mark.timeout(300)]

SUITE = "@modelcontextprotocol/conformance@0.2.0-alpha.12"
# The suite calls tools again with the same arguments, and leaves questions unanswered, for which an action would wait.
ASKING = ["elicitation", "sampling", "list_roots", "request_state", "tampered_state", "multiple_inputs", "multi_round"]
READS = [f"test_input_required_result_{name}" for name in (*ASKING, "capabilities")]
READS += ["test_streaming_elicitation", "test_missing_capability", "test_error_handling"]
READS += ["test_logging_tool", "test_trigger_tool_change", "test_trigger_prompt_change"]
CONTRACTS = "".join(f'[mcp.show.tools.{name}]\neffect = "none"\ntimeout = 2\n' for name in READS)


def verdicts(suite, url, folder):
    command = [suite, "server", "--url", url, "--suite", "all", "--spec-version", "2026-07-28", "-o", folder]
    run = subprocess.run(command, capture_output=True, text=True)
    found = {}
    for path in folder.glob("*/checks.json"):
        scenario = re.fullmatch(r"server-(.+)-\d{4}-\d\d-\d\dT.*", path.parent.name)[1]
        checks = json.loads(path.read_text())
        found[scenario] = [(check["id"], check["status"]) for check in checks if check["status"] != "INFO"]
    assert len(found) == 40, run.stdout[-2000:] + run.stderr[-2000:]
    return found


def test_the_proxy_gives_the_same_verdicts(rig):
    flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline", "--loglevel=error"]
    subprocess.run(["npm", "install", "--prefix", rig.root / "suite", *flags, SUITE], check=True)
    suite = rig.root / "suite/node_modules/.bin/conformance"
    with subprocess.Popen([sys.executable, SUPPORT / "mcp_showcase_2026.py"], stdout=subprocess.PIPE) as server:
        try:
            upstream = server.stdout.readline().decode().strip()
            direct = verdicts(suite, upstream, rig.root / "direct")
            (rig.root / "deadreckon.toml").write_text(f'[mcp.show]\nurl = "{upstream}"\n{CONTRACTS}')
            proxy = rig.start("mcp", "--id", "t", "--http", 0, "--json").says('"task"')
            through = verdicts(suite, proxy.json["url"], rig.root / "through")
            proxy.process.terminate()
            assert "Traceback" not in proxy.wait().err
        finally:
            server.kill()

    assert [status for checks in direct.values() for _, status in checks] == ["SUCCESS"] * 152
    assert {name: checks for name, checks in through.items() if checks != direct[name]} == {
        "input-required-result-ignore-extra-params": [
            (check, "WARNING" if check == "sep-2322-ignore-unexpected-params" else status)
            for check, status in direct["input-required-result-ignore-extra-params"]
        ]
    }
