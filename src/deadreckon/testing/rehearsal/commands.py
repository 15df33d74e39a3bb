"""The `rehearse` command."""

import click

from deadreckon.cli import options


@click.command()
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
@options.as_json
def rehearse(
    plan: str | None, only: tuple[str, ...], check: bool, evidence: str | None, template: str | None, as_json: bool
) -> int:
    """Try your tools through a reset, crashes and a revocation, and compare with what a plan expects.

    Every call is real, so use disposable accounts. With no PLAN it runs one that needs nothing but this machine.
    It exits with 1 if a result differs, or cannot be had.

    \b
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
        return runner.copy_template(template, as_json)
    return runner.rehearse(plan, only, check, evidence, as_json)


COMMANDS = (rehearse,)
