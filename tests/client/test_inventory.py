"""`inventory` of the settings, before any task has run."""

import os

import pytest

from deadreckon import tool, toolbox
from deadreckon.client import inventories
from deadreckon.config.flags import from_flags
from deadreckon.errors import ToolError, UsageError
from deadreckon.projections.views import documents, outlines

FLAGS = {"tools": (), "model": None, "sandbox": None, "sandbox_network": None, "sandbox_shared": ()}
TOOLS = """
from deadreckon import tool, toolbox

@tool
def bare(): ...

@tool(effect="none")
def read(): ...

@tool(effect="none", resource="workspace")
def add(): ...

@tool(effect="external", resource="CRM", activity_log="its audit page", approval=True)
def edit(): ...

edit.undo(lambda receipt: None)
edit.revoke(lambda: None)
push = toolbox.git_push("https://ada:git-password@git.test/app.git", ["agent/*"])
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A user of our own, with an environment of our own. Returns the connections by name."""
    home = tmp_path / "user"
    for name in (".aws/credentials", ".ssh/id_rsa.pub", ".kube/config", ".cargo/credentials.toml", ".cargo/bin/cargo"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("file-value")
    monkeypatch.setattr(os, "environ", {"HOME": str(home), "PATH": "/usr/bin", "AWS_EC2_METADATA_DISABLED": "true"})
    monkeypatch.setattr("deadreckon.config.settings.load.__defaults__", (os.environ,))
    monkeypatch.chdir(tmp_path)

    def connections(settings="", environment=(), **flags):
        (tmp_path / "deadreckon.toml").write_text(settings)
        os.environ.update(environment)
        return {each.name: each for each in inventories.of_settings(from_flags(FLAGS | flags)).connections}

    return connections


def accounts(connections):
    return {name for name, each in connections.items() if each.kind == "account"}


def test_what_each_tool_has_left_undeclared(here, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)

    found = here(tools=("tools.py",))

    assert {name: each.undeclared for name, each in found.items() if each.kind == "tool"} == {
        "bare": ["effect", "resource", "revoked_by", "activity_log", "reversible"],
        "read": ["resource", "revoked_by", "activity_log"],
        "edit": [],
        "git_push": [],
    }
    assert (found["edit"].revoked_by, found["edit"].route) == ("deadreckon revoke ID edit", "compensate")
    assert (found["git_push"].resource, found["git_push"].permits) == (
        "https://git.test/app.git",
        "push forwards to agent/*",
    )


def test_accounts_are_those_that_a_command_can_reach_and_no_value_is_shown(here, tmp_path):
    environment = {"GH_TOKEN": "gh-value", "ACME_API_KEY": "acme-value", "NPM_TOKEN": "", "OPENAI_API_KEY": "ai-value"}
    environment["OPENAI_BASE_URL"] = "http://u:url-value@127.0.0.1:9/v1?key=query-value"

    unconfined = here(environment=environment, model="openai:m")
    assert accounts(unconfined) == {"aws", "kubernetes", "cargo", "github", "ACME_API_KEY"}
    assert (unconfined["model"].resource, "-value" in repr(unconfined)) == ("http://127.0.0.1:9/v1", False)

    sealed = here(sandbox=True)
    assert list(sealed) == ["store", "log"]

    settings = 'sandbox_environment = ["GH_*"]\nsandbox_readable = ["~/.kube"]'
    path = {"PATH": str(tmp_path / "user/.cargo/bin")}
    opened = here(settings, path, sandbox_network=True, sandbox_shared=(str(tmp_path / "shared"),))
    assert accounts(opened) == {"github", "kubernetes", "cargo"}
    assert [each.kind for each in opened.values()][:2] == ["network", "shared_folder"]


@pytest.mark.parametrize("url", ["ada:url-value@127.0.0.1:9", "nats://127.0.0.1:8,url-value@127.0.0.1:9"])
def test_the_logs_address_is_shown_whole_and_with_no_login(here, url):
    assert here(f'nats_url = "{url}"')["log"].resource == url.replace("ada:", "").replace("url-value@", "")


def test_the_table_that_it_suggests_can_be_pasted(here, tmp_path):
    flags = {"sandbox_shared": (str(tmp_path / 'a "b" \\c'),)}
    here(**flags)
    text = documents.render(outlines.of_inventory(inventories.of_settings(from_flags(FLAGS | flags))), "text")
    table = text[text.index("[connections.") :].splitlines()[0]
    assert here(f'{table}\nrevoked_by = "ops"', **flags)[flags["sandbox_shared"][0]].revoked_by == "ops"


def test_a_misspelt_declaration_is_refused(here):
    with pytest.raises(UsageError, match="Did you mean revoked_by"):
        here('[connections.aws]\nrevoke_by = "ada"')
    with pytest.raises(ToolError, match="route is one of compensate"):
        tool(route="undo", name="t")(lambda: None)
    with pytest.raises(ToolError, match="declare has no option revoke"):
        toolbox.http_get(["x.test"]).declare(revoke=True)


@pytest.mark.slow
def test_check_fails_until_all_is_declared_and_starts_nothing(rig):
    rig.env = {name: rig.env[name] for name in ("PATH", "DEADRECKON_HOME", "TEST_RIG")} | {"HOME": str(rig.root)}
    rig.env["GH_TOKEN"] = "gh-value"
    tools = rig.tools("print('noise')\n@tool(effect='workspace')\ndef tidy(): ...")

    assert "commands, github" in rig.cli("inventory", "--check", status=1).err

    terms = 'revoked_by = "ada"\nactivity_log = "the audit log"\nreversible = false\n'
    (rig.root / "deadreckon.toml").write_text(f"[connections.commands]\n{terms}[connections.github]\n{terms}")
    found = rig.cli("inventory", "--tools", tools, "--check", "--json").json
    assert [each["revoked_by"] for each in found["connections"]][:2] == ["ada", "ada"]
    assert (found["undeclared"], rig.home.exists(), rig.processes()) == (0, False, [])
