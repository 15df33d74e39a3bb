"""The `lab` command."""

from collections.abc import Collection
from dataclasses import asdict, astuple
from pathlib import Path
from typing import TYPE_CHECKING

import click

from deadreckon.cli.command import cli
from deadreckon.cli.terminal import print_json, print_text, progress_bar, table
from deadreckon.errors import UsageError

if TYPE_CHECKING:
    from deadreckon.testing.lab.experiment import Measures, PolicyResult
    from deadreckon.testing.lab.load import Load

_MOST_EPISODES = 100_000
_HEADER = ("EPISODES", "SUCCESS", "ONCE", "DUPLICATES", "FALSE", "EVIDENT", "QUESTIONS", "CALLS", "MEDIAN S", "MEAN S")
_LEGEND = """\
The agents and the person are scripted. SUCCESS: each effect stands once at the end. ONCE: and it never had a duplicate.
FALSE: false claims of success. EVIDENT: those that a read would have refuted at the time. CALLS: the mean."""


def _chosen(option: str, asked: tuple[str, ...], known: Collection[str]) -> list[str]:
    wanted = {name.lower() for name in asked}
    if unknown := sorted(wanted - set(known)):
        raise UsageError(f"the lab has no {option} {unknown[0]!r}. Give --{option} one of: {', '.join(known)}.")
    return [name for name in known if name in wanted or not wanted]


def _print_measures(title: str, label: str, rows: "dict[str, Measures]") -> None:
    print_text(f"{title}\n{table((label, *_HEADER), [(name, *astuple(each)) for name, each in rows.items()])}\n")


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
    print_text(f"{_LEGEND}\n\nLoad: {load.CALLERS} callers meet an outage of {load.OUTAGE_SECONDS:g} s")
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
def lab(
    seed: int,
    episodes: int | None,
    policy: tuple[str, ...],
    service: tuple[str, ...],
    fault: tuple[str, ...],
    chart: Path | None,
    as_json: bool,
) -> None:
    """Compare retry policies with deadreckon under the same faults, by simulated services' own record.

    Examples:
      deadreckon lab --chart lab.svg
      deadreckon lab --fault late-up-to-2h --service mail --episodes 20
    """
    from deadreckon.testing.lab import experiment, load, worlds
    from deadreckon.testing.lab.chart import svg

    policies = _chosen("policy", policy, experiment.POLICIES)
    services = _chosen("service", service, [each.name for each in worlds.SERVICES])
    faults = _chosen("fault", fault, list(worlds.Fault))
    pairs = tuple(pair for pair in worlds.PAIRS if pair[0].name in services and pair[1] in faults)
    if not pairs:
        raise UsageError("only a batch can be cut in half. Add --service data, or another --fault.")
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
        _print_tables(results, loads, of_each_policy=bool(policy))
    if chart is not None:
        chart.write_text(svg(results, seed), encoding="utf-8")
