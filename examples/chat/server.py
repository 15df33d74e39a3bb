"""A chat backend that is its own worker. Each conversation is a task, which holds no memory between messages.

    PAYMENTS_URL=... uv run uvicorn --app-dir examples/chat server:app
    curl -N localhost:8000/chats/7 -d '{"id": "m1", "text": "Please refund order 12"}'
    deadreckon approve chat-7 op-1
    curl localhost:8000/chats/7

A POST answers in lines of JSON: tokens, and then the reply, or a status if that has to wait. If it breaks off, send it
again with the same id. There is no login here: put yours in front, and check that a chat and an order are the user's.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from conversations import Message, conversation
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

import deadreckon
from deadreckon.errors import NotFound


@asynccontextmanager
async def lifespan(_: Starlette) -> AsyncIterator[dict]:
    async with deadreckon.connect() as client, client.serve(conversation):
        yield {"client": client}


async def lines(chat: deadreckon.TaskHandle, message: Message) -> AsyncIterator[str]:
    name = f"exchange/{message.id}"
    async with chat.live(name) as tokens:
        await chat.send(message, topic="customer", id=message.id)
        async for token in tokens:
            yield json.dumps({"token": token}) + "\n"
    exchange = await chat.recall(name)
    yield json.dumps({"reply": exchange["reply"]} if exchange else {"status": (await chat.show()).status}) + "\n"


async def say(request: Request) -> Response:
    message = Message.model_validate_json(await request.body())
    chat = await request.state.client.start(conversation, id=f"chat-{request.path_params['chat']}")
    return StreamingResponse(lines(chat, message), media_type="application/x-ndjson")


async def history(request: Request) -> Response:
    exchanges = await request.state.client.get(f"chat-{request.path_params['chat']}").values("exchange/")
    return JSONResponse([{key: each[key] for key in ("id", "text", "reply")} for each in exchanges.values()])


def refuse(_: Request, error: Exception) -> Response:
    return JSONResponse({"error": str(error)}, 404 if isinstance(error, NotFound) else 400)


app = Starlette(
    routes=[Route("/chats/{chat}", say, methods=["POST"]), Route("/chats/{chat}", history)],
    exception_handlers=dict.fromkeys((ValidationError, deadreckon.UsageError, NotFound), refuse),
    lifespan=lifespan,
)
