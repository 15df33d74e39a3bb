"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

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
why = click.option("--note", default="", metavar="TEXT", help="Why, for the record.")
then_resume = click.option("--resume", "then_resume", is_flag=True, help="Then run the task here, as `resume` does.")


def of_a_decision(command: F) -> F:
    return actor(then_resume(as_json(command)))


def sandbox(command: F) -> F:
    for option in (
        click.option("--share", "sandbox_shared", multiple=True, metavar="DIR", help="Let the sandbox write here too."),
        click.option("--allow-network", "sandbox_network", is_flag=True, default=None, help="Give the sandbox one."),
        click.option("--sandbox/--no-sandbox", default=None, help="Confine commands to the workspace, by bubblewrap."),
    ):
        command = option(command)
    return command
