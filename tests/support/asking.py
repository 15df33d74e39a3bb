"""Our agent in this process, on a real stack, asking the stand-in for the providers."""

from itertools import count

import pytest

import deadreckon
from support.model_server import conversation

CHAT, RESPONSES, MESSAGES = "openai:local", "openai-responses:gpt-6.2-sol", "anthropic:claude-sonnet-5-5"
each_api = pytest.mark.parametrize("spec", [CHAT, RESPONSES, MESSAGES], ids=["chat", "responses", "messages"])


class Agent:
    def __init__(self, task_id):
        self.id = task_id

    def run(self, spec, *tools, workspace=None, send=None, **settings):
        """Run or resume the task until it rests."""
        with deadreckon.connect(**settings) as client:
            if send:
                client.get(self.id).send(send)
            handle = client.submit("do it", id=self.id, model=spec, tools=tools, workspace=workspace)
            self.events = list(handle.events())
            return handle.show()

    def bodies(self, kind):
        return [event.body for event in self.events if event.type == kind]


def in_order(replies):
    """For `play`: one reply a request, whatever a compaction has done to the conversation."""
    turns = count()
    return lambda body: replies[next(turns)] if "tools" in body else {"text": "a summary"}


def extends(request, earlier):
    parts, before = conversation(request), conversation(earlier)
    return parts[: len(before)] == before and request.get("tools") == earlier.get("tools")
