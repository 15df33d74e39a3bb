"""A ready-made tool says that nothing happened only on proof. And what AWS and macOS need."""

import fcntl
import os
import secrets
import sqlite3
import subprocess
from contextlib import closing

import duckdb
import pytest

from deadreckon import Call, Rejected, Uncertain, toolbox
from deadreckon.schemas.work import Credentials
from deadreckon.services.control.store.credentials import session_policy
from deadreckon.storage import files
from deadreckon.storage.locations import rights
from deadreckon.storage.s3 import S3Store
from deadreckon.toolbox.sql import KEYS_TABLE
from support.http_server import Server
from support.mailbox import mail_server
from support.trees import git


@pytest.fixture(autouse=True)
def stay_on_loopback(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


class GitOverHttp(Server):
    """`git http-backend`, on connections that stay open. `faults` says what becomes of the next pushes."""

    def __init__(self, root):
        super().__init__()
        self.RequestHandlerClass = type("KeepAlive", (self.RequestHandlerClass,), {"protocol_version": "HTTP/1.1"})
        self.root, self.faults = root, []

    def handle(self, exchange):
        path, _, query = exchange.path.partition("?")
        fault = self.faults.pop(0) if path.endswith("git-receive-pack") and self.faults else None
        cgi = {"GIT_PROJECT_ROOT": str(self.root), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "u", "PATH_INFO": path}
        cgi |= {"REQUEST_METHOD": exchange.command, "QUERY_STRING": query}
        cgi["CONTENT_TYPE"] = exchange.headers.get("Content-Type", "")
        if fault == "still at work":
            (self.root / "remote/refs/heads/main.lock").touch()
        else:
            done = subprocess.run(["git", "http-backend"], input=exchange.body, env=os.environ | cgi, stdout=-1)
        if fault:
            exchange.close_connection = True
            return
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        exchange.wfile.write(b"HTTP/1.1 200 OK\r\n%s\r\nContent-Length: %d\r\n\r\n%s" % (head, len(body), body))


@pytest.fixture
def pushing(tmp_path):
    git(tmp_path, "init", "-q", "--bare", "-b", "trunk", "remote")
    git(tmp_path, "init", "-q", "ours")
    git(tmp_path / "ours", "commit", "-q", "--allow-empty", "-m", "one")
    arguments = Call("k", workspace=tmp_path / "ours"), "main", git(tmp_path / "ours", "rev-parse", "HEAD").strip()
    with GitOverHttp(tmp_path) as server:
        yield server, toolbox.git_push(f"{server.url}/remote", ["main"]), arguments


@pytest.mark.parametrize("drops", [1, 2])
def test_a_push_and_its_undo_that_lost_their_answers_are_confirmed(pushing, tmp_path, drops):
    server, push, arguments = pushing
    server.faults = ["applied"] * drops
    assert push(*arguments)["commit"] == git(tmp_path / "remote", "rev-parse", "main").strip()

    server.faults = ["applied"] * drops
    push.undo_signature.function(*arguments)
    assert git(tmp_path / "remote", "branch") == ""


def test_a_refusal_of_a_resent_push_proves_nothing(pushing, tmp_path):
    server, push, arguments = pushing
    (hook := tmp_path / "remote/hooks/pre-receive").write_text("#!/bin/sh\nexit 1\n")
    hook.chmod(0o755)
    with pytest.raises(Rejected, match="hook declined"):
        push(*arguments)
    for _ in ("the hook refuses the second", "the first holds the branch's lock"):
        server.faults = ["still at work"]
        with pytest.raises(Uncertain):
            push(*arguments)
        hook.unlink(missing_ok=True)


def test_sql_on_duckdb_is_one_transaction(tmp_path):
    def connect():
        return duckdb.connect(tmp_path / "db")

    with connect() as connection:
        connection.execute(f"{KEYS_TABLE}; CREATE TABLE notes (text TEXT NOT NULL)")
    write = toolbox.sql_write(connect, {"add": "INSERT INTO notes VALUES (?)"})
    with pytest.raises(Rejected):
        write(Call("k"), "add", [None])

    assert [write(Call("k"), "add", ["a"]) for _ in range(2)] == [{"rows": 1}] * 2
    with connect() as connection:
        assert connection.execute("SELECT * FROM notes, deadreckon_keys").fetchall() == [("a", "k", 1)]


@pytest.mark.parametrize(("commits_after", "kind", "notes"), [("INSERT", Rejected, 0), ("INTO notes", Uncertain, 1)])
def test_sql_that_commits_unannounced_is_never_called_failed_after_its_effect(tmp_path, commits_after, kind, notes):
    class Cursor(sqlite3.Cursor):
        def execute(self, statement, parameters):
            super().execute(statement, parameters)
            if commits_after in statement:
                self.connection.commit()
            if "notes" in statement:
                raise sqlite3.OperationalError("the answer was lost")

    class Connection(sqlite3.Connection):
        def cursor(self):
            return Cursor(self)

    with closing(sqlite3.connect(tmp_path / "db")) as plain:
        plain.executescript(f"{KEYS_TABLE}; CREATE TABLE notes (text TEXT)")
        statements = {"add": "INSERT INTO notes VALUES ('a')"}
        write = toolbox.sql_write(lambda: sqlite3.connect(tmp_path / "db", factory=Connection), statements)
        for _ in range(2):
            with pytest.raises(kind):
                write(Call("k"), "add", [])
        assert plain.execute("SELECT count(*) FROM notes").fetchone() == (notes,)


def test_a_mail_carries_its_key_in_a_header_that_no_relay_replaces():
    with mail_server() as mailbox:
        send = toolbox.send_mail("127.0.0.1", "a@x.test", ["*"], port=mailbox.port, security="none")
        send(Call("the-key"), ["b@x.test"], "s", "body")
    assert mailbox.mails[0]["X-Deadreckon-Key"] == "the-key"


class Bucket(Server):
    def __init__(self, status):
        super().__init__()
        self.status, self.puts = status, []

    def handle(self, exchange):
        self.puts.append(exchange.headers)
        exchange.reply("", self.status)


@pytest.mark.parametrize(("status", "kind"), [(403, Rejected), (408, Uncertain), (409, Uncertain), (499, Uncertain)])
def test_an_s3_put_is_sent_once_and_knows_what_its_answer_proves(tmp_path, status, kind):
    (tmp_path / "f").write_text("x")
    login = {"aws_access_key_id": "a", "aws_secret_access_key": "b", "region_name": "r"}
    with Bucket(status) as server, pytest.raises(kind):
        toolbox.s3_put("bucket", endpoint_url=server.url, **login)(Call("k", workspace=tmp_path), "f", "f")
    assert len(server.puts) == 1


def test_an_undone_put_leaves_no_version(s3, tmp_path):
    (tmp_path / "f").write_text("x")
    put = toolbox.s3_put("versioned", (prefix := secrets.token_hex(4)) + "/")
    put(Call("k", workspace=tmp_path), "f", "f")

    put.undo_signature.function(Call("undo", undoes_key="k"), "f")

    assert s3.versions(f"s3://versioned/{prefix}") == []


@pytest.mark.parametrize(("endpoint", "header"), [(None, "checksum"), ("http://127.0.0.1:1", "content-md5")])
def test_each_put_has_the_checksum_that_object_lock_needs(endpoint, header):
    class NotSent(Exception):
        pass

    def stop(request, **_):
        raise NotSent(str(request.headers).lower())

    store = S3Store("bucket", "", Credentials("a", "b", "c", endpoint, "us-east-1", 3600))
    store.client.meta.events.register("before-send", stop)
    with pytest.raises(NotSent, match=header):
        store.put("name", b"data")


def test_a_session_policy_lets_s3_use_a_customers_key():
    def kms(role):
        statements = session_policy("s3://bucket/p", "arn:aws:iam::1:role/w", rights("t", role))["Statement"]
        return [action for each in statements for action in each["Action"] if action.startswith("kms:")]

    assert (kms("read"), kms("snapshots")) == (["kms:Decrypt"], ["kms:Decrypt", "kms:GenerateDataKey"])


def test_where_there_is_a_full_sync_the_file_and_its_folder_get_it(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, order: synced.append((os.fstat(descriptor).st_ino, order)))

    files.write_file(tmp_path / "f", b"x")

    assert synced == [((tmp_path / "f").stat().st_ino, 51), (tmp_path.stat().st_ino, 51)]
