"""A user's agent: `on_openai_agents.py TASK WORKSPACE`."""

import asyncio
import sys

from agents import Agent, Runner, function_tool, set_tracing_disabled
from tools import post

import deadreckon
from deadreckon.adapters.openai_agents import TaskSession, as_function_tool, current_call, durable


@function_tool
def note(text: str) -> str:
    """Make an empty file."""
    (current_call().workspace / text).touch()
    return "noted"


async def main():
    agent = Agent(name="poster", model="any", tools=[note, as_function_tool(post)])
    async with deadreckon.connect() as client, client.task(sys.argv[1], workspace=sys.argv[2]) as task:
        with durable(task, contracts={"note": {"effect": "workspace"}}):
            task.answer = (await Runner.run(agent, "Post it all ✓", session=TaskSession(task))).final_output


set_tracing_disabled(True)
asyncio.run(main())
