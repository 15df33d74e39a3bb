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
    {"type": "function", "name": name, "parameters": tool.definition.parameters, "strict": False}
    for name, tool in TOOLS.items()
]
responses = openai.OpenAI().responses


def ask(items):
    # The log keeps the model's reasoning, so a later run needs nothing that the provider stored.
    options = {"store": False, "include": ["reasoning.encrypted_content"]}
    return responses.create(model="gpt-6.2-sol", input=items, tools=OFFERED, **options).to_dict()


with deadreckon.connect() as client, client.task(sys.argv[1], workspace=sys.argv[2]) as task:
    items = [{"role": "user", "content": "The build is red. Note that down, and file a ticket."}]
    for turn in itertools.count(1):
        output = task.turn(f"turn-{turn}", ask, items)["output"]
        items += output
        if not (calls := [item for item in output if item["type"] == "function_call"]):
            break
        for index, call in enumerate(calls):
            tool, arguments = TOOLS[call["name"]], json.loads(call["arguments"])
            repeat_of = arguments.pop("repeat_of", None)
            try:
                result = task.perform(f"call-{turn}-{index}", tool, arguments, guard_repeats=True, repeat_of=repeat_of)
            except deadreckon.CallFailed as failure:
                result = failure.for_model
            items.append({"type": "function_call_output", "call_id": call["call_id"], "output": json.dumps(result)})
    parts = [part for item in output if item["type"] == "message" for part in item["content"]]
    task.answer = "".join(part.get("text") or part.get("refusal", "") for part in parts)
    print(task.answer)
