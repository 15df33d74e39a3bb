"""An agent on the SDK's own client, in front of `deadreckon mcp` as a process or of the proxy in this one."""

import sys
from contextlib import asynccontextmanager

import anyio
from mcp import Client, StdioServerParameters, stdio_client
from mcp.shared.memory import create_client_server_memory_streams

from deadreckon.adapters.mcp_proxy import proxy
from deadreckon.concurrency.groups import background_tasks
from deadreckon.config import settings


def words(result):
    return "\n".join(block.text for block in result.content if block.type == "text")


@asynccontextmanager
async def over_stdio(rig, *arguments):
    command = ["-P", "-m", "deadreckon", "mcp", *map(str, arguments)]
    parameters = StdioServerParameters(command=sys.executable, args=command, env=rig.env, cwd=rig.root)
    with open(rig.root / "proxy.err", "a") as errors:
        async with Client(stdio_client(parameters, errors)) as agent:
            yield agent
    assert "Traceback" not in (rig.root / "proxy.err").read_text()


@asynccontextmanager
async def in_process(client, task_id, folder, toml, **options):
    (folder / "proxy.toml").write_text(toml)
    servers = settings.read_file(folder / "proxy.toml")["mcp"]

    @asynccontextmanager
    async def transport():
        async with create_client_server_memory_streams() as (ours, theirs), background_tasks() as group:
            group.start_soon(running.serve, *theirs)
            yield ours

    async with proxy.running(client, task_id, servers) as running, Client(transport(), **options) as agent:
        yield agent


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.01)
