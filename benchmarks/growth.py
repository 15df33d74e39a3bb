"""Whether a long task slows down, and how soon it goes on after kill -9. See docs/how-it-works/benchmarks.md.

uv run python benchmarks/growth.py [--turns 10000] [--repeats 5] [--engines agent,own-loop]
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
    """The projector saves a long task every few seconds."""
    deadline = time.monotonic() + 60
    while not Home(engine.home).saved_fold(job.ids[0]).exists():
        if time.monotonic() > deadline:
            raise SystemExit("The projector saved no fold in a minute.")
        time.sleep(0.05)


def measure(engine: Ours, turns: int) -> dict[str, float]:
    """Each restart makes the action that the last kill cut off."""
    job = Job(str(engine.area), turns + 2)
    engine.run(replace(job, kill_at=turns + 1))
    await_saved_fold(engine, job)
    with_cache, _ = engine.run(replace(job, kill_at=turns + 2))
    shutil.rmtree(engine.home / "cache", ignore_errors=True)
    from_stream, _ = engine.run(job)
    times = action_times(job)
    # At 10,000 turns a window lasts longer than the projector gathers, so that both have its work in them.
    first, width = turns // 100, turns // 10
    early, late = (1000 * seconds_apart(times[start : start + width]) for start in (first, turns - width))
    return {
        f"Turns {first + 1:,} to {first + width:,}, ms a turn": early,
        f"Turns {turns - width + 1:,} to {turns:,}, ms a turn": late,
        "Late to early": late / early,
        "From a restart to the next action, with the cache, s": times[-2] - with_cache,
        "The same from the stream alone, s": times[-1] - from_stream,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=positive, default=10_000)
    parser.add_argument("--repeats", type=positive, default=5)
    parser.add_argument("--engines", type=some_of(OURS), default=OURS, help=",".join(OURS))
    options = parser.parse_args()
    if options.turns < 200:
        parser.error("--turns must be at least 200, since a shorter task's fold is not saved")
    compile_our_source()
    for name in options.engines:
        runs = []
        for _ in range(options.repeats):
            with tempfile.TemporaryDirectory() as area, ENGINES[name].started(Path(area).resolve()) as engine:
                runs.append(measure(engine, options.turns))
        rows = [f"| {what} | {spread([run[what] for run in runs])} |" for what in runs[0]]
        print(f"| {engine.label} | |", "|---|---|", *rows, "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
