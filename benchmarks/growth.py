"""Whether a long task slows down, and how soon it goes on after kill -9. See docs/benchmarks.md.

uv run python benchmarks/growth.py [--turns 10000] [--repeats 3] [--engines agent,own-loop]
"""

import argparse
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from comparison.effects import action_times, seconds_apart
from comparison.engines import ENGINES, Ours
from comparison.options import positive, some_of
from comparison.work import Job
from deadreckon.host.home import Home
from measuring import compile_our_source, spread

OURS = [name for name, kind in ENGINES.items() if issubclass(kind, Ours)]


def await_saved_fold(engine: Ours, job: Job) -> None:
    """After the cache was deleted, the projector takes a few seconds to save the task again."""
    deadline = time.monotonic() + 60
    while not Home(engine.home).saved_fold(job.ids[0]).exists():
        if time.monotonic() > deadline:
            raise SystemExit("The projector saved no fold in a minute.")
        time.sleep(0.05)


def measure(engine: Ours, turns: int, repeats: int) -> dict[str, str]:
    """Each restart makes the action that the last kill cut off, and is killed in the next."""
    job = Job(str(engine.area), turns + 2 * repeats)
    engine.run(replace(job, kill_at=turns + 1))
    restarts = {}
    for turn in range(turns + 1, job.turns + 1):
        if from_stream := (turn - turns) % 2 == 0:
            shutil.rmtree(engine.home / "cache", ignore_errors=True)
        else:
            await_saved_fold(engine, job)
        started, _ = engine.run(replace(job, kill_at=turn + 1 if turn < job.turns else None))
        restarts[turn] = from_stream, started
    times = action_times(job)
    # At 10,000 turns a window lasts longer than the projector gathers, so that both have its work in them.
    first, width = turns // 100, turns // 10
    early, late = (1000 * seconds_apart(times[start : start + width]) for start in (first, turns - width))

    def resumed(from_stream: bool) -> str:
        return spread([times[turn - 1] - started for turn, (kind, started) in restarts.items() if kind == from_stream])

    return {
        f"Turns {first + 1:,} to {first + width:,}, ms a turn": f"{early:.3g}",
        f"Turns {turns - width + 1:,} to {turns:,}, ms a turn": f"{late:.3g} ({late / early:.2f}x)",
        "From a restart to the next action, with the cache, s": resumed(from_stream=False),
        "The same from the stream alone, s": resumed(from_stream=True),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=positive, default=10_000)
    parser.add_argument("--repeats", type=positive, default=3, help="of each kind of restart")
    parser.add_argument("--engines", type=some_of(OURS), default=OURS, help=",".join(OURS))
    options = parser.parse_args()
    if options.turns < 200:
        parser.error("--turns must be at least 200, since a shorter task's fold is not saved")
    compile_our_source()
    for name in options.engines:
        with tempfile.TemporaryDirectory() as area, ENGINES[name].started(Path(area).resolve()) as engine:
            rows = [
                f"| {what} | {figure} |" for what, figure in measure(engine, options.turns, options.repeats).items()
            ]
        print(f"| {engine.label} | |", "|---|---|", *rows, "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
