"""What commands do outside, with default settings and real clients. Effects are counted at the service."""

import base64
import json
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from support import programs
from support.git_server import GitServer
from support.rig import eventually, ledger
from support.scripts import DONE, shell, use
from support.web_service import WebService

pytestmark = pytest.mark.slow


@pytest.fixture
def web():
    with WebService() as server:
        yield server


def pay(web, path="/v1/charges", options=""):
    return f"curl -sS {options} -d amount=5 {web.url}{path}"


def configure(rig, text):
    (rig.root / "deadreckon.toml").write_text(text)


def told(model):
    return json.dumps(model.requests[-1]["messages"])


def receipts(task):
    return [op["receipt"] for op in task["operations"] if op["tool"] == "shell"]


def resolve(rig, op, verdict):
    rig.cli("resolve", "t", op, "--as", verdict, "--note", "checked")


def test_a_kill_after_the_payment_in_the_rest_of_its_command_is_not_paid_for_twice(rig, web, model):
    first, on_purpose = f"{pay(web)} -o /dev/null && sleep 631", shell(pay(web), repeat_of="op-2")
    model.script = [shell(first), shell(pay(web, options="-d again=1")), on_purpose, DONE]
    gate, run = model.hold(3), rig.task("openai:m", tools=None)
    rig.start(*run)
    eventually(lambda: rig.running("sleep", "631"))
    rig.kill_everything()

    again = rig.start(*run)
    gate.reached()

    assert len(web.writes) == 1
    assert "receipt 1" in told(model)
    assert model.results()[1].count('repeat_of="op-2"') == 1
    gate.open()
    assert again.wait().json["status"] == "completed"
    assert len(web.writes) == 2


@pytest.mark.parametrize("flags", [[], ["--strict"]])
def test_a_client_that_gives_up_pays_once_and_the_model_gets_the_reply(rig, web, model, flags):
    web.next_mishaps.append("held")
    model.script = [*[shell(f"{pay(web, options='-m 1 --retry 1')}")] * 3, DONE]
    run = rig.start(*rig.task("openai:m", *flags, tools=None))
    web.gate.reached()
    spool = rig.home / "spool"
    eventually(lambda: any("timed out" in each.read_text() for each in spool.rglob("op-1.out")), "curl's timeout")
    web.gate.open()

    assert run.wait().json["status"] == "completed"
    assert len(web.writes) == 1
    assert "receipt 1" in told(model)


def test_cut_off_work_with_its_own_server_and_reads_asks_nobody(rig, web):
    own = "import http.server as h, threading as t, urllib.request as u; s = h.HTTPServer(('127.0.0.1', 0), "
    own += "type('H', (h.SimpleHTTPRequestHandler,), {'do_POST': lambda self: self.do_GET()})); "
    own += "t.Thread(target=s.serve_forever, daemon=True).start(); "
    own += "u.urlopen(f'http://127.0.0.1:{s.server_port}/', b'x'); "
    own += "__import__('socket').create_connection(s.server_address)"
    work = f"{shlex.join([sys.executable, '-c', own])} && curl -sS {web.url} && (test -e once || (>once; sleep 632))"
    run = rig.task([shell(work), shell(work), DONE], tools=None)
    rig.start(*run)
    eventually(lambda: rig.running("sleep", "632"))
    rig.kill_everything()

    task = rig.cli(*run).json

    assert (task["status"], task["inbox"]) == ("completed", [])
    assert ledger(task) == [("shell", "failed", 1), ("shell", "confirmed", 1)]


@pytest.mark.parametrize("connects", [False, True])
def test_a_command_whose_result_comes_after_its_lease_counts_as_cut_off(rig, web, connects):
    rig.env["DEADRECKON_LEASE_SECONDS"] = "2"
    reach = f"curl -sS --noproxy '*' {web.url}" if connects else "true"
    work = f"{reach}; touch made; until test -e ../go; do sleep 0.05; done; touch ../over; test -e ../again"
    run = rig.task([shell(work), shell(work), DONE], tools=None)
    paused = rig.start(*run)
    eventually((rig.workspace / "made").exists)
    paused.process.send_signal(signal.SIGSTOP)
    (rig.root / "go").touch()
    eventually(lambda: ledger(rig.show()) == [("shell", "unknown", 1)] and (rig.root / "over").exists())
    rig.workspace.rename(rig.root / "lost")  # so that the paused worker can commit nothing
    paused.process.send_signal(signal.SIGCONT)
    eventually(lambda: "late_receipt" in [each["kind"] for each in rig.show()["operations"][0]["evidence"]])
    paused.kill()
    (rig.root / "again").touch()

    if connects:
        assert ledger(rig.cli(*run, status=3).json)[0] == ("shell", "unknown", 1)
        resolve(rig, "op-1", "not-happened")
    task = rig.cli(*run).json

    assert ledger(task) == [("shell", "failed", 1), ("shell", "confirmed", 1)]
    assert (rig.workspace / "made").exists()


def test_a_job_cannot_approve_the_next_call(rig, service):
    configure(rig, '[policy]\nrequire_approval = ["bare"]\n')
    approve = f"DEADRECKON_HOME={rig.home} {sys.executable} -m deadreckon approve t op-2"
    job = f"until test -e go; do sleep 0.05; done; {approve}; env -u DR_CLOSED_HOMES {approve}; echo over >>said"
    run = rig.task([use("start_job", command=f"({job}) >said 2>&1"), use("bare", text="x"), DONE])
    rig.cli(*run, status=3)

    (rig.workspace / "go").touch()
    eventually(lambda: "over" in (rig.workspace / "said").read_text(), "the job's end")

    assert rig.cli(*run, status=3).json["status"] == "needs_decision"
    assert service.texts() == []


def test_an_unknown_write_holds_its_host_and_declared_tools_but_not_reads_or_local_work(rig, web, service, model):
    with WebService() as other:
        model.script = [
            shell(pay(web, "/500")),
            shell(f"curl -sS {web.url}; {pay(other)}"),
            use("bare", text="x"),
            DONE,
        ]
        held = rig.cli(*rig.task("openai:m"), status=3).json

    assert (held["status"], receipts(held)[1], service.texts()) == ("needs_decision", "helloreceipt 1", [])
    assert "outcome unknown" in told(model)
    resolve(rig, "op-2", "not-happened")
    assert rig.cli("resume", "t", "--json").json["status"] == "completed"
    assert service.texts() == ["x"]


def test_an_unknown_write_that_holds_nothing_ends_in_a_doubt_and_no_question(rig, web):
    task = rig.cli(*rig.task([shell(pay(web, "/lost")), shell("true"), DONE], tools=None), status=3).json

    assert task["status"] == "completed_with_doubts"
    assert "step_ordered" not in [event["type"] for event in rig.events()]


def test_what_was_never_sent_or_was_refused_is_not_in_the_way(rig, web, closed_port):
    script = [shell(f"curl -sS -d x http://localhost:{closed_port}/"), shell(pay(web, "/422")), shell(pay(web)), DONE]

    task = rig.cli(*rig.task(script, tools=None)).json

    assert [op["state"] for op in task["operations"] if op["tool"] == "http.write"][-2:] == ["failed", "confirmed"]
    assert "confirmed" not in [op["state"] for op in task["operations"] if op["tool"] == "http.write"][:-1]


def test_a_repeat_goes_under_the_same_key_and_settles_the_first(rig, web):
    configure(rig, f'[hosts."127.0.0.1:{web.port}"]\nkey_header = "Idempotency-Key"\nkey_ttl = 3600\n')
    web.next_mishaps.append("lost")

    task = rig.cli(*rig.task([shell(pay(web)), shell(pay(web)), DONE], tools=None)).json

    first, second = (each.headers["Idempotency-Key"] for each in web.writes)
    assert first == second
    assert [op for op in ledger(task) if op[0] == "http.write"] == [("http.write", "confirmed", 2)]


def test_a_hosts_lookup_settles_a_lost_reply_with_nobody_asked(rig, web):
    def answer(call, is_read):
        keys = [{"key": each.headers["X-Key"]} for each in web.writes]
        page = {"data": keys} if call.headers["Authorization"] == "Bearer s3cr3t" else {}
        return 200, json.dumps(page).encode(), {"Content-Type": "application/json"}

    web.answer, rig.env["SHOP_LOGIN"] = answer, "s3cr3t"
    configure(
        rig,
        f'[hosts.localhost]\nkey_header = "X-Key"\n[hosts.localhost.lookup]\nurl = "{web.url}/charges?key={{key}}"\n'
        'receipts = "data"\nheaders = { Authorization = "Bearer ${SHOP_LOGIN}" }\n',
    )
    web.next_mishaps.append("lost")

    task = rig.cli(*rig.task([shell(pay(web)), shell(pay(web)), DONE], tools=None)).json

    assert (task["status"], len(web.writes)) == ("completed", 1)


def test_a_route_waits_for_approval_and_other_commands_do_not(rig, web):
    configure(rig, '[hosts.localhost]\napproval = ["POST /v1/charges"]\n')
    form = f"curl -sS -F amount=5 {web.url}//v1/charges/"
    run = rig.task([shell(pay(web, "/v1/notes")), shell(form), shell(form), shell(form), DONE], tools=None)

    assert rig.cli(*run, status=3).json["status"] == "needs_decision"
    assert len(web.writes) == 1
    rig.cli("approve", "t", "op-4")
    (question,) = rig.cli(*run, status=3).json["inbox"]
    assert len(web.writes) == 2
    rig.cli("deny", "t", question["op"])
    assert rig.cli(*run).json["status"] == "completed"
    assert len(web.writes) == 2


def test_an_approval_does_not_go_to_a_body_that_was_edited_since(rig, web):
    configure(rig, '[hosts.localhost]\napproval = ["POST /v1/charges"]\n')
    (rig.workspace / "body").write_text("amount=5")
    send = shell(f"curl -sS -d @body {web.url}/v1/charges")
    run = rig.task([send, shell("printf amount=9 >body"), send, DONE], tools=None)
    rig.cli(*run, status=3)
    rig.cli("approve", "t", "op-2")

    assert (rig.cli(*run, status=3).json["status"], web.writes) == ("needs_decision", [])


def test_going_round_the_gateway_does_not_go_round_an_approval(rig, web):
    configure(rig, '[hosts.localhost]\napproval = ["POST /v1/charges"]\n')
    run = rig.task([*[shell(pay(web, options="--noproxy '*'"))] * 2, DONE], tools=None)

    rig.cli(*run, status=3)
    assert web.connections == 0
    rig.cli("approve", "t", "op-2")

    assert (rig.cli(*run).json["status"], len(web.writes)) == ("completed", 1)


@pytest.mark.parametrize("flags", [[], ["--no-gateway"]])
def test_a_denied_host_gets_no_request(rig, web, flags):
    configure(rig, f'[policy]\ndeny_hosts = ["localhost:{web.port}"]\n')
    tries = f"curl -sS {web.url}; {pay(web)}; curl -sS --noproxy '*' http://127.0.0.1:{web.port}"

    task = rig.cli(*rig.task([shell(tries), DONE], *flags, tools=None)).json

    assert web.connections == 0
    assert "the policy denies" in receipts(task)[0]


def test_scratch_answers_the_question_about_a_connection(rig, web):
    connect = f"exec 3<>/dev/tcp/127.0.0.1/{web.port}"
    run = rig.task([shell(f"{connect}; sleep 633"), shell(connect), shell(connect), DONE], tools=None)
    configure(rig, "")
    rig.start(*run)
    eventually(lambda: rig.running("sleep", "633"))
    rig.kill_everything()
    assert rig.cli(*run, status=3).json["status"] == "needs_decision"
    assert web.connections == 1

    configure(rig, f'[hosts."localhost:{web.port}"]\nscratch = true\n')

    assert rig.cli("resume", "t", "--json").json["status"] == "completed"


def test_a_command_that_cannot_be_watched_is_unknown_and_only_itself_is_held(rig):
    unwatched = shell("true sudo; sleep 634", timeout=0.2)

    task = rig.cli(*rig.task([unwatched, shell("echo local"), unwatched, DONE], tools=None), status=3).json

    assert task["status"] == "needs_decision"
    assert ledger(task) == [("shell", "unknown", 1), ("shell", "confirmed", 1), ("shell", "intended", 0)]


def test_a_pushed_commit_survives_a_wipe(rig):
    with GitServer(rig.root / "server") as server:
        push = f"git init -qb main; echo x >a; git add a; git commit -qm one; git push {server.remote} main; sleep 635"
        run = rig.task([shell(push), shell("git rev-parse HEAD"), DONE], tools=None)
        rig.start(*run)
        eventually(lambda: rig.running("sleep", "635"))
        rig.kill_everything()
        shutil.rmtree(rig.workspace)

        task = rig.cli("resume", "t", "--json").json

        assert receipts(task)[1].strip() == server.refs()["refs/heads/main"]


def test_a_job_with_no_lease_reads_and_connects_and_its_writes_are_held(rig, web):
    later = f"curl -sS {web.url}; : 3<>/dev/tcp/127.0.0.1/{web.port}; {pay(web, '/later')}"
    job = f"{pay(web)}; >paid; until test -e go; do sleep 0.05; done; ({later}) >said 2>&1; >over"
    script = [use("start_job", command=job), shell("until test -e paid; do sleep 0.05; done"), DONE, DONE]
    rig.cli(*rig.task(script, tools=None))

    (rig.workspace / "go").touch()
    eventually((rig.workspace / "over").exists, "the job's end")

    assert (rig.workspace / "said").read_text().startswith("hello")
    assert "held" in (rig.workspace / "said").read_text()
    assert [each.target for each in web.writes] == ["/v1/charges"]
    rig.cli("send", "t", "go on", "--resume")
    assert {event["body"]["how"] for event in rig.events() if event["type"] == "command_reached"} == {
        "read",
        "connection",
    }


@pytest.mark.parametrize("way", ["rewind", "fork"])
def test_going_back_does_not_send_a_write_again(rig, web, model, way):
    model.script = [shell(pay(web, "/v1/hooks/T0123ABCD9xYz81kQ")), DONE]
    rig.cli(*rig.task("openai:m", tools=None))
    before = next(event["n"] for event in rig.events() if event["type"] == "model_replied") - 1

    rig.cli(*(["rewind", "t", "--to", before] if way == "rewind" else ["fork", "t", "--at", before, "--id", "f"]))
    task = rig.cli("resume", "t" if way == "rewind" else "f", "--json").json

    assert (task["status"], len(web.writes)) == ("completed", 1)
    assert "receipt 1" in told(model)


def test_no_credential_is_recorded_because_of_the_gateway(rig, web, model):
    sent = ["hdr4f9a8b7c6d5e", "pth9z8y7x6w5v4u", "qry1a2b3c4d5e6f", "bdy7g8h9i0j1k2l"]
    received = "rpl3m4n5o6p7q8r"
    web.answer = lambda *_: (200, json.dumps({"token": received}).encode(), {"Set-Cookie": received})
    request = f"-H 'Authorization: Bearer {sent[0]}' -H 'Idempotency-Key: {sent[0]}' -d {sent[3]}"
    (rig.root / "call.sh").write_text(f"curl -sS -o /dev/null {request} '{web.url}/hooks/{sent[1]}?key={sent[2]}'")
    call = f"sh {rig.root}/call.sh"
    model.script = [shell(f"{call}; kill -9 $$"), shell(call), use("read_result", op="op-2"), DONE]

    rig.cli(*rig.task("openai:m", tools=None))
    rig.cli("audit", "export", "t", "-o", rig.root / "output" / "bundle")
    rig.sql("FROM operations")
    rig.kill_everything()

    assert (len(web.writes), received in told(model)) == (1, True)
    bundle, places = (rig.root / "output" / "bundle").read_bytes(), [rig.home, rig.root / "output"]
    assert base64.b64encode(json.dumps({"token": received}).encode()) not in bundle
    assert subprocess.run(["grep", "-rlF", "\n".join([*sent, received]), *places], capture_output=True).stdout == b""


def test_in_the_sandbox_the_gateway_is_the_only_way_out(rig, web):
    programs.program("bwrap", "bubblewrap")
    script = [shell(pay(web, "/direct", "--noproxy '*'")), shell(pay(web)), DONE]

    task = rig.cli(*rig.task(script, "--allow-network", tools=None)).json

    assert [each.target for each in web.writes] == ["/v1/charges"]
    assert "tunnel" in receipts(task)[0]
