"""Options that several commands share."""

import click

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON value on stdout.")
task_id = click.argument("task_id", metavar="ID")
op_id = click.argument("op", metavar="OP")
wait = click.option(
    "--wait",
    type=float,
    metavar="SECONDS",
    help="How long to wait for a scheduled verdict or a worker.  [default: 120]",
)
tools = click.option("--tools", multiple=True, metavar="FILE_OR_MODULE", help="Offer its @tool functions. Repeatable.")
actor = click.option("--by", "actor", metavar="NAME", help="Who decides.  [default: DEADRECKON_ACTOR, or your login]")
then_resume = click.option("--resume", "then_resume", is_flag=True, help="Then run the task here, as `resume` does.")
