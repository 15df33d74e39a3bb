"""The scripted agent, which is the same above every policy. No language model takes part."""

from typing import Literal

from deadreckon.testing.lab.worlds import Fault, World

CallResult = Literal["done", "failed", "unknown", "new schema"]


def next_call(world: World, results: list[CallResult]) -> int | None:
    """The schema to make a new call with. None when it stops, and reports its last result."""
    if not results or (world.fault == Fault.AGENT_REPEATS and len(results) == 1):
        return 1
    return 2 if results[-1] == "new schema" else None
