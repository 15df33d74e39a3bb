"""An agent loop of your own. Kill it at any point, delete the workspace, and run it again.

uv run python examples/own_loop.py TASK_ID WORKSPACE
"""

import itertools
import json
import sys

import openai
from ticket_tools import file_ticket, write_note

import deadreckon

TOOLS = {tool.name: tool for tool in (write_note, file_ticket)}
OFFERED = [
    {"type": "function", "function": {"name": name, "parameters": tool.definition.parameters}}
    for name, tool in TOOLS.items()
]
ask = openai.OpenAI().chat.completions.create

with deadreckon.connect() as client, client.task(sys.argv[1], workspace=sys.argv[2]) as task:
    messages = [{"role": "user", "content": "The build is red. Note that down, and file a ticket."}]
    for turn in itertools.count(1):
        reply = task.turn(f"turn-{turn}", ask, model="gpt-5", messages=messages, tools=OFFERED)
        messages.append(message := reply["choices"][0]["message"])
        if not message["tool_calls"]:
            break
        for index, call in enumerate(message["tool_calls"]):
            tool, arguments = TOOLS[call["function"]["name"]], json.loads(call["function"]["arguments"])
            repeat_of = arguments.pop("repeat_of", None)
            try:
                result = task.perform(f"call-{turn}-{index}", tool, arguments, guard_repeats=True, repeat_of=repeat_of)
            except deadreckon.CallFailed as failure:
                result = failure.for_model
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
    task.answer = message["content"]
    print(task.answer)
