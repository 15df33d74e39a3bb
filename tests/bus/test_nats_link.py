import anyio
import pytest

from deadreckon.bus.nats_bus import NatsBus
from deadreckon.errors import Unavailable
from deadreckon.schemas import subjects
from support.buses import connected

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("verdict", [b"-ERR 'Authorization Violation'\r\n", b"PONG\r\n", b""])
async def test_a_login_that_the_server_is_slow_to_judge_is_not_taken_for_a_connection(verdict):
    """A server pings after two seconds, even while it still waits for control's verdict on a token."""

    async def serve(stream):
        async with stream:
            await stream.send(b'INFO {"version": "2.15.1", "max_payload": 1048576}\r\n')
            await stream.receive()
            await stream.send(b"PING\r\n" + verdict)

    async def locate():
        return f"nats://127.0.0.1:{listener.extra(anyio.abc.SocketAttribute.local_port)}"

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener, anyio.create_task_group() as group:
        group.start_soon(listener.serve, serve)
        with pytest.raises(Unavailable, match="did not confirm the login"):
            await NatsBus(locate).connect()
        group.cancel_scope.cancel()


async def test_a_request_to_an_agent_on_the_same_connection_does_not_pass_the_server(nats_url):
    subject = subjects.work("agent", "w")

    async def serve(bus, reply, task_status):
        async with bus.subscribe(subject, "agent") as requests:
            task_status.started()
            await bus.publish((await anext(requests)).reply, reply)

    async with connected(nats_url) as bus, connected(nats_url) as other, other.subscribe(subject) as passing:
        async with anyio.create_task_group() as group:
            await group.start(serve, other, b"far")
            await group.start(serve, bus, b"near")
            assert await bus.request(subject, b"first", 5) == b"near"
            await anyio.wait_all_tasks_blocked()
            await bus.check().flush(5)
            assert await bus.request(subject, b"once ours has left", 5) == b"far"
        assert (await anext(passing)).data == b"once ours has left"
