"""A pydantic-ai agent. Kill it at any point, delete the workspace, and run it again.

uv run python examples/pydantic_ai_agent.py TASK_ID WORKSPACE
"""

import os
import sys

from pydantic_ai import Agent
from ticket_tools import file_ticket

import deadreckon
from deadreckon.adapters.pydantic_ai import Durability, current_call

durability = Durability(tools=[file_ticket], contracts={"write_note": {"effect": "workspace"}})
agent = Agent("openai-responses:gpt-6.2-sol", capabilities=[durability])


@agent.tool_plain
def write_note(path: str, text: str) -> str:
    """Write a note in the workspace."""
    (current_call().workspace / os.path.basename(path)).write_text(text)
    return "written"


with deadreckon.connect() as client, client.task(sys.argv[1], workspace=sys.argv[2]) as task:
    task.answer = agent.run_sync("The build is red. Note that down, and file a ticket.").output
    print(task.answer)
