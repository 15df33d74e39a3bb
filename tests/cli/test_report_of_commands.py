"""What a person sees of real commands, held against the services' own records."""

import pytest

from support.git_server import GitServer
from support.scripts import DONE, shell
from support.web_service import WebService

pytestmark = pytest.mark.slow


def test_a_ticket_and_a_push_by_one_command_are_remote_changes_that_remain(rig):
    with WebService() as web, GitServer(rig.root / "forge") as forge:
        ticket = f"curl -sS -d title=broken {web.url}/tickets"
        push = f"git init -q && git commit -q --allow-empty -m fix && git push -q {forge.remote} HEAD:refs/heads/main"
        run = rig.cli(*rig.task([shell(f"curl -sS {web.url}"), shell(f"{ticket} && {push}"), DONE], tools=None))
        (filed,), commit = web.writes, forge.refs()["refs/heads/main"]

    first, second = rig.cli("report", "t", "--json").json["changes"]

    assert [(each["standing"], each["remains"], each["parent"]) for each in (first, second)] == [
        ("stands", True, "op-2")
    ] * 2
    assert (first["request"]["url"], first["request"]["size"]) == (web.url + filed.target, len(filed.body))
    assert second["request"]["refs"] == [{"name": "refs/heads/main", "old": "0" * 40, "new": commit}]
    assert f"op-3 POST {web.url}/tickets  status 201" in run.err
    assert f"The push creates refs/heads/main at {commit[:12]}." in rig.cli("report", "t").out
    hosts = [each for each in rig.cli("inventory", "t", "--json").json["connections"] if each["kind"] == "host"]
    assert {each["name"]: each["reached"] for each in hosts} == {
        f"localhost:{server.port}": ["read", "written"] for server in (web, forge)
    }


def test_a_reply_outlasts_a_backup_and_then_reaches_the_model_alone(rig, model):
    rig.env["DEADRECKON_STORE"] = str(rig.root / "store")
    with WebService() as web:
        model.script = [shell(f"curl -sS -o /dev/null -d a=1 {web.url}/tokens"), DONE]
        rig.cli(*rig.task("openai:m", tools=None))
    rig.cli("backup", "create", rig.root / "backup")
    rig.kill_everything()
    rig.env["DEADRECKON_HOME"] = str(rig.root / "new-home")
    rig.cli("backup", "restore", rig.root / "backup")
    model.script = [DONE]

    rewound = rig.cli("rewind", "t", "--to", 2, "--resume")

    assert "receipt 1" in str(model.requests[-1]["messages"])
    replayed = rig.cli("replay", "t", "--json")
    assert (replayed.json["sent"]["exact"], replayed.json["sent"]["withheld"]) == (True, 1)
    assert "receipt 1" not in replayed.out + rewound.out + rewound.err
