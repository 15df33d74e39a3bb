"""Commands that try recovery under faults: `lab`, `simulate` and `rehearse`."""

import os
import shlex
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, astuple
from pathlib import Path
from typing import TYPE_CHECKING

import click

from deadreckon.cli.command import cli
from deadreckon.cli.terminal import inform, print_json, print_result, print_text, progress_bar, reserve_stdout, table
from deadreckon.errors import UsageError

if TYPE_CHECKING:
    from deadreckon.testing.lab.experiment import Measures, PolicyResult
    from deadreckon.testing.lab.load import Load

_MOST_EPISODES = 100_000
_FAILURES_SHOWN = 20


def _print_measures(title: str, label: str, rows: "dict[str, Measures]") -> None:
    from deadreckon.testing.lab.experiment import HEADER

    print_text(f"{title}\n{table((label, *HEADER), [(name, *astuple(each)) for name, each in rows.items()])}\n")


def _print_tables(results: "list[PolicyResult]", loads: "list[Load]", *, of_each_policy: bool) -> None:
    from deadreckon.testing.lab import experiment, load

    for contracts, title in experiment.CONTRACTS.items():
        if totals := {r.policy: r.total for r in results if r.contracts == contracts}:
            _print_measures(title, "POLICY", totals)
    for result in results:
        if result.contracts == "own" and (of_each_policy or result.policy == "deadreckon"):
            title = f"{result.policy}, {experiment.CONTRACTS['own'].lower()}"
            _print_measures(title, "FAULT", result.by_fault)
            _print_measures(title, "SERVICE", result.by_service)
    print_text(f"{experiment.LEGEND}\n\nLoad: {load.CALLERS} callers meet an outage of {load.OUTAGE_SECONDS:g} s")
    rows = [(e.retries, "yes" if e.jitter else "no", e.calls, e.peak, e.served, e.seconds) for e in loads]
    print_text(table(("RETRIES", "JITTER", "CALLS", "PEAK A SECOND", "SERVED", "LAST CALL S"), rows))


@cli.command()
@click.option("--seed", default=0, type=click.IntRange(0), metavar="N", help="Decides every world.  [default: 0]")
@click.option(
    "--episodes",
    type=click.IntRange(1, _MOST_EPISODES),
    metavar="N",
    help="Worlds for each policy.  [default: one for each pair of service and fault]",
)
@click.option("--policy", multiple=True, metavar="NAME", help="Only this policy, broken down. Repeatable.")
@click.option("--service", multiple=True, metavar="NAME", help="Only this service. Repeatable.")
@click.option("--fault", multiple=True, metavar="NAME", help="Only this fault. Repeatable.")
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE", help="Write an SVG chart.")
def lab(seed: int, episodes: int | None, chart: Path | None, as_json: bool, **only: tuple[str, ...]) -> None:
    """Compare retry policies with deadreckon under the same faults, by simulated services' own record.

    Examples:
      deadreckon lab --chart lab.svg
      deadreckon lab --fault late-up-to-2h --service mail --episodes 20
    """
    from deadreckon.testing.lab import choice, experiment, load, worlds
    from deadreckon.testing.lab.chart import svg

    policies, pairs = choice.policies(only["policy"], inform), choice.pairs(only["service"], only["fault"])
    if chart is not None and not chart.parent.is_dir():
        raise UsageError(f"there is no folder {chart.parent} for the chart. Make it, or give --chart another path.")
    episodes, played = episodes or len(pairs), list[experiment.Episode]()
    with progress_bar("worlds") as advance:
        for done, world in enumerate(worlds.draw(seed, episodes, pairs), 1):
            played += experiment.run([world], policies)
            advance(done, episodes)
    results, loads = experiment.results(played), load.measure(seed)
    if as_json:
        found = {"results": list(map(asdict, results)), "load": list(map(asdict, loads))}
        print_json({"version": 1, "seed": seed, "episodes": episodes, "agents": "scripted", **found})
    else:
        _print_tables(results, loads, of_each_policy=bool(only["policy"]))
    if chart is not None:
        chart.write_text(svg(results, seed), encoding="utf-8")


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


@cli.command()
@click.argument("plan", required=False)
@click.option(
    "--only",
    multiple=True,
    metavar="NAME",
    help="A check (reset, key, lookup, crash, revoke), an action, or CHECK:ACTION. Repeatable.",
)
@click.option("--check", is_flag=True, help="Check the plan and say what it would do. Call nothing.")
@click.option("--evidence", metavar="DIR", help="Where the evidence goes.  [default: rehearsals/TIME in the home]")
@click.option("--init", "template", metavar="DIR", help="Copy the local plan here, as a start for your own.")
def rehearse(
    plan: str | None, only: tuple[str, ...], check: bool, evidence: str | None, template: str | None, as_json: bool
) -> int:
    """Try your tools through a reset, crashes and a revocation, and compare with what a plan expects.

    Every call is real, so use disposable accounts. With no PLAN it runs one that needs nothing but this machine.
    It exits with 1 if a result differs, or cannot be had.

    Examples:
      deadreckon rehearse
      deadreckon rehearse --init rehearsal
      deadreckon rehearse rehearsal/plan.toml --check
      deadreckon rehearse rehearsal/plan.toml --only key --only lookup --json
    """
    if template is not None and (plan or only or check or evidence):
        raise click.UsageError("--init only copies the local plan. Run that with a second command.")
    from deadreckon.testing.rehearsal import runner

    if template is not None:
        copy = runner.copy_template(template)
        typed = shlex.quote(str(Path(template, copy.name).expanduser()))
        line = f"Wrote {', '.join(runner.TEMPLATE)}. To run it: deadreckon rehearse {typed}"
        print_result({"plan": str(copy), "files": runner.TEMPLATE}, line, as_json)
        return 0
    reserve_stdout()
    with runner.loaded(plan, only, evidence) as rehearsal:
        results, file = rehearsal.results, rehearsal.evidence_file
        intended = table(("CHECK", "EXPECTED", "IT WILL"), [(r.title, r.expected, r.does) for r in results], width=200)
        if check:
            print_result({"plan": rehearsal.plan, "results": results}, intended, as_json)
            return 0
        opening = f"Rehearsing {rehearsal.path if plan else 'the local plan'}, in a temporary home.\n\n{intended}\n"
        try:
            found = rehearsal.perform(lambda: inform(opening), inform if as_json else print_text)
        except KeyboardInterrupt:
            inform(f"\nInterrupted. The marks of the calls so far are in {file}")
            raise
    good = sum(result.status == "as_expected" for result in results)
    line = f"\n{good} of {len(results)} results are as expected. Evidence: {file}"
    print_result(found.report(), line, as_json)
    return 0 if found.ok else 1
