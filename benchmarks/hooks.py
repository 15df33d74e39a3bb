"""What `wrap` adds to a tool call of Pi and of Codex. See docs/how-it-works/benchmarks.md.

tests/adapters/real_agents.sh python benchmarks/hooks.py
"""

import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from measuring import compile_our_source, spread
from support.real_agents import AgentsModel, Codex, Pi, RealAgent
from support.rig import Rig
from support.wrapping import wrap

CALLS, ROUNDS = 40, 3


def call_ms(kind: type[RealAgent], *, is_wrapped: bool) -> float:
    """The median time from one request to the model until the next, with a call between them that changes a file."""
    with tempfile.TemporaryDirectory() as folder, AgentsModel() as model:
        rig, times = Rig(Path(folder)), []
        agent = kind(rig, model)

        def play(_: dict) -> dict:
            times.append(time.monotonic())
            return (
                agent.shell(f"echo {len(times)} >> {rig.workspace}/log") if len(times) <= CALLS else {"text": "Done."}
            )

        model.play, command = play, agent.command("Work.")
        try:
            (rig.start(*wrap(rig, *command)) if is_wrapped else rig.launch(command)).wait()
        finally:
            rig.close()
        assert len((rig.workspace / "log").read_text().split()) == CALLS
        return 1000 * statistics.median(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    compile_our_source()
    for kind in (Pi, Codex):
        rounds = [(call_ms(kind, is_wrapped=False), call_ms(kind, is_wrapped=True)) for _ in range(ROUNDS)]
        bare, wrapped = zip(*rounds, strict=True)
        added = [ours - theirs for theirs, ours in rounds]
        print(f"{kind.__name__}, ms a call: bare {spread(bare)}; wrapped {spread(wrapped)}; added {spread(added)}")


if __name__ == "__main__":
    main()
