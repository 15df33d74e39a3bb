"""A LangGraph agent. Kill it at any point, delete the workspace, and run it again.

uv run python examples/langgraph_agent.py TASK_ID WORKSPACE
"""

import sys

import langsmith
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from ticket_tools import file_ticket, write_note

import deadreckon
from deadreckon.adapters.langgraph import durable, ledgered, recorded

langsmith.configure(enabled=False)
model = ChatOpenAI(model="gpt-6.2-sol", use_responses_api=True)
agent = create_agent(recorded(model), ledgered([write_note, file_ticket]))

with deadreckon.connect() as client, client.task(sys.argv[1], workspace=sys.argv[2]) as task:
    state = durable(agent, task).invoke({"messages": "The build is red. Note that down, and file a ticket."})
    task.answer = state["messages"][-1].text
    print(task.answer)
