import logging
import signal
from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest
from starlette.responses import Response
from starlette.routing import request_response

from deadreckon.errors import UsageError
from deadreckon.host import web_server


@asynccontextmanager
async def served(respond):
    listener = web_server.listen("0")
    async with (
        web_server.serving(request_response(respond), listener) as url,
        httpx2.AsyncClient(base_url=url, trust_env=False) as client,
    ):
        yield client, listener.getsockname()
    assert listener.fileno() == -1


def test_it_is_on_loopback_leaves_signals_alone_and_logs_only_a_bug(caplog):
    async def respond(request):
        return Response(str(1 // int(request.query_params["by"])))

    async def main():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        async with served(respond) as (client, (host, _)):
            assert (host, (await client.get("/?by=1")).text) == ("127.0.0.1", "1")
            assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
            assert (await client.get("/?by=0")).status_code == 500

    caplog.set_level(logging.DEBUG)
    anyio.run(main)
    [record] = [record for record in caplog.records if record.name.startswith(("uvicorn", "deadreckon"))]
    assert (record.name, record.exc_info[0]) == (web_server.__name__, ZeroDivisionError)


@pytest.mark.parametrize("sent", [b"", b"GET / HT", b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nhalf"])
def test_a_request_that_stalls_is_dropped_and_a_slow_answer_is_not(sent, monkeypatch, caplog):
    async def main():
        asked, dropped = anyio.Event(), anyio.Event()

        async def respond(request):
            await request.body()
            asked.set()
            await dropped.wait()
            return Response("late")

        async with served(respond) as (_, address), await anyio.connect_tcp(*address) as patient:
            await patient.send(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
            await asked.wait()
            async with await anyio.connect_tcp(*address) as stalled:
                if sent:
                    await stalled.send(sent)
                assert [piece async for piece in stalled] == []
            dropped.set()
            assert b" 200 " in await patient.receive()

    monkeypatch.setattr(web_server, "_SILENT_SECONDS", 0.5)
    anyio.run(main)
    assert not caplog.records


def test_it_ends_without_waiting_for_an_answer():
    async def main():
        asked = anyio.Event()

        async def respond(request):
            asked.set()
            await anyio.sleep_forever()

        async with served(respond) as (_, address):
            waiting = await anyio.connect_tcp(*address)
            await waiting.send(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
            await asked.wait()
        async with waiting:
            assert b" 200 " not in b"".join([piece async for piece in waiting])

    anyio.run(main)


def test_an_address_that_cannot_be_had_is_refused():
    with web_server.listen("0") as taken, pytest.raises(UsageError, match=r"in use.*Choose another port"):
        web_server.listen(str(taken.getsockname()[1]))
    for address in ("", "localhost", "70000", "127.0.0.1:-1"):
        with pytest.raises(UsageError, match="Write PORT, or HOST:PORT"):
            web_server.listen(address)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["--help", "list"])
def test_everyday_commands_do_not_import_it(rig, command):
    imports = rig.cli(command, env={"PYTHONPROFILEIMPORTTIME": "1"}).err
    assert "click.core" in imports and "starlette" not in imports and "uvicorn" not in imports
