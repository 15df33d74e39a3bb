"""Kills real processes at random while tasks flow, and judges the outcome. See docs/how-it-works/evidence.md."""

import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import click


@click.command(help=__doc__)
@click.option("--kills", type=click.IntRange(1), default=100, show_default=True, help="SIGKILLs of live processes.")
@click.option("--seed", default=0, show_default=True, help="Decides the tasks and the faults, but not their timing.")
@click.option("--rate", type=click.FloatRange(0.01), default=3.5, show_default=True, help="Kills a second, at most.")
@click.option("--tasks", type=click.IntRange(1), default=10, show_default=True, help="Tasks under way at once.")
@click.option("--gateway/--no-gateway", default=True, help="Without the watch and the gateway, expect duplicates.")
def main(kills, seed, rate, tasks, gateway):
    from soak import judges, storm

    if not shutil.which("weed"):
        raise click.UsageError("the soak needs weed on PATH (conda-forge: seaweedfs)")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    root = Path(tempfile.mkdtemp(prefix="soak-")).resolve()
    click.echo(f"Working in {root}, which is kept if the run fails.", err=True)
    record = storm.run(root, seed, kills, rate, tasks, gateway=gateway)
    breaches = judges.breaches(record)
    summary = json.dumps({"seed": seed, **judges.figures(record), "breaches": breaches}, indent=2)
    click.echo(summary)
    if any(breaches.values()):
        (root / "summary.json").write_text(summary)
        sys.exit(1)
    shutil.rmtree(root)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    main()
