"""A user's agent: `on_pydantic_ai.py TASK WORKSPACE`."""

import sys

from pydantic_ai import Agent
from tools import post

import deadreckon
from deadreckon.adapters.pydantic_ai import Durability, current_call


def note(text: str) -> str:
    """Make an empty file."""
    (current_call().workspace / text).touch()
    return "noted"


durability = Durability(tools=[post], contracts={"note": {"effect": "workspace"}})
agent = Agent("openai-responses:any", tools=[note], capabilities=[durability])

with deadreckon.connect() as client, client.task(sys.argv[1], workspace=sys.argv[2]) as task:
    task.answer = agent.run_sync("Post it all ✓").output
