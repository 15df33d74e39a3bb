"""`report` and `inventory` of a task, held against the services' own records."""

import json
import os
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt

from deadreckon import Call, Rejected, tool, toolbox
from deadreckon.cli.report_commands import show_document
from deadreckon.client import history, inventories, reports
from deadreckon.client.control import ControlClient
from deadreckon.errors import Denied, NotFound, Refused
from deadreckon.log.masking import Mask
from deadreckon.projections.views import documents, outlines
from deadreckon.projections.views.documents import Bullet, Document, Line, Section
from deadreckon.runtime.context import Context
from deadreckon.schemas.values import Sandbox
from deadreckon.toolbox.sql import KEYS_TABLE
from support import programs
from support.bench import simulated
from support.mailbox import mail_server
from support.remote import Remote
from support.rig import eventually
from support.scripts import DONE, shell, use, write
from support.trees import contents, wipe

SCRIPT = [
    write("notes.txt", "new"),
    write("made.txt", "made"),
    use("write_shared_file", path="rota.txt", content="bo"),
    use("sql_write", statement="raise", parameters=[9]),
    use("send_mail", to=["b@x.test"], subject="Prices", body="They rose."),
    DONE,
]
STATEMENTS = {"raise": "UPDATE prices SET price = ?"}


@pytest.fixture(autouse=True)
def no_accounts(monkeypatch, tmp_path):
    for name in os.environ.keys() - {"PATH", "LANG", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))


@pytest.fixture
def outside(tmp_path):
    shared, database = tmp_path / "shared", tmp_path / "prices.db"
    shared.mkdir()
    (shared / "rota.txt").write_text("ada")

    def query(text):
        with closing(sqlite3.connect(database)) as connection, connection:
            return [value for (value,) in connection.execute(text)]

    for statement in (KEYS_TABLE, "CREATE TABLE prices AS SELECT 5 AS price"):
        query(statement)
    with mail_server() as mailbox:

        def changed():
            """The tools whose service, by its own record, is not as it began."""
            records = {
                "write_shared_file": (shared / "rota.txt").read_text() != "ada",
                "sql_write": query("SELECT price FROM prices") != [5],
                "send_mail": mailbox.mails,
            }
            return {name for name, differs in records.items() if differs}

        tools = (
            toolbox.write_shared_file(shared),
            toolbox.sql_write(lambda: sqlite3.connect(database), STATEMENTS).declare(
                resource="prices", reversible=True
            ),
            toolbox.send_mail("127.0.0.1", "agent@x.test", ["*@x.test"], port=mailbox.port, security="none"),
        )
        yield SimpleNamespace(
            shared=shared, database=database, query=query, mailbox=mailbox, changed=changed, tools=tools
        )


async def report_of(bench, task="t"):
    return await reports.report(ControlClient(bench.user.context), task)


def remaining(report):
    return {change.tool for change in report.changes if change.remains}


def paths(reset):
    return {path.path: path.outcome for path in reset.paths}


def types_at(bench, events):
    return [bench.types()[n - 1] for n in events]


def differences(before, after):
    outcomes = {name: "reverted" if name in before else "returned" for name in after if before.get(name) != after[name]}
    return outcomes | dict.fromkeys(before.keys() - after.keys(), "removed")


async def rewind(bench, to):
    await bench.until(lambda task: task.leases.current is None)
    await bench.command("rewind", to=to)


async def files_back(bench):
    await bench.start_worker()
    await bench.until(lambda task: task.files.choice is None and not task.leases.recovery_wanted)


@pytest.mark.parametrize("reset", ["wipe", "stop", "rewind"])
@simulated
async def test_report_and_inventory_agree_with_the_services_after_a_reset(bench, outside, reset):
    (bench.workspace / "notes.txt").write_text("old")
    assert await bench.run(SCRIPT, *outside.tools, workspace=True) == "completed"
    before = {} if reset == "wipe" else contents(bench.workspace)
    if reset == "wipe":
        wipe(bench.workspace)
        await bench.restart()
        await bench.until(lambda task: not task.leases.recovery_wanted)
    elif reset == "stop":
        await bench.command("stop", scope="all")
        assert (await report_of(bench)).access[0].state == "ending"
        bench.worker.kill()
        await bench.until(lambda task: task.leases.current is None)
    else:
        bench.worker.kill()
        await rewind(bench, bench.types().index("model_replied"))
        waiting = await report_of(bench)
        assert (paths(waiting.files[0]), waiting.needs[0].kind) == ({}, "files")
        await files_back(bench)

    report = await report_of(bench)
    inventory = await inventories.of_task(ControlClient(bench.user.context), "t")

    returned = differences(before, contents(bench.workspace))
    assert len(returned) == (0 if reset == "stop" else 2)
    assert [paths(each) for each in report.files] == ([returned] if returned else [])
    if reset == "rewind":
        saved = int(report.files[0].saved.split()[4])
        assert contents(await bench.export(bench.task.files.snapshots[saved].snapshot)) == before
        assert types_at(bench, report.files[0].events)[1:] == ["task_rewound", "workspace_saved", "workspace_recovered"]
    assert remaining(report) == outside.changed() == {"write_shared_file", "sql_write", "send_mail"}
    file, record, mail = report.changes
    assert [each.route for each in report.changes] == ["restore_separately", "restore_separately", "send_correction"]
    assert [each.commands for each in report.changes] == [["deadreckon undo t op-3"], [], []]
    assert [json.loads(mail.receipt)["message_id"]] == [sent["Message-ID"] for sent in outside.mailbox.mails]
    claims = [bench.events()[each.events[0] - 1].body.op for each in (file, record)]
    keys = [bench.task.ledger.operations[op].key for op in claims]
    assert [path.parent.name for path in outside.shared.glob(".deadreckon/*/begun")] == keys[:1]
    assert outside.query("SELECT op_key FROM deadreckon_keys") == keys[1:]
    assert [each.state for each in report.access] == ["withdrawn" if reset == "stop" else "open", *["open"] * 4]
    expected = {"wipe": [], "stop": ["changes", "access"], "rewind": ["changes"]}
    assert [need.kind for need in report.needs] == expected[reset]
    tools = {each.resource: (each.used, each.reversible) for each in inventory.connections if each.kind == "tool"}
    assert tools == {
        str(outside.shared): ({"op-3": "confirmed"}, True),
        "prices": ({"op-4": "confirmed"}, True),
        f"smtp://127.0.0.1:{outside.mailbox.port}": ({"op-5": "confirmed"}, False),
    }
    assert [each.name for each in inventory.connections if each.undeclared] == ["commands"]

    await bench.command("undo", op="op-3")
    await bench.start_worker()
    await bench.until(lambda task: task.ledger.operations["op-3"].undone_by)

    assert remaining(await report_of(bench)) == outside.changed() == {"sql_write", "send_mail"}


@simulated
async def test_an_undo_that_the_service_refuses_leaves_the_change_standing(bench, outside):
    await bench.run([SCRIPT[2], DONE], *outside.tools)
    (outside.shared / "rota.txt").write_text("someone else's")
    await bench.command("undo", op="op-1")
    await bench.rest()

    (change,) = (await report_of(bench)).changes
    assert (change.standing, change.commands) == ("stands", ["deadreckon undo t op-1"])
    assert "op-2, is failed: rota.txt has changed since" in change.text


@simulated
async def test_a_change_that_was_undone_by_hand_no_longer_remains_unless_it_is_irreversible(bench, outside):
    await bench.run(SCRIPT, *outside.tools, workspace=True)
    await bench.command("stop", scope="all")
    (outside.shared / "rota.txt").write_text("ada")
    outside.query("UPDATE prices SET price = 5")
    for op in ("op-3", "op-4", "op-5"):
        assert (await bench.command("undo_by_hand", op=op, note="put it back")).changed

    report = await report_of(bench)
    assert remaining(report) == outside.changed() == {"send_mail"}
    assert "by tester's word: put it back" in report.changes[0].text
    assert types_at(bench, report.changes[0].events)[-1] == "undone_by_hand"
    assert report.needs[0].text.startswith("The stop did not reverse op-5 (send_mail).")
    assert not (await bench.command("undo_by_hand", op="op-3", note="again")).changed
    with pytest.raises(Refused, match="undone by hand"):
        await bench.command("undo", op="op-3")
    with pytest.raises(Refused, match="changed nothing outside"):
        await bench.command("undo_by_hand", op="op-1", note="deleted it")


@simulated
async def test_an_undo_by_hand_needs_an_approver_and_a_confirmed_action_and_lets_it_be_done_anew(bench):
    remote = Remote(bench, "500 after")
    bench.config.write_text('[policy]\napprovers = ["tester"]')
    await bench.run([use("send"), DONE, use("send"), DONE], remote.tool())
    with pytest.raises(Refused, match="is unknown"):
        await bench.command("undo_by_hand", op="op-1", note="refunded")
    await bench.command("resolve", op="op-1", verdict="happened", note="looked")
    await bench.rest()
    with pytest.raises(Refused, match="intruder"):
        await bench.command("undo_by_hand", actor="intruder", op="op-1", note="refunded")

    await bench.command("undo_by_hand", op="op-1", note="refunded")
    assert await bench.rest() == "completed"
    assert await bench.sql("SELECT undone_by FROM operations") == [["hand"]]
    await bench.command("send", text="pay again")
    await bench.rest()
    assert (remote.effects, remote.undone) == (["pay", "pay"], [])
    assert "tester undid op-1 (send) by hand: refunded" in bench.heard()


@simulated
async def test_unknowns_refusals_and_verdicts(bench):
    remote = Remote(bench, "401", "500 after", "500 before")
    await bench.run([use("send", text=text) for text in "abc"] + [DONE], remote.tool())

    report = await report_of(bench)
    assert [(each.op, each.standing, each.commands) for each in report.changes] == [("op-2", "unknown", [])]
    assert [(need.kind, need.op) for need in report.needs] == [("unknown", "op-2")]
    assert types_at(bench, report.changes[0].events)[:2] == ["attempt_started", "operation_unknown"]

    await bench.command("resolve", op="op-2", verdict="unknown", note="cannot tell")
    await bench.rest()
    await bench.command("resolve", op="op-3", verdict="not-happened", note="looked")
    await bench.rest()

    report = await report_of(bench)
    assert [(each.standing, each.remains) for each in report.changes] == [("unknown", True), ("ruled_out", False)]
    assert ([(need.kind, need.op) for need in report.needs], remote.effects) == ([("doubt", "op-2")], ["b"])


@simulated
async def test_one_undo_does_not_clear_a_duplicate(bench):
    remote = Remote(bench, "duplicate delivery")
    await bench.run([use("send"), DONE], remote.tool("lookup"))
    await bench.command("undo", op="op-1")
    await bench.rest()

    report = await report_of(bench)
    (change,) = report.changes
    assert (remote.effects.count("pay"), len(remote.undone)) == (2, 1)
    assert (change.duplicates, change.remains, change.route, change.commands) == (1, True, "compensate", [])
    assert [need.kind for need in report.needs] == ["duplicate"]
    assert [each.op for each in history.still_standing(bench.task, 1)] == ["op-1"]

    await bench.command("undo_by_hand", op="op-1", note="refunded the other")
    report = await report_of(bench)
    assert (remaining(report), report.needs) == (set(), [])


@simulated
async def test_a_rollback_names_what_it_took_away_and_a_command_with_no_gateway_is_never_called_harmless(bench):
    await bench.submit([write("half", "x"), shell("true"), DONE], workspace=True, gateway=False)
    await bench.start_worker()
    bench.kill_at("before", "operation_confirmed")
    await bench.death()
    await bench.restart(files="restore")

    report = await report_of(bench)
    (reset,) = report.files
    assert (paths(reset), reset.not_returned) == ({"half": "removed"}, [])
    assert [(each.op, each.standing, each.remains) for each in report.changes] == [("op-2", "unrecorded", True)]
    assert "outside the sandbox" in documents.render(outlines.of_report(report), "text")


@simulated
async def test_what_did_not_return_and_a_store_that_cannot_be_read(bench, monkeypatch):
    (bench.workspace / "big.log").write_text("excluded")
    await bench.run([write("a", "1"), DONE], workspace=True, exclude=("*.log",))
    (bench.workspace / "big.log").unlink()
    (bench.workspace / "a").write_text("2")
    await bench.restart(files="restore")
    await bench.until(lambda task: not task.leases.recovery_wanted)

    (reset,) = (await report_of(bench)).files
    assert paths(reset) == differences({"a": "2"}, contents(bench.workspace))
    assert reset.not_returned == ["big.log (excluded)"]

    async def refuse(*_):
        raise Denied("no right to read it")

    monkeypatch.setattr(Context, "with_repository", refuse)
    report = await report_of(bench)
    assert paths(report.files[0]) == {"a": "reverted"}
    assert "no right to read it" in report.caveats[0]


@simulated
async def test_a_secret_needs_rotating_if_it_went_out_or_was_printed_even_deep_in_a_large_value(bench):
    @tool(effect="none")
    async def dump():
        return "x" * 40_000 + "printed-value" + "x" * 40_000

    script = [use("send", text="sent-value"), use("dump"), use("no_such_tool", text="unsent-value"), DONE]
    await bench.submit(script, Remote(bench).tool(), dump)
    worker = await bench.start_worker()
    worker.context.log.mask = Mask({"SENT": "sent-value", "PRINTED": "printed-value", "UNSENT": "unsent-value"})
    await bench.rest()

    report = await report_of(bench)
    exposed = {each.resource: each for each in report.changes if each.route == "rotate_secret"}
    assert list(exposed) == ["secret SENT", "secret PRINTED"]
    assert "the arguments of op-1" in exposed["secret SENT"].text
    assert types_at(bench, exposed["secret PRINTED"].events) == ["operation_confirmed"]
    assert [need.kind for need in report.needs] == ["secret", "secret"]


@pytest.mark.parametrize("honoured", [True, False])
@simulated
async def test_a_revoke_counts_only_while_no_later_call_succeeds(bench, honoured):
    revoked = []

    @tool(effect="external", resource="payments")
    async def pay():
        if revoked and honoured:
            raise Rejected("401")

    @pay.revoke
    async def revoke(call: Call):
        revoked.append(call.key)

    await bench.run([DONE, use("pay"), DONE], pay)
    await bench.command("stop", scope="all")
    assert (await report_of(bench)).needs[0].commands == ["deadreckon revoke t pay"]
    await bench.command("revoke", tool="pay")
    await bench.until(lambda task: revoked and not task.ledger.open)
    assert (await report_of(bench)).access[1].state == "withdrawn"
    with pytest.raises(Refused, match="op-1 is a revoke"):
        await bench.command("undo", op="op-1")
    await bench.command("send", text="pay")
    await bench.rest()

    store, payments = (await report_of(bench)).access
    assert (store.state, types_at(bench, store.events)) == ("open", ["stop_requested", "message_sent"])
    assert payments.state == ("withdrawn" if honoured else "open")


@simulated
async def test_a_rewind_asks_only_about_what_came_after_its_point_and_a_tool_that_has_gone_is_still_listed(bench):
    remote = Remote(bench)
    await bench.run([use("send", text="a"), use("send", text="b"), DONE], remote.tool(resource="payments"))
    bench.worker.kill()
    await rewind(bench, bench.types().index("operation_confirmed") + 1)

    report = await report_of(bench)
    assert [(need.kind, need.commands) for need in report.needs] == [
        ("unattended", ["deadreckon resume t", "deadreckon stop t"]),
        ("changes", ["deadreckon undo t op-2"]),
    ]
    assert (len(report.changes), report.files[0].kind) == (2, "rewound")

    bench.deploy(remote.tool(name="other"))
    await files_back(bench)
    listed = {
        each.name: each for each in (await inventories.of_task(ControlClient(bench.user.context), "t")).connections
    }
    assert (listed["send"].resource, len(listed["send"].used), listed["other"].used) == ("payments", 2, {})
    assert [(each.resource, each.commands) for each in (await report_of(bench)).changes] == [("payments", [])] * 2
    with pytest.raises(NotFound):
        await report_of(bench, "nobody")


@pytest.mark.slow
@pytest.mark.parametrize("pooled", [False, True])
@simulated
async def test_what_a_sandboxed_command_wrote_to_a_shared_folder_is_listed(bench, outside, pooled):
    programs.program("bwrap", "bubblewrap")
    script, shared = [shell(f"printf bo > {outside.shared}/rota.txt"), DONE], (str(outside.shared),)
    if pooled:
        await bench.submit(script, workspace=True, pool="p")
        await bench.join_pool("a", sandbox=True, sandbox_shared=shared)
        await bench.rest()
    else:
        await bench.run(script, workspace=True, sandbox=Sandbox(shared=shared))

    (change,) = (await report_of(bench)).changes
    reached = (await inventories.of_task(ControlClient(bench.user.context), "t")).connections[0]

    assert (outside.changed(), change.remains, reached.used) == ({"write_shared_file"}, True, {"op-1": "confirmed"})
    expected = (None, None, "commands") if pooled else (shared[0], "restore_separately", "shared_folder")
    assert (change.resource, change.route, reached.kind) == expected


@pytest.mark.slow
def test_a_job_is_open_access_until_it_has_been_stopped(rig):
    rig.cli(*rig.task([use("start_job", command="sleep 802"), DONE], tools=None))

    def job():
        return rig.cli("report", "t", "--json").json["access"][-1]["state"], bool(rig.running("sleep", "802"))

    eventually(lambda: rig.running("sleep", "802"))
    assert job() == ("open", True)
    rig.cli("stop", "t", "--all")
    assert job() == ("withdrawn", False)


HOSTILE = [
    "<script>alert(1)</script> &lt; <https://x.test>",
    "![i](https://x.test/i.png) [a][b] **b** _i_ __b__ snake_case ~~s~~ a|b \\",
    "`",
    "`` x ``` `",
    "# h",
    "- item",
    "+ item",
    "12. item",
    "1) item",
    "---",
    "> quote",
    "[a]: https://x.test",
]


@pytest.mark.parametrize("text", HOSTILE)
def test_text_stays_text_in_markdown(text):
    document = Document(text, [text], [Section("S", [Bullet(text, [Line(text), Line(code=text)])])])

    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(documents.render(document, "markdown"))

    inline = [[(child.type, child.content) for child in token.children] for token in tokens if token.children]
    plain = [("text", text)]
    assert inline == [plain, plain, [("text", "S")], plain, plain, [("code_inline", text)]]
    assert [token.tag for token in tokens if token.nesting == 1 and token.tag != "p"] == [
        "h1",
        "h2",
        "ul",
        "li",
        "ul",
        "li",
        "li",
    ]


@pytest.mark.parametrize("form", ["text", "markdown", "json"])
def test_text_can_neither_steer_a_terminal_nor_forge_a_line(form, capsys):
    text = "a\x1b[2J\x9b\r\u202e\nWhat still needs a person?"

    show_document([text], Document(text, [text], [Section("S", [Bullet(text, [Line(text, text)])])]), form)

    printed = capsys.readouterr().out
    assert all(line.isprintable() and not line.startswith("What") for line in printed.split("\n"))
    assert json.loads(printed) == [text] if form == "json" else printed.count("x1b") == 5


@pytest.mark.slow
def test_the_commands_through_a_wipe_a_fork_a_rewind_a_stop_and_an_erasure(rig, outside):
    rig.env |= {"DEADRECKON_SECRETS": "PRICE_KEY", "PRICE_KEY": "not-for-the-log"}
    tools = rig.tools(
        "import sqlite3\nfrom deadreckon import toolbox\n"
        f"file = toolbox.write_shared_file({str(outside.shared)!r})\n"
        f"record = toolbox.sql_write(lambda: sqlite3.connect({str(outside.database)!r}), {STATEMENTS})\n"
        f"mail = toolbox.send_mail('127.0.0.1', 'a@x.test', ['*'], port={outside.mailbox.port}, security='none')"
    )
    (rig.workspace / "notes.txt").write_text("old")
    rig.cli(*rig.task([*SCRIPT[:-1], shell("echo $PRICE_KEY"), DONE], tools=tools))
    start = [event["type"] for event in rig.events()].index("model_replied")
    wipe(rig.workspace)
    rig.cli("resume", "t")
    restored = contents(rig.workspace)
    rig.cli("fork", "t", "--at", start, "--id", "f")
    rig.cli("rewind", "t", "--to", start)
    rig.cli("stop", "t", "--all")

    def standing(report):
        return {each["tool"] for each in report["changes"] if each["standing"] == "stands"}

    report, fork = (rig.cli("report", task, "--json").json for task in ("t", "f"))
    assert [{path["path"]: path["outcome"] for path in each["paths"]} for each in report["files"]] == [
        differences({}, restored),
        differences(restored, contents(rig.workspace)),
    ]
    assert standing(report) == standing(fork) == outside.changed()
    assert fork["changes"][0]["commands"] == ["deadreckon undo t op-3"]
    text, markdown = rig.cli("report", "t").out, rig.cli("report", "t", "--markdown").out
    inventory = rig.cli("inventory", "t", "--check", status=1).out
    assert ("EXPOSED: secret PRICE_KEY" in text, "## Which files returned?" in markdown) == (True, True)
    assert "sql_write lacks resource, reversible" in inventory
    assert "not-for-the-log" not in text + markdown + inventory

    rig.cli("undo", "t", "op-3")
    rig.cli("resume", "t", status=1)
    assert standing(rig.cli("report", "f", "--json").json) == outside.changed() == {"sql_write", "send_mail"}

    rig.cli("erase", "t", "--note", "done")
    assert "and that reversed none" in rig.cli("report", "t").out
    assert "the record of t, its owner, is gone" in rig.cli("report", "f").out
