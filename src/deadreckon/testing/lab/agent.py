"""The scripted agent, which is the same above every policy. It knows only what its calls' results say."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from deadreckon.testing.lab.catalog import Json
from deadreckon.testing.lab.worlds import Fault, World

WORDS, OTHER_WORDS = "October close", "The close of October"
_RENAMED = re.compile(r"the field (\w+) is now called (\w+)")

Meaning = Literal["done", "failed", "unknown"]


class Result(NamedTuple):
    text: str
    is_error: bool = False

    @property
    def meaning(self) -> Meaning:
        if re.search(r"outcome (of \S+ is )?unknown", self.text):
            return "unknown"
        if re.search(r"took effect \d+ times", self.text):
            return "failed"
        has_happened = re.search(r"already happened as|has turned out to have happened\.", self.text)
        return "failed" if self.is_error and not has_happened else "done"


def next_call(world: World, results: Sequence[Result]) -> Json | None:
    """The arguments of its next call, or None when it stops and reports its last result."""
    arguments = world.service.arguments(WORDS)
    if len(results) != 1:
        return None if results else arguments
    if renamed := _RENAMED.search(results[0].text):
        return {renamed[2] if name == renamed[1] else name: value for name, value in arguments.items()}
    if world.fault == Fault.AGENT_REWORDS and results[0].meaning == "unknown":
        return world.service.arguments(OTHER_WORDS)
    return arguments if world.fault == Fault.AGENT_REPEATS else None
