import gzip
import hashlib
import shutil
import sys
import threading

import pytest

from deadreckon.gateway import exchanges
from deadreckon.schemas.gateway import KEPT_REPLY_BYTES, Address, Answered, Missed, Passage, Reaching, Sending
from deadreckon.schemas.values import Host
from support.gateways import raw_request, read_until
from support.web_service import BLOCK


def test_reads_are_told_once_and_share_a_connection(stage, web):
    assert stage.output(f"curl -sS {web.url}/a {web.url}/b {web.url}/unframed") == "hello" * 3
    assert "200" in stage.output(f"curl -sSI {web.url}/a {web.url}/b")
    assert stage.reports == [Reaching(Address(f"localhost:{web.port}"), "read")]
    assert web.connections == 2
    assert stage.gateway.close() == []


def test_a_write_is_asked_for_before_it_leaves_and_told_before_the_client_has_the_reply(stage, web):
    seen = []

    def decide(report):
        seen.append((len(web.writes), (stage.folder / "reply").exists()))
        return Passage(op="op-7", attempt=2, headers={"X-Key": "ours"})

    stage.decide = decide
    stage.output(f"curl -sS -o reply -H 'Idempotency-Key: k' -d amount=5 '{web.url}/pay?to=é'")
    digest = hashlib.sha256("to=é\namount=5".encode()).hexdigest()
    content = "to=é".encode(), b"amount=5", "application/x-www-form-urlencoded"
    assert stage.reports == [
        Sending(Address(f"localhost:{web.port}"), web.url.split(":")[0], "POST", "/pay", digest, 8, "k", (), *content),
        Answered("op-7", 2, 201, b"receipt 1"),
    ]
    assert seen == [(0, False), (1, False)]
    [write] = web.writes
    assert (write.body, write.headers["X-Key"], "Proxy-Connection" in write.headers) == (b"amount=5", "ours", False)


def test_a_write_whose_client_gives_up_during_the_look_before_is_not_sent(stage, web):
    gone = threading.Event()
    stage.decide = lambda _: gone.wait() and Passage(op="op-1", attempt=1, after_lookup=True)
    client = stage.start(f"exec curl -sS -d amount=5 {web.url}/pay")
    stage.wait_for(Sending)
    client.kill()
    client.wait()
    gone.set()
    assert (stage.wait_for(Answered).sent, web.writes) == (False, [])


def test_requests_keeps_alive_and_each_write_gets_a_fresh_connection(stage, web):
    code = f"import requests; s = requests.Session(); print([s.post('{web.url}/gzip').text for _ in range(3)])"
    assert stage.output(f'{sys.executable} -c "{code}"') == "['receipt 1', 'receipt 2', 'receipt 3']\n"
    assert [each.reply for each in stage.told(Answered)] == [b"receipt 1", b"receipt 2", b"receipt 3"]
    assert web.connections >= 3


@pytest.mark.skipif(not shutil.which("wget"), reason="needs wget")
def test_wget_trusts_the_gateway(stage, web):
    assert stage.output(f"wget -qO- --post-data=x {web.url}/pay") == "receipt 1"


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
def test_nodes_fetch_uses_the_gateway(stage, web):
    if int(stage.output("node -p 'parseInt(process.versions.node)'")) < 24:
        pytest.skip("this Node's fetch ignores proxies")
    script = f"fetch('{web.url}/pay', {{method: 'POST', body: 'x'}}).then(reply => reply.text()).then(console.log)"
    assert stage.output(f'node -e "{script}"') == "receipt 1\n"
    assert stage.reports[1:] == [Answered("op-1", 1, 201, b"receipt 1")]


def test_a_refusal_is_the_reply_and_one_remark(stage, web):
    stage.decide = lambda _: Passage("Held: op-1 is unknown.", 409)
    refusal = "deadreckon: Held: op-1 is unknown.\n409"
    assert stage.output(f"curl -sS -w %{{http_code}} -d x {web.url}/a {web.url}/b") == refusal * 2
    assert (web.received, stage.told(Answered)) == ([], [])
    assert stage.gateway.close() == ["Held: op-1 is unknown."]


@pytest.mark.parametrize("options", ["", "-H 'Transfer-Encoding: chunked'"])
def test_large_bodies_pass_whole_both_ways(stage, web, options):
    (stage.folder / "up").write_bytes(BLOCK * 5)
    stage.output(f"curl -sS --expect100-timeout 600 {options} -T up -o down '{web.url}/large?mb=5'")
    assert web.writes[0].body == (stage.folder / "down").read_bytes() == BLOCK * 5
    assert stage.told(Sending)[0].size == 5 * len(BLOCK)
    assert stage.reports[1:] == [Answered("op-1", 1, 200, BLOCK[:KEPT_REPLY_BYTES], is_whole=False)]
    assert stage.reports[0].body is None


def test_a_server_may_answer_at_length_while_it_reads(stage, web):
    (stage.folder / "up").write_bytes(BLOCK * 30)
    stage.output(f"curl -sS -T up -o down {web.url}/echo && cmp up down")


def test_an_early_answer_is_an_answer(stage, web):
    (stage.folder / "up").write_bytes(BLOCK * 20)
    assert stage.output(f"curl -sS -T up {web.url}/early") == "too large"
    assert stage.told(Answered) == [Answered("op-1", 1, 413, b"too large")]


@pytest.mark.parametrize("options", ["", "-d x"])
def test_a_stream_is_passed_on_as_it_comes(stage, web, options, monkeypatch):
    monkeypatch.setattr(exchanges, "_REPORT_STREAM_AFTER", 600)
    curl = stage.start(f"exec curl -sSN {options} {web.url}/stream")
    assert curl.stdout.readline() == "first\n"
    web.gate.open()
    assert (curl.stdout.read(), curl.wait()) == ("last\n", 0)
    assert [each.reply for each in stage.told(Answered)] == [b"first\nlast\n"] * bool(options)


def test_a_long_stream_is_told_before_its_end_and_missed_if_the_client_goes(stage, plain):
    curl = stage.start(f"exec curl -sSN -d x {plain.url}/stream")
    assert stage.wait_for(Answered) == Answered("op-1", 1, 200, b"first\n", is_whole=False)
    curl.kill()
    assert stage.wait_for(Missed) == Missed("op-1")


def test_a_write_is_seen_through_when_its_client_is_killed(stage, web):
    curl = stage.start(f"exec curl -d x {web.url}/held")
    web.gate.reached()
    curl.kill()
    stage.wait_for(Missed)  # before the answer, so that the ledger can hold a retry from anywhere
    closing = threading.Thread(target=stage.gateway.close)
    closing.start()
    web.gate.open()
    closing.join()
    assert stage.reports[2:] == [Answered("op-1", 1, 201, b"receipt 1", missed=True)]


def test_a_client_that_goes_while_the_answer_is_logged_has_missed_it(stage, plain):
    client = stage.connect()
    stage.decide = lambda report: client.close() if isinstance(report, Answered) else None
    client.sendall(raw_request(f"{plain.url}/pay"))
    stage.wait_for(Missed)
    assert stage.reports[1:] == [Answered("op-1", 1, 201, b"receipt 1"), Missed("op-1")]


def test_a_retry_waits_for_the_write_that_was_abandoned(stage, plain, monkeypatch):
    with stage.connect(raw_request(f"{plain.url}/held")):
        plain.gate.reached()
    stage.wait_for(Missed)
    [abandoned] = [turn for turn in exchanges._turns if turn.name == f"localhost:{plain.port}"]
    waiting = abandoned.ended.wait
    monkeypatch.setattr(abandoned.ended, "wait", lambda timeout: (plain.gate.open(), waiting(timeout)))
    stage.open()
    stage.output(f"curl -sS -d x {plain.url}/pay")
    assert [type(each) for each in stage.reports] == [Sending, Missed, Answered, Sending, Answered]


def test_a_write_does_not_wait_for_one_whose_client_is_there(stage, plain, monkeypatch):
    monkeypatch.setattr(exchanges, "WAIT_FOR_ABANDONED", 600)
    stage.connect(raw_request(f"{plain.url}/held"))
    plain.gate.reached()
    assert stage.output(f"curl -sS -d x {plain.url}/pay") == "receipt 2"


def test_a_write_that_outlasts_patience_is_told_without_a_status(stage, web):
    stage.start(f"exec curl -d x {web.url}/held")
    web.gate.reached()
    [remark] = stage.gateway.close(0)
    [answered] = stage.told(Answered)
    assert (answered.status, answered.sent) == (None, True)
    assert answered.problem in remark and "stopped waiting" in remark


def test_closing_drops_a_read(stage, web):
    curl = stage.start(f"exec curl {web.url}/held")
    web.gate.reached()
    assert stage.gateway.close(600) == []
    assert curl.wait() != 0


def test_a_write_whose_client_left_at_once_is_still_sent(stage, plain):
    stage.connect(raw_request(f"{plain.url}/pay")).close()
    stage.gateway.close()
    assert len(plain.writes) == len(stage.told(Answered)) == 1


def test_half_a_write_is_never_sent(stage, plain):
    stage.connect(raw_request(f"{plain.url}/pay", body="amount=500")[:-2]).close()
    stage.gateway.close()
    assert stage.reports == plain.received == []


def test_a_lost_reply_fails_the_client_and_names_nothing_secret(stage, web):
    curl = stage.run(f"curl -sS -H 'Authorization: s3cret' -d x {web.url}/s3cret/lost")
    assert curl.returncode != 0 and "may have taken effect" in curl.out
    assert stage.told(Answered) == [Answered("op-1", 1, problem="it closed the connection without an answer")]
    assert "s3cret" not in "".join(stage.gateway.close())
    assert len(web.writes) == 1


def test_a_reply_that_breaks_off_keeps_its_status(stage, web):
    assert stage.run(f"curl -sS -d x {web.url}/cut").returncode != 0
    [answered] = stage.told(Answered)
    assert (answered.status, answered.reply, answered.broke_off) == (200, b"rece", True)
    assert stage.run(f"curl -sS {web.url}/cut").returncode != 0


def test_a_server_that_goes_while_the_ledger_is_asked_was_sent_nothing(stage, plain):
    client = stage.connect(raw_request(f"{plain.url}/a", "GET", ""))
    read_until(client, b"hello")
    stage.decide = lambda _: plain.__exit__()
    client.sendall(raw_request(f"{plain.url}/pay"))
    assert b"was not sent" in read_until(client)
    assert stage.told(Answered) == [Answered("op-1", 1, problem="connection refused", sent=False)]


def test_the_contract_names_the_key_and_the_routes(stage):
    web = stage.serve()
    stage.open(hosts={"localhost": Host(key_header="X-Key", reads=("POST /search",), approval=("/launch",))})
    stage.output(f"curl -sS -d x {web.url}/search; curl -sS -H 'x-key: mine' {web.url}/launch")
    assert [(each.method, each.path, each.key) for each in stage.told(Sending)] == [("GET", "/launch", "mine")]


def test_an_offer_of_http2_does_not_hide_a_write(stage, plain):
    (stage.folder / "up").write_bytes(gzip.compress(b"x"))
    stage.output(f"curl -sS --http2 --compressed --data-binary @up {plain.url}/pay")
    assert [type(each) for each in stage.reports] == [Sending, Answered]
    assert "br" not in plain.writes[0].headers["Accept-Encoding"]


@pytest.mark.parametrize(
    "sent",
    [
        "s3cret\r\n\r\n",
        "POST /s3cret HTTP/1.1\r\nHost: x\r\n\r\n",
        "POST http://localhost:99999/s3cret HTTP/1.1\r\nHost: x\r\n\r\n",
        "POST URL HTTP/1.1\r\nHost: x\r\ns3cret\r\n\r\n",
        "POST URL HTTP/1.1\r\nHost: x\r\nContent-Length: s3cret\r\n\r\n",
        "POST URL HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\ns3cret\r\n",
        "CONNECT s3cret/ HTTP/1.1\r\n\r\n",
    ],
)
def test_a_malformed_request_gets_a_400(stage, plain, sent):
    reply = read_until(stage.connect(sent.replace("URL", plain.url).encode()))
    [remark] = stage.gateway.close()
    assert reply.startswith(b"HTTP/1.1 400") and remark.encode() in reply and "s3cret" not in remark
    assert stage.reports == plain.received == []
