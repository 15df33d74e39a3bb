"""Commands that run services."""

from typing import Any

import click

from deadreckon.cli import options
from deadreckon.cli.options import F

SERVICES = ("nats", "control", "agent", "executor", "snapshotter", "reconciler", "projector")


def _serving_options(command: F) -> F:
    for option in (
        options.as_json,
        click.option("--listen", metavar="[HOST:]PORT", help="Serve /healthz and /metrics here."),
        options.sandbox,
        click.option("--concurrency", type=int, metavar="N", help="Tasks that it holds at once.  [default: 32]"),
        click.option("--pool", default="default", show_default=True, metavar="NAME", help="Serve this pool's tasks."),
        options.tools,
    ):
        command = option(command)
    return command


@click.command()
@_serving_options
def up(**flags: Any) -> None:
    """Run NATS and all six services, until interrupted.

    \b
    Example:
      deadreckon up --tools tools.py &
      deadreckon run "Triage the logs" --model openai:gpt-6.2-sol --pool default
    """
    from deadreckon.cli import serving

    serving.serve(SERVICES, **flags)


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...", type=click.Choice(SERVICES, False))
@_serving_options
def serve(names: tuple[str, ...], **flags: Any) -> None:
    """Run some of: nats, control, agent, executor, snapshotter, reconciler, projector.

    An executor needs a snapshotter with the same DEADRECKON_HOME, and an agent in the same pool.
    SIGTERM drains: what is in flight finishes, and the tasks move to other workers.

    \b
    Examples:
      deadreckon serve nats control reconciler projector
      deadreckon serve agent executor snapshotter --pool billing --tools billing.py
    """
    from deadreckon.cli import serving

    serving.serve(tuple(dict.fromkeys(names)), **flags)


@click.command(hidden=True)
@click.argument("roles", nargs=-1)
def background(roles: tuple[str, ...]) -> None:
    """What other commands start when their home lacks it. Each ROLE=FD passes that role's lock."""
    from deadreckon.cli import serving

    serving.background({role: int(descriptor) for role, _, descriptor in (each.partition("=") for each in roles)})


COMMANDS = (up, serve, background)
