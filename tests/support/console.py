"""The console's real server, asked with no socket."""

import json
from contextlib import asynccontextmanager

import httpx2
from msgspec.structs import replace

from deadreckon.client.control import ControlClient
from deadreckon.console.api import ConsoleApi
from deadreckon.console.server import ConsoleSite

HOST = "127.0.0.1:7878"


class Console:
    def __init__(self, site):
        self.transport = httpx2.ASGITransport(site.app)

    async def send(self, path, body=None, query=(), **headers):
        headers = {"host": HOST, "authorization": "Bearer right"} | {k.replace("_", "-"): v for k, v in headers.items()}
        data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
        request = httpx2.Request(
            "GET" if body is None else "POST", f"http://{HOST}{path}", params=dict(query), content=data
        )
        del request.headers["host"]
        request.headers.update({name: value.encode("latin-1") for name, value in headers.items() if value is not None})
        response = await self.transport.handle_async_request(request)
        await response.aread()
        return response

    async def get(self, path, **query):
        response = await self.send(f"/api/{path}", query={name: str(value) for name, value in query.items()})
        assert response.status_code == 200, response.content
        return json.loads(response.content)


@asynccontextmanager
async def opened(bench, **settings):
    api = ConsoleApi(ControlClient((await bench.world.start(replace(bench.settings, **settings))).context))
    async with api.watching():
        yield Console(ConsoleSite(api, "right", ["Ops.example"]))


def start_console(rig, *flags, **options):
    console = rig.start("console", "--listen", "0", "--json", *flags, **options).says("token")
    return console, console.json["url"]
