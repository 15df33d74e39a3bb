"""The MCP project's own suite, against one server: directly, and through the proxy. No scenario is skipped."""

import json
import re
import subprocess
import sys

import pytest

from support.docs import ROOT
from support.rig import SUPPORT

pytestmark = [pytest.mark.conformance, pytest.mark.timeout(300)]

SUITE = "@modelcontextprotocol/conformance@0.1.13"  # later ones need Node 22
SCENARIOS = 32
PAGE = ROOT / "docs/how-it-works/evidence.md"
ERRORS_ARE_REFUSALS = '[mcp.show.tools.test_error_handling]\nerror_means = "not-happened"\n'


def verdicts(suite, url, folder):
    """Each scenario's checks, without the entries that only log traffic."""
    run = subprocess.run(
        [suite, "server", "--url", url, "--suite", "all", "-o", folder], capture_output=True, text=True
    )
    found = {}
    for path in folder.glob("*/checks.json"):
        scenario = re.fullmatch(r"server-(.+)-\d{4}-\d\d-\d\dT.*", path.parent.name)[1]
        checks = json.loads(path.read_text())
        found[scenario] = [(check["id"], check["status"]) for check in checks if check["status"] != "INFO"]
    assert len(found) == SCENARIOS, run.stdout[-2000:] + run.stderr[-2000:]
    return found


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    flags = ["--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline", "--loglevel=error"]
    subprocess.run(["npm", "install", *flags, SUITE], check=True)
    return folder / "node_modules" / ".bin" / "conformance"


@pytest.fixture(scope="module")
def upstream():
    with subprocess.Popen([sys.executable, SUPPORT / "mcp_showcase.py", "--http"], stdout=subprocess.PIPE) as server:
        try:
            yield server.stdout.readline().decode().strip()
        finally:
            server.kill()


def test_the_proxy_differs_only_as_the_docs_say(suite, upstream, rig):
    def differences(name, contracts):
        (rig.root / "deadreckon.toml").write_text(f'[mcp.show]\nurl = "{upstream}"\n{contracts}')
        proxy = rig.start("mcp", "--id", name, "--http", 0, "--json").says('"task"')
        through = verdicts(suite, proxy.json["url"], rig.root / name)
        proxy.process.terminate()
        proxy.wait()
        return {scenario for scenario in direct if through[scenario] != direct[scenario]}

    direct = verdicts(suite, upstream, rig.root / "direct")
    statuses = [status for checks in direct.values() for _, status in checks]
    assert "FAILURE" not in statuses and statuses.count("SUCCESS") == 44

    assert differences("declared", ERRORS_ARE_REFUSALS) == set()
    assert sum(op["state"] == "confirmed" for op in rig.show("declared")["operations"]) >= 12
    section = PAGE.read_text().partition("these scenarios differ")[2].partition("\n#")[0]
    listed = {name for row in re.findall(r"^\| (`.*?) \|", section, re.M) for name in re.findall(r"`(.+?)`", row)}
    assert differences("undeclared", "") == listed
