"""The `simulate` command."""

import os
from collections import Counter
from contextlib import suppress

import click

from deadreckon.cli.command import cli
from deadreckon.cli.terminal import inform, print_json, print_text, progress_bar, table

_FAILURES_SHOWN = 20


@cli.command()
@click.option("--seed", default=0, type=click.IntRange(0), metavar="N", help="The first run's seed.  [default: 0]")
@click.option("--runs", default=200, type=click.IntRange(1), metavar="N", help="How many seeds.  [default: 200]")
@click.option("--jobs", type=click.IntRange(1, 256), metavar="N", help="Processes to use.  [default: one a core]")
@click.option("--trace", is_flag=True, help="Run the one seed, and print its faults and events.")
def simulate(seed: int, runs: int, jobs: int | None, trace: bool, as_json: bool) -> int:
    """Run the real services on virtual time under seeded faults, and check every promise at every step.

    It exits with 1 if a promise is broken, and prints the command that replays that run.

    Examples:
      deadreckon simulate --runs 1000
      deadreckon simulate --seed 159 --trace
    """
    from deadreckon.testing.simulator import runner

    counts, failures, done = Counter[str](), {}, 0
    seeds = range(seed, seed + (1 if trace else runs))
    results = [runner.run_one(seed, trace=True)] if trace else runner.run_many(seeds, jobs or os.cpu_count() or 1)
    with suppress(KeyboardInterrupt), progress_bar("runs") as advance:  # what has run so far still counts
        for result in results:
            counts.update(result.counts)
            done += 1
            for at, line in result.trace:
                (inform if as_json else print_text)(f"{at:8.3f} {line}")
            if result.breaches:
                failures[result.seed] = result.breaches
                if len(failures) <= _FAILURES_SHOWN:
                    inform(f"{result.breaches[0]}\n  deadreckon simulate --seed {result.seed} --trace")
            advance(done, len(seeds))
    if as_json:
        print_json({"version": 1, "seed": seed, "runs": done, "failures": failures, "counts": dict(counts)})
    else:
        print_text(table(("WHAT", "TIMES"), sorted(counts.items())))
        print_text(f"\n{done} runs from seed {seed}: {len(failures) or 'none'} broke a promise")
    return 1 if failures else 0 if done == len(seeds) else 130
