"""What each API is given to render, and the pieces that they render it with."""

import json
from dataclasses import dataclass

from support.model_server import parts


@dataclass
class Answer:
    request: dict
    index: int
    turn: int
    reply: dict
    usage: dict | None

    def calls(self, prefix):
        """The id, name, arguments and extra fields of each call."""
        taken = {parts.call_id(part) for part in parts.conversation(self.request)}
        for n, call in enumerate(self.reply.get("calls", ())):
            call_id = f"{prefix}_{self.turn}_{n}"
            if call_id in taken:  # a shortened history makes a turn's number come round again
                call_id += f"_{self.index}"
            arguments = call["args"] if isinstance(call["args"], str) else json.dumps(call["args"])
            yield call_id, call["tool"], arguments, call.get("extra", {})


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def named_event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"
