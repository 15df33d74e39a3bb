"""A user's agent: `on_langgraph.py TASK WORKSPACE`."""

import sys

import langsmith
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from tools import post

import deadreckon
from deadreckon.adapters.langgraph import current_call, durable, ledgered, recorded


def note(text: str) -> str:
    """Make an empty file."""
    (current_call().workspace / text).touch()
    return "noted"


langsmith.configure(enabled=False)
model = ChatOpenAI(model="any", use_responses_api=True)
agent = create_agent(recorded(model), ledgered([note, post], {"note": {"effect": "workspace"}}))

with deadreckon.connect() as client, client.task(sys.argv[1], workspace=sys.argv[2]) as task:
    task.answer = durable(agent, task).invoke({"messages": "Post it all ✓"})["messages"][-1].text
