"""An agent in front of `deadreckon mcp`. The server keeps its record in the folder `mailbox`."""

from types import SimpleNamespace

import anyio

from support import mcp_agent


def ask(rig, *calls):
    """What it is told of each call in a script's form."""
    place = SimpleNamespace(root=rig.root, env=rig.env | {"DEADRECKON_CONFIG": str(rig.root / "programs/proxy.toml")})

    async def session():
        async with mcp_agent.over_stdio(place, "--id", "proxy") as agent:
            return [mcp_agent.words(await agent.call_tool(each["tool"], each["args"])) for each in calls]

    return anyio.run(session)
