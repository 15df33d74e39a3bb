"""An agent of the OpenAI Agents SDK. Kill it at any point, delete the workspace, and run it again.

uv run python examples/openai_agents.py TASK_ID WORKSPACE
"""

import asyncio
import sys
from pathlib import Path

from agents import Agent, Runner, function_tool, set_tracing_disabled
from ticket_tools import file_ticket

import deadreckon
from deadreckon.adapters.openai_agents import TaskSession, as_function_tool, current_call, durable

set_tracing_disabled(True)


@function_tool
def write_note(path: str, text: str) -> str:
    """Write a note in the workspace."""
    (current_call().workspace / Path(path).name).write_text(text)
    return "written"


agent = Agent(name="on-call", model="gpt-6.2-sol", tools=[write_note, as_function_tool(file_ticket)])


async def main():
    async with deadreckon.connect() as client, client.task(sys.argv[1], workspace=sys.argv[2]) as task:
        with durable(task, contracts={"write_note": {"effect": "workspace"}}):
            prompt = "The build is red. Note that down, and file a ticket."
            result = await Runner.run(agent, prompt, session=TaskSession(task))
        task.answer = result.final_output
        print(task.answer)


asyncio.run(main())
