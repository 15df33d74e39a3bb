"""Turns CI's signed webhook into a message for the task that waits for it. That task need not be running.

CI_SECRET=... uv run uvicorn --app-dir examples/nightly webhook:app
"""

import hmac
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import deadreckon
from deadreckon.errors import NotFound, Refused

SECRET = os.environ["CI_SECRET"].encode()


@asynccontextmanager
async def lifespan(_: Starlette) -> AsyncIterator[dict]:
    async with deadreckon.connect() as client:
        yield {"client": client}


async def deliver(request: Request) -> Response:
    expected = "sha256=" + hmac.new(SECRET, await request.body(), "sha256").hexdigest()
    if not hmac.compare_digest(expected.encode(), request.headers.get("X-Signature", "").encode()):
        return Response("The signature does not match.", 401)
    ended = await request.json()
    verdict = {"passed": ended["passed"], "log": ended["log"][-20_000:]}
    # A task that is gone or has finished wants nothing more. Any other error is a 500, so CI delivers again.
    with suppress(NotFound, Refused):
        await request.state.client.get(ended["task"]).send(verdict, topic=f"ci-{ended['run']}", id=ended["delivery"])
    return Response(status_code=204)


app = Starlette(routes=[Route("/ci", deliver, methods=["POST"])], lifespan=lifespan)
