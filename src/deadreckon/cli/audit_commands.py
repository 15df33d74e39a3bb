"""Commands for whoever must show, or check, what a task did."""

import click

from deadreckon.cli import options


@click.group()
def audit() -> None:
    """Write a task's record to one signed file, and check such a file anywhere.

    \b
    Example:
      deadreckon audit export fix-1 -o fix-1.audit
    """


@audit.command()
@options.task_id
@click.option("--output", "-o", required=True, metavar="FILE", help="A new file.")
@options.as_json
def export(task_id: str, output: str, as_json: bool) -> None:
    """Write a task's events and large values, signed by control. The file is not encrypted.

    \b
    Example:
      deadreckon audit export fix-1 -o fix-1.audit
    """
    from deadreckon.cli import bundling, session

    session.with_client(bundling.export, task_id, output, as_json)


@audit.command()
@click.argument("file", metavar="FILE")
@click.option(
    "--key", "keys", multiple=True, metavar="KEY_OR_FILE", help="What `audit key` printed. Repeatable: any may match."
)
@options.as_json
def verify(file: str, keys: tuple[str, ...], as_json: bool) -> int:
    """Check a bundle's signatures, chain and promises, with no server and no home. Exits with 1 if one fails.

    \b
    Examples:
      deadreckon audit verify fix-1.audit --key deployment.pub
      zcat fix-1.audit.gz | deadreckon audit verify -
    """
    from deadreckon.cli import verifying

    return verifying.verify(file, keys, as_json)


@audit.command()
@options.as_json
def key(as_json: bool) -> None:
    """Print the public key that this deployment's bundles verify against.

    \b
    Example:
      deadreckon audit key > deployment.pub
    """
    from deadreckon.cli import bundling, session

    session.with_client(bundling.show_key, as_json)


COMMANDS = (audit,)
