"""The `rehearse` command."""

import shlex
from pathlib import Path

import click

from deadreckon.cli.command import cli
from deadreckon.cli.terminal import inform, print_result, print_text, reserve_stdout, table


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
