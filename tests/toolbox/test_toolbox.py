"""The ready-made tools, under the real services, against real servers on loopback (GitHub is a stand-in)."""

import sqlite3
import subprocess
import threading
from contextlib import closing

import pytest

from deadreckon import Call, Rejected, Uncertain, toolbox
from deadreckon.errors import ToolError
from deadreckon.toolbox.sql import KEYS_TABLE
from support import programs
from support.bench import simulated
from support.github import GitHub
from support.http_server import Server
from support.mailbox import mail_server
from support.ports import free_ports
from support.rig import eventually
from support.scripts import DONE, use
from support.service import Service
from support.trees import git, walk


@pytest.fixture(autouse=True)
def stay_on_loopback(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


async def crash_and_recover(bench, tool, arguments, point=("before", "operation_confirmed")):
    await bench.submit([use(tool.name, **arguments), DONE], tool, workspace=True)
    await bench.start_worker()
    bench.kill_at(*point)
    await bench.death()
    return await bench.restart()


async def undo(bench):
    await bench.command("undo", op="op-1")
    await bench.rest()
    return bench.ledger[-1][1]


def host(server):
    return server.url.removeprefix("http://")


@pytest.mark.parametrize("route", ["key", "lookup", "none"])
@simulated
async def test_http_when_the_server_commits_and_drops_the_connection(bench, route):
    with Service() as service:
        service.hold("pay", "after").open()
        options = {
            "key": {"key_ttl": 3600},
            "lookup": {
                "lookup_url": service.url + "/?marker=m",
                "receipts": lambda page, key: [e for e in page if e["key"] == key],
            },
            "none": {},
        }[route]
        send = toolbox.http_send([host(service)], **options)

        status = await bench.run([use("http_send", url=service.url, body={"text": "pay", "marker": "m"}), DONE], send)

    assert status == ("needs_decision" if route == "none" else "completed")
    assert (service.texts(), len(service.requests)) == (["pay"], 2 if route == "key" else 1)


class Echo(Server):
    def handle(self, exchange):
        self.seen = [*getattr(self, "seen", []), exchange.headers["Idempotency-Key"]]
        exchange.reply({}, int(exchange.path[1:]), {"Retry-After": "3", "Location": "/200"})


@pytest.mark.parametrize(
    ("status", "kind"),
    [(400, Rejected), (429, Rejected), (409, Uncertain), (303, Uncertain), (500, Uncertain), (503, Uncertain)],
)
def test_http_makes_one_request_and_knows_what_its_answer_proves(status, kind):
    with Echo() as server, pytest.raises(kind) as raised:
        toolbox.http_send([host(server)], quote_key=True)(Call("k"), f"{server.url}/{status}")

    assert (raised.value.retry_after, server.seen) == (3, ['"k"'])


def test_http_keeps_to_its_allow_list():
    with Echo() as allowed, Echo() as other:
        get, send = toolbox.http_get([host(allowed)]), toolbox.http_send([host(allowed)])
        assert get(f"{allowed.url}/200")["status"] == 200
        for url in (
            f"{other.url}/200",
            f"http://{host(allowed)}@{host(other)}/200",
            f"ftp://{host(allowed)}/",
            "/200",
            "http://[/",
        ):
            for attempt in (get, lambda url: send(Call("k"), url)):
                with pytest.raises(Rejected):
                    attempt(url)
        assert not hasattr(other, "seen")
    with pytest.raises(ToolError, match="not allowed"):
        toolbox.http_send([host(allowed)], lookup_url=other.url + "/{key}")


def test_a_token_from_a_file_works_and_a_broken_one_is_refused_unquoted():
    with GitHub() as github:
        assert toolbox.github_issue("o/r", "token\n", api=github.url)(Call("k"), "title")["number"] == 1
    with pytest.raises(ToolError, match="Authorization must be one line") as raised:
        toolbox.http_send(["127.0.0.1"], headers={"Authorization": "hunter\n2"})
    assert "hunter" not in str(raised.value)


def test_a_connection_that_was_never_made_is_rejected(closed_port, tmp_path):
    address, call = f"127.0.0.1:{closed_port}", Call("k", workspace=tmp_path)
    git(tmp_path, "init", "-q")
    git(tmp_path, "commit", "-q", "--allow-empty", "-m", "one")
    (tmp_path / "f").write_text("x")
    s3 = {
        "endpoint_url": f"http://{address}",
        "aws_access_key_id": "a",
        "aws_secret_access_key": "b",
        "region_name": "r",
    }
    for tool, arguments in (
        (toolbox.http_send([address]), [f"http://{address}/"]),
        (toolbox.github_issue("o/r", "token", api=f"http://{address}"), ["title"]),
        (toolbox.send_mail("127.0.0.1", "a@x.test", ["*"], port=closed_port), [["b@x.test"], "s", "b"]),
        (toolbox.git_push(f"git://{address}/r", ["*"]), ["main", git(tmp_path, "rev-parse", "HEAD").strip()]),
        (toolbox.s3_put("bucket", **s3), ["f", "f"]),
        (toolbox.sql_write(lambda: sqlite3.connect(tmp_path / "no/db"), {"s": "SELECT 1"}), ["s", []]),
        (toolbox.write_shared_file(tmp_path / "unmounted"), ["f", "x"]),
    ):
        with pytest.raises(Rejected) as raised:
            tool(call, *arguments)
        assert raised.value.retry_after == 0


@simulated
async def test_l9_a_github_issue_is_found_closed_on_the_second_page_after_a_503(bench):
    with GitHub() as github:
        for body in ("someone else's", None, "<!-- deadreckon:another -->"):
            github.add("issues", body=body)
        github.faults = ["drop", 503]
        github_issue = toolbox.github_issue("o/r", "token", api=github.url, settle_within=5)
        await bench.submit([use("github_issue", title="Red", body="b"), DONE], github_issue)
        await bench.start_worker()
        await bench.until(lambda task: task.ledger.operations and task.ledger.operations["op-1"].lookups)
        github.items[3]["state"] = "closed"

        assert await bench.rest() == "completed"
        assert (len(github.items), github.pages[:2], bench.task.ledger.operations["op-1"].receipt.value["number"]) == (
            4,
            [1, 2],
            4,
        )
        assert (await undo(bench), github.items[3]["state_reason"]) == ("confirmed", "not_planned")


@simulated
async def test_a_github_comment_is_not_confused_with_a_reply_that_quotes_it(bench):
    with GitHub() as github:
        comment = toolbox.github_comment("o/r", "token", api=github.url)
        assert await crash_and_recover(bench, comment, {"number": 7, "body": "hello"}) == "completed"
        (ours,) = github.items
        github.add(ours["path"], body="\n".join(f"> {line}" for line in ours["body"].splitlines()))

        assert len(comment.lookup_signature.function(Call(bench.task.ledger.operations["op-1"].key), 7)) == 1
        assert (await undo(bench), ours["path"]) == ("confirmed", None)


@pytest.fixture
def mail():
    with mail_server() as mailbox:
        yield mailbox, toolbox.send_mail("127.0.0.1", "agent@x.test", ["*@x.test"], port=mailbox.port, security="none")


@simulated
async def test_a_mail_whose_250_is_lost_waits_for_a_person(bench, mail):
    mailbox, send = mail
    mailbox.drops = True

    assert (
        await bench.run([use("send_mail", to=["b@x.test"], subject="Grüße", body=".\né"), DONE], send)
        == "needs_decision"
    )
    (sent,) = mailbox.mails
    assert (sent["Subject"], sent.get_content().split()) == ("Grüße", [".", "é"])
    assert bench.task.ledger.operations["op-1"].key in sent["Message-ID"]


def test_mail_goes_to_all_or_to_none(mail):
    mailbox, send = mail
    for to, subject in (
        (["b@x.test", "nobody@x.test"], "s"),
        (["b@elsewhere.test"], "s"),
        (["b@elsewhere.test, b@x.test"], "s"),
        (["b@x.test"], "s\r\nBcc: c@x.test"),
        (["b@x.test"], "spam"),
        ([], "s"),
    ):
        with pytest.raises(Rejected):
            send(Call("k"), to, subject, "body")
    assert mailbox.mails == []
    assert send(Call("k"), ["b@x.test"], "s", "body")["server"] == "queued"


def test_a_sender_that_smtp_cannot_carry_leaves_no_doubt(mail):
    mailbox, _ = mail
    with pytest.raises(Rejected) as raised:
        toolbox.send_mail("127.0.0.1", "jörg@x.test", ["*"], port=mailbox.port, security="none")(
            Call("k"), ["b@x.test"], "s", "body"
        )
    assert (raised.value.retry_after, mailbox.mails) == (None, [])


@pytest.fixture
def remote(tmp_path):
    """A bare repository behind `git daemon`."""
    git(tmp_path, "init", "-q", "--bare", "remote")
    (port,) = free_ports(1)
    command = [
        git(tmp_path, "--exec-path").strip() + "/git-daemon",
        "--listen=127.0.0.1",
        f"--port={port}",
        "--export-all",
    ]
    with subprocess.Popen([*command, "--enable=receive-pack", "--reuseaddr", f"--base-path={tmp_path}"]) as daemon:
        url = f"git://127.0.0.1:{port}/remote"
        eventually(lambda: subprocess.run(["git", "ls-remote", url], capture_output=True).returncode == 0)
        yield url
        daemon.kill()


def commit(folder, message):
    git(folder, "commit", "-q", "--allow-empty", "-m", message)
    return git(folder, "rev-parse", "HEAD").strip()


@pytest.mark.parametrize(
    ("point", "attempts"), [(("after", "attempt_started"), 2), (("before", "operation_confirmed"), 1)]
)
@simulated
async def test_git_push(bench, remote, point, attempts):
    git(bench.workspace, "init", "-q")
    ours = commit(bench.workspace, "ours")

    assert (
        await crash_and_recover(bench, toolbox.git_push(remote, ["fix/*"]), {"branch": "fix/a", "commit": ours}, point)
        == "completed"
    )
    assert (bench.ledger[0][2], git(bench.root / "remote", "rev-parse", "fix/a").strip()) == (attempts, ours)
    assert (await undo(bench), git(bench.root / "remote", "branch")) == ("confirmed", "")


def test_a_push_is_found_under_later_commits_and_overwrites_nothing(tmp_path, remote):
    git(tmp_path, "init", "-q", "ours")
    push, call = toolbox.git_push(remote, ["main"]), Call("k", workspace=(folder := tmp_path / "ours"))
    first = commit(folder, "first")
    push(call, "main", first)
    git(tmp_path, "clone", "-q", "-b", "main", remote, "theirs")
    theirs = commit(tmp_path / "theirs", "theirs")
    git(tmp_path / "theirs", "push", "-q")
    second, before = commit(folder, "second"), walk(folder)

    assert [len(push.lookup_signature.function(call, "main", sha)) for sha in (first, second)] == [1, 0]
    assert walk(folder) == before
    for arguments in (
        ("main", second, first),
        ("main", second, theirs),
        ("main", second),
        ("other", second),
        ("main", "HEAD"),
    ):
        with pytest.raises(Rejected):
            push(call, *arguments)
    with pytest.raises(Rejected):
        push.undo_signature.function(call, "main", first)
    assert git(tmp_path / "remote", "rev-parse", "main").strip() == theirs


def test_a_push_that_would_move_nothing_is_refused_since_its_undo_would_remove_the_branch(tmp_path, remote):
    git(tmp_path, "init", "-q", "ours")
    theirs = commit(folder := tmp_path / "ours", "theirs")
    git(folder, "push", "-q", remote, "HEAD:refs/heads/main")

    with pytest.raises(Rejected, match=f"is at {theirs}"):
        toolbox.git_push(remote, ["main"])(Call("k", workspace=folder), "main", theirs)


def test_a_push_from_a_shallow_clone_heeds_neither_its_hooks_nor_its_config(tmp_path, remote):
    git(tmp_path, "init", "-q", "theirs")
    base = [commit(theirs := tmp_path / "theirs", name) for name in "ab"][-1]
    git(theirs, "push", "-q", remote, "HEAD:refs/heads/main")
    git(tmp_path, "clone", "-q", "--depth=1", "-b", "main", remote, "ours")
    ours = commit(folder := tmp_path / "ours", "ours")
    git(tmp_path, "init", "-q", "--bare", "elsewhere")
    git(folder, "config", f"url.{tmp_path}/elsewhere.insteadOf", remote)
    (hook := folder / ".git/hooks/pre-push").write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    hook.chmod(0o755)
    push, call = toolbox.git_push(remote, ["main"]), Call("k", workspace=folder)

    push(call, "main", ours, base)
    assert (git(tmp_path / "remote", "rev-parse", "main").strip(), (tmp_path / "ran").exists()) == (ours, False)
    assert push.lookup_signature.function(call, "main", base)


@simulated
async def test_s3_put(bench, s3):
    (bench.workspace / "report").write_text("figures")
    put = toolbox.s3_put("bucket", "out/")
    assert await crash_and_recover(bench, put, {"path": "report", "to": "r.csv"}) == "completed"
    op = bench.task.ledger.operations["op-1"]

    assert put(Call(op.key, workspace=bench.workspace), "report", "r.csv") == op.receipt.value, "a 412 of our own"
    for arguments in (("report", "r.csv"), ("../home/host", "x"), ("report", "../x")):
        with pytest.raises(Rejected):
            put(Call("another", workspace=bench.workspace), *arguments)
    assert s3.client.get_object(Bucket="bucket", Key="out/r.csv")["Body"].read() == b"figures"
    assert (await undo(bench), s3.versions("s3://bucket/out")) == ("confirmed", [])


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    if request.param == "sqlite":
        yield lambda: sqlite3.connect(tmp_path / "db", timeout=60), "?"
    else:
        with programs.postgres() as connect:
            yield connect, "%s"


@simulated
async def test_sql_write(bench, database):
    connect, mark = database

    def query(*statements):
        with closing(connect()) as connection:
            cursors = [connection.execute(statement) for statement in statements]
            rows = cursors[-1].fetchall() if cursors[-1].description else None
            connection.commit()
            return rows

    query("CREATE TABLE notes (text TEXT NOT NULL)")
    write = toolbox.sql_write(connect, {"add": f"INSERT INTO notes VALUES ({mark}) RETURNING text"})
    with pytest.raises(Rejected, match="CREATE TABLE"):
        write(Call("k"), "add", ["a"])
    query(KEYS_TABLE)
    text = "'); DROP TABLE notes; --"

    assert await crash_and_recover(bench, write, {"statement": "add", "parameters": [text]}) == "completed"
    assert (bench.ledger[0][2], bench.results()) == (2, ['{"rows":1}'])
    with pytest.raises(Rejected):
        write(Call("k"), "add", [None])
    twins = [threading.Thread(target=write, args=(Call("k"), "add", ["twin"])) for _ in range(6)]
    for step in ("start", "join"):
        for twin in twins:
            getattr(twin, step)()
    assert query("SELECT text FROM notes") == [(text,), ("twin",)]


def test_sql_refuses_a_connection_that_commits_by_itself():
    with pytest.raises(Rejected, match="autocommit"):
        toolbox.sql_write(lambda: sqlite3.connect(":memory:", isolation_level=None), {"s": "SELECT 1"})(
            Call("k"), "s", []
        )


@pytest.mark.parametrize("prior", [b"\xff prior", None])
@simulated
async def test_a_shared_file_and_its_undo(bench, prior):
    (shared := bench.root / "shared").mkdir()
    if prior:
        (shared / "f").write_bytes(prior)
    write = toolbox.write_shared_file(shared)
    assert await crash_and_recover(bench, write, {"path": "f", "content": "ours"}) == "completed"

    (shared / "f").write_text("a colleague's")
    write(Call(bench.task.ledger.operations["op-1"].key), "f", "ours")
    assert (await undo(bench), (shared / "f").read_text()) == ("failed", "a colleague's")

    (shared / "f").write_text("ours")
    assert await undo(bench) == "confirmed"
    assert ((shared / "f").read_bytes() if (shared / "f").exists() else None) == prior
    for path in ("../f", ".deadreckon/lock", "."):
        with pytest.raises(Rejected):
            write(Call("k"), path, "x")
