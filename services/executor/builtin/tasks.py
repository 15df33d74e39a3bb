"""The tools that every task of our agent has, with a workspace or without."""

from typing import Annotated, Any

from msgspec import Meta

from deadreckon.projections.decide import waits
from deadreckon.projections.state.family import child_id
from deadreckon.schemas.contracts import MAX_SLEEP_SECONDS, RECEIVE_TOOL, SLEEP_TOOL
from deadreckon.schemas.subjects import is_name
from deadreckon.services.executor.builtin.files import Offset, page
from deadreckon.services.executor.lease import Lease
from deadreckon.tools.definition import Call, Rejected, Tool, tool
from deadreckon.tools.programs import Prompt, starting_child

Seconds = Annotated[float, Meta(ge=0, le=MAX_SLEEP_SECONDS)]


def _delegate(prompt: Prompt, tools: list[str] | None = None, files: bool = True) -> None:
    """Hand a part of the work to a child agent, and get its answer. It knows only the prompt, so say all that it needs.
    Calls in one reply work side by side. It has your tools, or only those that you name. It gets a copy of any files,
    unless files is false; its changes stay in that copy, so have it put what you need in its answer."""


delegate = starting_child(_delegate, "agent")


def tools(lease: Lease) -> list[Tool[..., Any]]:
    """`advance` does the waiting, by a timer that it derives from the log. These only say how it ended."""
    state = lease.state

    @tool(effect="none")
    async def read_result(op: str, offset: Offset = 0) -> str:
        """Read a page of an earlier operation's long result. offset is in bytes."""
        earlier = state.ledger.operations.get(op)
        if earlier is None or (payload := earlier.receipt or earlier.printed) is None:
            raise Rejected(f"{op} has no result")
        if earlier.write is not None:  # a result is in the log, where a reply's credentials must not be
            return payload.text
        child = state.family.children.get(child_id(state.id, earlier.key))
        data = await lease.context.unpack_bytes(state.id, (child and child.news and child.news.answer) or payload)
        return page(data[offset:], offset, len(data))

    @tool(effect="none", name=SLEEP_TOOL)
    async def sleep(call: Call, seconds: Seconds) -> str:
        """Wait this long. The wait survives restarts, so it may be hours or days. A message ends it early."""
        op = state.ledger.operations[call.op]
        slept = op.attempts[0].started_at - waits.began(state, op)
        if slept < seconds and waits.has_new_message(state, on_any_topic=True):
            return f"A message woke you after {max(slept, 0):.0f} of {seconds:g} s."
        return f"Slept for {seconds:g} s."

    @tool(effect="none", name=RECEIVE_TOOL)
    async def receive(call: Call, topic: str, timeout_seconds: Seconds) -> Any:
        """Take the next message that is sent to this task on a topic, as by a webhook. The wait survives restarts."""
        if waits.topic_taken(state, state.ledger.operations[call.op]) is not None:
            return state.mail[topic][0].content.value
        if not is_name(topic):
            raise Rejected("a topic is 1 to 64 of A-Z, a-z, 0-9, _ and -")
        if waits.has_new_message(state, on_any_topic=False):
            return f"The user has written to you, which ended the wait. No message has come on the topic {topic}."
        return f"No message came on the topic {topic} within {timeout_seconds:g} s."

    return [read_result, sleep, receive.in_role("receive"), delegate]
