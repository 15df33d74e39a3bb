"""Options that several commands share."""

import json
import re
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

task_id = click.argument("task_id", metavar="ID")
op_id = click.argument("op", metavar="OP")
tools = click.option(
    "--tools", multiple=True, metavar="FILE_OR_MODULE", help="Offer its tools and programs. Repeatable."
)
actor = click.option("--by", "actor", metavar="NAME", help="Who decides.  [default: DEADRECKON_ACTOR, or your login]")
why = click.option("--note", default="", metavar="TEXT", help="Why, for the record.")
then_resume = click.option("--resume", "then_resume", is_flag=True, help="Then run the task here, as `resume` does.")
position = click.IntRange(1, 2**53 - 1)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


of_a_decision = together(actor, then_resume)
of_a_noted_decision = together(why, of_a_decision)
sandbox = together(
    click.option("--sandbox/--no-sandbox", default=None, help="Confine commands to the workspace, by bubblewrap."),
    click.option("--allow-network", "sandbox_network", is_flag=True, default=None, help="Give the sandbox one."),
    click.option("--share", "sandbox_shared", multiple=True, metavar="DIR", help="Let the sandbox write here too."),
)
gateway = click.option(
    "--gateway/--no-gateway", default=None, help="Put what commands do outside in the ledger.  [default: on]"
)


def parsed_json(text: str, flag: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON: {error}", param_hint=flag) from error


def parsed_items(text: str) -> tuple[int, ...]:
    runs = [re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", each, re.ASCII) for each in text.replace(",", " ").split()]
    if not all(run and int(run[1]) <= int(run[2] or run[1]) for run in runs):
        raise click.BadParameter("they are numbers from 1, such as 1,3-5", param_hint="--items")
    return tuple(item for run in runs if run for item in range(int(run[1]), int(run[2] or run[1]) + 1))


def program_arguments(text: str) -> dict[str, Any]:
    if not isinstance(arguments := parsed_json(text, "--args"), dict):
        raise click.BadParameter("""it is a JSON object, such as '{"version": "7"}'""", param_hint="--args")
    return arguments
