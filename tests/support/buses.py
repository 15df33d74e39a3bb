from contextlib import asynccontextmanager

from deadreckon.bus.nats_bus import NatsBus


@asynccontextmanager
async def connected(url):
    async def locate():
        return url

    bus = NatsBus(locate)
    await bus.connect()
    try:
        yield bus
    finally:
        await bus.close()
