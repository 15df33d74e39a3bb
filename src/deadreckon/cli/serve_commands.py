"""Commands that run services."""

import click

from deadreckon.cli import options

SERVICES = ("nats", "control", "agent", "executor", "snapshotter", "reconciler", "projector")

_pool = click.option("--pool", default="default", show_default=True, metavar="NAME", help="Serve this pool's tasks.")


@click.command()
@options.tools
@_pool
@options.as_json
def up(tools: tuple[str, ...], pool: str, as_json: bool) -> None:
    """Run NATS and all six services, until interrupted.

    \b
    Example:
      deadreckon up --tools tools.py &
      deadreckon run "Triage the logs" --model openai:gpt-5 --pool default
    """
    from deadreckon.cli import serving

    serving.serve(SERVICES, tools, pool, as_json)


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...", type=click.Choice(SERVICES, False))
@options.tools
@_pool
@options.as_json
def serve(names: tuple[str, ...], tools: tuple[str, ...], pool: str, as_json: bool) -> None:
    """Run some of: nats, control, agent, executor, snapshotter, reconciler, projector.

    An executor needs a snapshotter with the same DEADRECKON_HOME, and an agent in the same pool.

    \b
    Examples:
      deadreckon serve nats control reconciler projector
      deadreckon serve agent executor snapshotter --pool billing --tools billing.py
    """
    from deadreckon.cli import serving

    serving.serve(tuple(dict.fromkeys(names)), tools, pool, as_json)


@click.command(hidden=True)
@click.argument("roles", nargs=-1)
def background(roles: tuple[str, ...]) -> None:
    """What other commands start when their home lacks it. Each ROLE=FD passes that role's lock."""
    from deadreckon.cli import serving

    serving.background({role: int(descriptor) for role, _, descriptor in (each.partition("=") for each in roles)})


COMMANDS = (up, serve, background)
