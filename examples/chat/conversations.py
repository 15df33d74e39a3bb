"""The agent, and the program that is one conversation with it. PAYMENTS_URL names a service that honours keys."""

import logging
import os
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable
from functools import partial
from itertools import count

import httpx2
from pydantic import BaseModel, Field
from pydantic_ai import (
    Agent,
    AgentRunError,
    AgentStreamEvent,
    ModelMessagesTypeAdapter,
    PartDeltaEvent,
    PartStartEvent,
    RunContext,
    TextPart,
    TextPartDelta,
    capture_run_messages,
)

import deadreckon
from deadreckon.adapters.pydantic_ai import Durability

REMEMBERED = 20
"""How many of the latest exchanges the model is given."""
SORRY = "Sorry, I could not finish that. Please ask again."

Publish = Callable[[str], Awaitable[None]]


class Message(BaseModel):
    id: str = Field(pattern=r"^[\w-]{1,64}$")
    text: str = Field(min_length=1, max_length=10_000)


@deadreckon.tool(key_ttl=86_400, approval=True)
def refund(call: deadreckon.Call, order: str) -> dict:
    """Refund an order."""
    body, key = {"text": f"refund {order}"}, {"Idempotency-Key": call.key}
    return httpx2.post(os.environ["PAYMENTS_URL"], json=body, headers=key).raise_for_status().json()


async def show_tokens(ctx: RunContext[Publish], events: AsyncIterable[AgentStreamEvent]) -> None:
    async for event in events:
        match event:
            case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                await ctx.deps(text)


agent = Agent(
    "openai-responses:gpt-6.2-sol",
    instructions="You answer the customers of a shop.",
    capabilities=[Durability(tools=[refund], event_stream_handler=show_tokens)],
)


async def answer(message: Message, earlier: deque[dict], publish: Publish) -> dict:
    history = ModelMessagesTypeAdapter.validate_python([each for exchange in earlier for each in exchange["messages"]])
    run = f"run-{message.id}"  # fixed, so that a run which was cut off finds its turns and calls again
    with capture_run_messages() as messages:  # so that a refund is remembered even if the model then fails
        try:
            reply = (await agent.run(message.text, message_history=history, run_id=run, deps=publish)).output
        except AgentRunError as error:
            logging.warning("no answer to %s: %s", message.id, error)
            reply = SORRY
    new = ModelMessagesTypeAdapter.dump_python([each for each in messages if each.run_id == run], mode="json")
    return {"id": message.id, "text": message.text, "reply": reply, "messages": new}


@deadreckon.program
async def conversation(task: deadreckon.Task) -> None:
    earlier = deque[dict](maxlen=REMEMBERED)
    for n in count():
        message = await task.receive(f"message/{n}", topic="customer", returns=Message)
        name = f"exchange/{message.id}"
        # The program starts from its top each time that it wakes. What has been answered is only read.
        if (exchange := await task.recall(name)) is None:
            exchange = await task.record(name, await answer(message, earlier, partial(task.publish, name)))
        earlier.append(exchange)
