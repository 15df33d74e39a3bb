"""An outage of the model is a wait, and what waiting cannot cure is not."""

import socket
import socketserver
import threading
from contextlib import suppress
from itertools import pairwise

import anyio
import pytest

from deadreckon.errors import ModelError
from deadreckon.schemas import events as ev
from deadreckon.services.agent import failures
from deadreckon.services.agent.model import BadRequest, Overflow, Transient
from support.asking import CHAT, MESSAGES, each_api
from support.bench import simulated
from support.http_server import Server
from support.scripts import DONE, use


def down(bench, seconds, times, retry_after=None):
    began = bench.world.machine.now()

    async def reply(_):
        times.append(bench.world.machine.now() - began)
        if times[-1] < seconds:
            raise Transient("Overloaded", retry_after)
        return DONE

    return reply


@simulated
async def test_a_long_outage_is_waited_out_with_growing_pauses_and_its_reason(bench):
    await bench.submit([down(bench, 600, times := [])])
    await bench.start_worker()
    await bench.until(lambda task: task.memory.outage and task.memory.outage.tries == 5)
    assert (bench.standing.status, bench.standing.reason) == ("waiting", "Overloaded")

    assert await bench.rest() == "completed"
    pauses = [later - earlier for earlier, later in pairwise(times)]
    assert pauses[0] < 1 and 15 <= min(pauses[5:]) <= max(pauses) < 31
    assert len({round(pause) for pause in pauses[5:]}) > 3, "jitter"


@simulated
async def test_the_timer_and_the_allowance_survive_restarts(bench):
    await bench.submit([down(bench, 10_000, times := [], retry_after=100)], outage_seconds=250)
    await bench.start_worker()
    await bench.until(lambda task: task.memory.outage)

    assert await bench.restart() == "failed"
    assert [round(each, -1) for each in times] == [0, 100, 200]
    assert "Overloaded" in bench.standing.reason and "outage_seconds" in bench.standing.reason

    bench.script = [DONE]
    assert await bench.restart() == "completed"


@simulated
async def test_time_with_no_worker_is_not_counted_as_outage(bench):
    await bench.submit([down(bench, 7300, [])])
    await bench.start_worker()
    await bench.until(lambda task: task.memory.outage)
    bench.worker.kill()
    await anyio.sleep(7200)

    assert await bench.restart() == "completed"


@simulated
async def test_a_pool_takes_the_task_up_again_after_a_long_pause(bench):
    await bench.submit([use("sleep", seconds=0), down(bench, 500, times := [], retry_after=600)], pool="p")
    await bench.join_pool("a")

    assert (await bench.rest(), len(times), len(bench.holders())) == ("completed", 2, 2)


@simulated
async def test_a_stop_ends_the_wait(bench):
    await bench.submit([down(bench, 10_000, times := [], retry_after=600)])
    await bench.start_worker()
    await bench.until(lambda task: task.memory.outage)
    await bench.command("stop")

    assert (await bench.rest(), len(times)) == ("stopped", 1)
    assert bench.events()[-1].at - bench.task.created_at < 60
    assert any(isinstance(event.body, ev.ExchangeClosed) for event in bench.events())


@each_api
def test_faults_that_pass_are_tried_again(agent, model, spec):
    model.script = [use("sleep", seconds=0)] * 3 + [DONE]
    in_stream = {"status": 200, "type": "overloaded_error", "message": "Overloaded"}
    model.faults = [{"status": 529, "message": "Overloaded"}, None, "cut", None, "drop", None, in_stream]

    assert (agent.run(spec).answer, model.answered) == ("done", [1, 2, 3, 4])
    assert [body["tries"] for body in agent.bodies("model_unavailable")] == [1] * 4


@each_api
@pytest.mark.parametrize(
    "fault",
    [
        {"status": 401, "message": "Incorrect API key provided: openai-secret anthropic-secret"},
        {"status": 429, "code": "insufficient_quota", "message": "You exceeded your current quota, check your plan"},
        {"status": 400, "message": "Your credit balance is too low to access the API"},
        {"status": 404, "message": "That model is gone"},
    ],
    ids=["key", "quota", "credit", "model"],
)
def test_what_waiting_cannot_cure_fails_at_once_in_the_servers_words(agent, model, spec, fault):
    model.outage = fault

    task = agent.run(spec)

    assert (task.status, len(model.requests)) == ("failed", 1)
    assert fault["message"][:26] in task.reason
    assert f"{spec.partition(':')[0].partition('-')[0]}-secret" not in task.reason


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (429, {"message": "Rate limit reached. Too many tokens a minute"}, Transient),
        (429, {"message": "You exceeded your current quota, check your billing. Please retry in 9s"}, Transient),
        (429, {"message": "Request too large for gpt on tokens per min: Limit 30000, Requested 50000"}, Overflow),
        (402, {"message": "Insufficient Balance"}, ModelError),
        (502, "<html>Bad gateway</html>", Transient),
        (500, {"message": "upstream request failed: context deadline exceeded"}, Transient),
        (200, {"message": "The request took too long to complete"}, Transient),
        (503, None, Transient),
        (500, {"message": "Context size has been exceeded."}, Overflow),
        (500, {"message": "image input is not supported"}, BadRequest),
        (400, {"message": "Provider returned error", "metadata": {"raw": "prompt is too long"}}, Overflow),
        (400, {"message": "max_tokens: 99999 > 64000, which is the maximum allowed"}, BadRequest),
        (200, {"code": 429, "message": "slow down"}, Transient),
        (200, {"code": "context_length_exceeded", "type": "invalid_request_error", "message": "no"}, Overflow),
        (200, {"code": "context_length_exceeded", "message": "no"}, Overflow),
        (200, {"code": "invalid_prompt", "message": "flagged"}, ModelError),
    ],
)
def test_what_each_error_means(status, error, kind):
    assert type(failures.from_response(status, {"error": error}, {}, "KEY")) is kind


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after-ms": "1500", "retry-after": "2"}, 1.5),
        ({"retry-after": "Tue, 29 Dec 2026 10:01:00 GMT", "date": "Tue, 29 Dec 2026 10:00:00 GMT"}, 60),
        *(({"retry-after": odd}, None) for odd in ("soon", "-1", "inf", "nan")),
    ],
)
def test_retry_after_in_each_form(headers, seconds):
    assert failures.from_response(429, None, headers, "KEY").retry_after == seconds


def test_a_server_that_is_not_there_yet_is_waited_for_as_long_as_the_setting_allows(agent, monkeypatch, closed_port):
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://me:hunter2@127.0.0.1:{closed_port}/v1")

    task = agent.run(CHAT, outage_seconds=1)

    assert (task.status, bool(agent.bodies("model_unavailable"))) == ("failed", True)
    assert f"cannot reach the model's server at http://127.0.0.1:{closed_port}" in task.reason
    assert "hunter2" not in str(agent.events)


def test_an_address_that_is_no_model_fails_at_once(agent, model, monkeypatch):
    class Page(Server):
        def handle(self, exchange):
            exchange.reply("Welcome", headers={"Content-Type": "text/html"})

    with Page() as page:
        monkeypatch.setenv("OPENAI_BASE_URL", page.url)
        assert "Welcome" in agent.run(CHAT).reason
    monkeypatch.setenv("OPENAI_BASE_URL", "localhost:11434")
    with pytest.raises(ModelError, match="must begin with http"):
        agent.run(CHAT)


class Socks(socketserver.BaseRequestHandler):
    """SOCKS5 to a port of this machine."""

    def handle(self):
        def copy(source, sink):
            with suppress(OSError):
                while data := source.recv(65536):
                    sink.sendall(data)

        self.request.recv(64)
        self.request.sendall(b"\x05\x00")
        port = int.from_bytes(self.request.recv(300)[-2:])
        self.server.ports.append(port)
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            self.request.sendall(b"\x05\x00\x00\x01" + bytes(6))
            threading.Thread(target=copy, args=(self.request, upstream), daemon=True).start()
            copy(upstream, self.request)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [CHAT, MESSAGES])
def test_a_socks_proxy_works_and_one_of_another_kind_is_named(rig, model, spec):
    model.script, run = [DONE], rig.task(spec, tools=None, workspace=False)
    rig.env = {name: value for name, value in rig.env.items() if not name.upper().endswith("_PROXY")}
    assert "ALL_PROXY" in rig.cli(*run, env={"ALL_PROXY": "socks4://127.0.0.1:1"}, status=1).json["reason"]

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks) as proxy:
        proxy.ports, proxy.daemon_threads = [], True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        task = rig.cli(*run, env={"ALL_PROXY": f"socks5://127.0.0.1:{proxy.server_address[1]}"}).json
        proxy.shutdown()

    assert (task["answer"], proxy.ports) == ("done", [model.server_port])
