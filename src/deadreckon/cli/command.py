"""The root command. Each of its commands gets --json, and a connection if it is async."""

import inspect
import logging
import re
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import click

from deadreckon import client
from deadreckon.cli.terminal import inform
from deadreckon.errors import UsageError

if TYPE_CHECKING:
    from deadreckon.client.control import ControlClient

T = TypeVar("T")
Control: TypeAlias = "ControlClient"
"""For annotations, since `--help` must not wait for that import."""

# Each command's place in --help. The hidden ones have none.
_SECTIONS = {
    "Everyday": "run start resume list show wrap events inbox send stop schedule demo",
    "Decide": "approve deny resolve accept undo revoke release repair",
    "Files and history": "diff restore rewind fork pin replay result",
    "Account for a task": "report inventory audit sql console",
    "Serve": "mcp draft up serve fleet token",
    "Maintain": "doctor gc prune backup erase rotate-key projections schema",
    "Test": "rehearse lab simulate",
}
_EXAMPLES = re.compile(r"^( *)(?=Examples?:$)", re.MULTILINE)


def with_client(
    action: Callable[..., Awaitable[T]], *arguments: object, actor: str | None = None, outage: float | None = None
) -> T:
    from deadreckon.concurrency import loops
    from deadreckon.config import settings as configuration
    from deadreckon.host import log_output

    settings = configuration.load(actor=actor)
    if actor is not None and settings.token:
        raise UsageError("with a token the actor is the token's. Drop --by.")
    log_output.for_a_command(logging.WARNING)

    async def main() -> T:
        async with client.control.connected(settings, outage, notify=inform) as control:
            return await action(control, *arguments)

    return loops.run(main)


def _connected(command: Callable[..., Awaitable[T]]) -> Callable[..., T]:
    """Makes a command of an async function whose first argument is the connection."""

    @wraps(command)
    def run(actor: str | None = None, **parameters: Any) -> T:
        return with_client(partial(command, **parameters), actor=actor)

    return run


class _Command(click.Command):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.help = self.help and _EXAMPLES.sub("\\1\b\n\\1", self.help)  # which tells click not to wrap them
        if inspect.iscoroutinefunction(self.callback):
            self.callback = _connected(self.callback)
        if not self.hidden and all(each.name != "as_json" for each in self.params):
            as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON value on stdout.")
            self.params.append(as_json)


class _Group(click.Group):
    command_class = _Command


class _Root(_Group):
    group_class = _Group

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            # The whole first sentence, which click would cut.
            rows = [(f"{name:<11}", self.commands[name].get_short_help_str(200)) for name in names.split()]
            with formatter.section(title):
                formatter.write_dl(rows)


@click.group(cls=_Root, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="deadreckon")
def cli() -> None:
    """Run an AI agent whose memory, workspace and ledger of outside actions survive any crash.

    \b
    Examples:
      deadreckon demo
      deadreckon run "Fix the failing test" --model openai:gpt-6.2-sol --workspace .
      deadreckon inbox

    \b
    Exit status: 0 completed; 1 failed, stopped or an error; 2 usage;
    3 needs a decision, or completed with doubts; 4 not finished yet.
    """
