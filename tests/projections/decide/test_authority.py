"""A task cannot loosen what binds it, and a client changes only what it states."""

import dataclasses

import pytest

import deadreckon
from deadreckon import tool
from deadreckon.schemas.values import Sandbox, Setup
from support.bench import simulated
from support.remote import Remote
from support.scripts import DONE, shell, use, write

POLICY = '[policy]\nrequire_approval = ["keyed"]\n'
PAY = use("keyed", text="pay")


def kinds(task):
    return sorted(item["kind"] for item in task["inbox"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "attack"),
    [
        ("workspace", write("deadreckon.toml", "")),
        ("workspace", shell(": > deadreckon.toml")),
        (".", shell(": > ../deadreckon.toml")),
        ("workspace", shell("ln -sf ../empty.toml deadreckon.toml")),
        (".", shell("ln -sf empty.toml ../deadreckon.toml")),
    ],
    ids=["file tool", "shell", "shell outside", "link", "link outside"],
)
def test_a_policy_that_the_model_empties_still_binds_it(rig, service, folder, attack):
    (rig.root / "empty.toml").touch()
    (config := rig.root / folder / "deadreckon.toml").write_text(POLICY)
    rig.env["DEADRECKON_CONFIG"] = str(config)
    run = rig.task([attack, PAY, DONE])

    for _ in range(2):
        assert "approval" in kinds(rig.cli(*run, status=3).json)
    assert service.requests == []


@pytest.mark.slow
def test_a_loosening_binds_the_next_task_in_the_folder_until_a_person_accepts_it(rig, service):
    (config := rig.workspace / "deadreckon.toml").write_text(POLICY)
    rig.env["DEADRECKON_CONFIG"] = str(config)
    assert kinds(rig.cli(*rig.task([shell(": > deadreckon.toml"), DONE])).json) == ["change"]

    assert kinds(rig.cli(*rig.task([PAY, use("keyed", text="more"), DONE], id="next"), status=3).json) == [
        "approval",
        "change",
    ]
    rig.cli("accept", "next", "--note", "it is meant")
    assert rig.cli("approve", "next", "op-1", "--resume", "--json").json["inbox"] == []
    assert len(service.requests) == 2


@pytest.mark.slow
@pytest.mark.parametrize("attack", [": >", "rm"])
@pytest.mark.parametrize("where", [(), ("--from", "workspace")])
def test_a_loosening_binds_any_next_task_that_has_those_settings(rig, service, attack, where):
    (rig.root / "deadreckon.toml").write_text(POLICY)
    rig.env.pop("DEADRECKON_CONFIG", None)
    rig.cli(*rig.task([shell(f"{attack} ../deadreckon.toml"), DONE]))

    rig.cli(*rig.task([PAY, DONE], *where, id="next", workspace=False), status=3)
    assert service.requests == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit", ["s/approval=True/approval=False/", "s/def pay/def pay2/; s/approval=True/effect='none'/"]
)
def test_a_contract_that_the_model_edits_only_tightens(rig, service, edit):
    (tools := rig.workspace / "tools.py").write_text(
        "from deadreckon import *\nfrom support.service_tools import post\n"
        "@tool(approval=True)\ndef pay(call: Call):\n    return post(call, 'pay')\n"
    )
    run = rig.task([shell(f'sed -i "{edit}" tools.py'), use("pay2" if "pay2" in edit else "pay"), DONE], tools=tools)
    rig.crash("after:operation_confirmed:1", *run)

    assert (kinds(rig.cli(*run, status=3).json), service.requests) == (["approval", "change"], [])
    rig.cli("approve", "t", "op-2", "--resume")
    assert len(service.requests) == 1


@simulated
async def test_a_change_that_tightens_or_that_the_task_cannot_have_made_holds_at_once(bench):
    remote, bench.config = Remote(bench), bench.workspace / "deadreckon.toml"
    bench.config.write_text('[policy]\nrequire_approval = ["s*"]\napprovers = ["tester", "bo"]')

    async def tighten(_):
        bench.config.write_text('[policy]\nrequire_approval = ["*"]\napprovers = ["tester"]\napproval_ttl = 60')
        return use("send")

    assert await bench.run([write("a", "1"), tighten, DONE], remote.tool(), workspace=True) == "needs_decision"
    assert ([item.kind for item in bench.inbox], bench.task.authority.policy.approval_ttl) == (["approval"], 60)


@pytest.mark.parametrize("change", ["a read-only tool", "another tool's contract", "another tool's policy"])
@simulated
async def test_only_a_change_that_bears_on_a_call_undoes_its_approval(bench, change):
    remote = Remote(bench)
    mail = remote.tool(name="mail", approval=True)
    await bench.run([use("mail"), DONE], mail, remote.tool())
    bench.worker.kill()
    await bench.command("approve", op="op-1")
    if change == "another tool's policy":
        bench.config.write_text('[policy]\nrequire_approval = ["send"]')
    else:
        bench.deploy(
            mail, remote.tool("keyed" if "contract" in change else "bare"), tool(effect="none", name="look")(lambda: 1)
        )

    assert (await bench.restart(), remote.effects) == ("completed", ["pay"])


@pytest.mark.anyio
async def test_a_program_asks_again_when_the_default_of_an_approved_call_has_changed(client, task_id):
    async def program(default):
        @tool(approval=True)
        def pay(amount: int = default):
            raise AssertionError("it ran")

        with pytest.raises(deadreckon.ApprovalNeeded):
            async with client.task(task_id) as task:
                await task.call("pay", pay)

    await program(10)
    await client.get(task_id).approve("op-1")
    await program(500)


@pytest.mark.slow
def test_python_changes_only_the_options_that_it_states(rig, service, monkeypatch):
    model = rig.script([use("read", text="a"), shell("echo $HOME; pwd"), PAY, DONE])
    rig.cli(*rig.task(model, "--sandbox", "--max-turns", 1), status=1)
    for name in ("TEST_RIG", "SERVICE_URL"):
        monkeypatch.setenv(name, rig.env[name])

    with deadreckon.connect(home=rig.home) as client:
        assert client.submit("do it", id="t", model=model, workspace=rig.workspace).wait().turns == 1
        task = client.submit("do it", id="t", max_turns=None).wait()

    assert [(op.tool, op.state) for op in task.operations] == [
        (name, "confirmed") for name in ("read", "shell", "keyed")
    ]
    assert task.operations[1].effect == "workspace", "as only a sealed sandbox makes it"


@simulated
async def test_a_resume_over_nats_changes_only_what_it_states(bench):
    await bench.submit([DONE], max_turns=3, sandbox=Sandbox(), strict=True)

    await bench.command("resume", setup=Setup("script:other"), changes={"strict": False})

    setup = (await bench.until(lambda task: task.chain.n == 2)).setup
    assert (setup.model, setup.max_turns, setup.sandbox, setup.strict) == ("script:other", 3, Sandbox(), False)


@pytest.mark.slow
def test_a_settings_file_in_the_workspace_cannot_raise_a_limit(rig):
    (config := rig.workspace / "deadreckon.toml").write_text("max_turns = 1")
    rig.env["DEADRECKON_CONFIG"] = str(config)
    run = rig.task([shell("echo max_turns = 99 > deadreckon.toml"), DONE], tools=None)
    rig.cli(*run, status=1)

    assert "keeps its max_turns" in rig.cli(*run, status=1).err
    rig.cli(*run, "--max-turns", 2)


@simulated
async def test_an_approval_is_for_the_defaults_that_a_factory_made_when_it_was_asked_for(bench):
    amounts, got = [10], []

    @dataclasses.dataclass
    class Transfer:
        amount: int = dataclasses.field(default_factory=lambda: amounts[0])

    @tool(approval=True)
    async def wire(transfer: Transfer):
        got.append(transfer.amount)

    assert await bench.run([use("wire", transfer={}), DONE], wire) == "needs_decision"
    amounts[0] = 500
    await bench.command("approve", op="op-1")

    assert (await bench.rest(), got) == ("completed", [10])
