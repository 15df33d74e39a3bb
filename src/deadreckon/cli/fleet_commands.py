"""Commands for whoever operates a deployment."""

import time
from typing import TYPE_CHECKING

import click

from deadreckon import client
from deadreckon.cli import options
from deadreckon.cli.command import Control, cli, with_client
from deadreckon.cli.terminal import print_result, table
from deadreckon.schemas.wording import counted

if TYPE_CHECKING:
    from deadreckon.schemas.work import Token

ROLES = ("submit", "approve", "audit", "administer")


@cli.group()
def fleet() -> None:
    """Set up a cluster, and see who serves it."""


@fleet.command()
@click.argument("folder", metavar="DIR")
@click.option("--nodes", required=True, metavar="HOST[:PORT],...", help="The NATS nodes: 1, 3 or 5.")
def init(folder: str, nodes: str, as_json: bool) -> None:
    """Write the certificates, logins and server settings of a new fleet, one folder for each part of it.

    Example:
      deadreckon fleet init /etc/deadreckon --nodes nats-1.internal,nats-2.internal,nats-3.internal
    """
    from deadreckon.config.settings import absolute
    from deadreckon.fleet import provisioning

    made = provisioning.init(absolute(folder), nodes)
    said = "now holds a new fleet" if made.created else "holds this fleet already"
    print_result(made, f"{made.folder} {said}. The first token is in admin/token.", as_json)


@fleet.command()
def bucket(as_json: bool) -> None:
    """Make the store's bucket if it is missing, and turn on its versioning.

    Example:
      DEADRECKON_STORE=s3://agents deadreckon fleet bucket
    """
    from deadreckon.config import settings
    from deadreckon.fleet import provisioning

    name = provisioning.make_bucket(settings.load())
    print_result({"bucket": name}, f"The bucket {name} is there, and keeps versions.", as_json)


@fleet.command()
def status(as_json: bool) -> None:
    """List the services that answer, with their health and load.

    Example:
      deadreckon fleet status --json
    """
    from deadreckon.runtime import discovery

    services = with_client(lambda control: discovery.census(control.context.bus))
    columns = ("service", "id", "version", "health", "pool", "load", "sandbox", "tools")
    rows = [[service.get(column) for column in columns] for service in services]
    print_result(services, table([column.upper() for column in columns], rows), as_json)


def _print_tokens(tokens: "list[Token]", as_json: bool) -> None:
    from deadreckon.services.control.auth.tokens import lapsed

    now = time.time()
    rows = [(t.id, t.actor, ",".join(t.roles), f"{t.created:%Y-%m-%d}", lapsed(t, now) or "valid") for t in tokens]
    print_result(tokens, table(("ID", "ACTOR", "ROLES", "CREATED", "STATE"), rows), as_json)


@cli.group()
def token() -> None:
    """Give actors tokens and roles, and take them away."""


@token.command("create")
@click.argument("actor")
@click.option("--role", "roles", required=True, multiple=True, type=click.Choice(ROLES, False), help="Repeatable.")
@click.option("--expires-in", type=click.FloatRange(1, 3e8), metavar="SECONDS", help="[default: never]")
def create_token(actor: str, roles: tuple[str, ...], expires_in: float | None, as_json: bool) -> None:
    """Print a new token. It is not kept, so it cannot be shown again.

    Example:
      deadreckon token create ada --role submit --role approve > ada.token
    """
    made, secret = with_client(client.administration.create_token, actor, roles, expires_in)
    print_result({"id": made.id, "actor": actor, "roles": roles, "token": secret}, secret, as_json)


@token.command("list")
def list_tokens(as_json: bool) -> None:
    """List the tokens, the revoked ones too.

    Example:
      deadreckon token list
    """
    _print_tokens(with_client(client.administration.list_tokens), as_json)


@token.command("revoke")
@click.argument("which", metavar="ID_OR_ACTOR")
def revoke_token(which: str, as_json: bool) -> None:
    """Revoke a token, or all of an actor's, and close their connections.

    Example:
      deadreckon token revoke ada
    """
    _print_tokens(with_client(client.administration.revoke_tokens, which), as_json)


@cli.group()
def backup() -> None:
    """Back up the log and the keys, and restore them."""


@backup.command("create")
@click.argument("file")
def create_backup(file: str, as_json: bool) -> None:
    """Write the log and the keys to a new file, while tasks run. The store is not in it.

    Example:
      deadreckon backup create monday.backup
    """
    import anyio

    from deadreckon.config import settings
    from deadreckon.fleet import backups

    made = anyio.run(backups.create, settings.load(), settings.absolute(file))
    events, tasks = counted(made.events, "event"), counted(made.tasks, "task")
    line = f"{file} holds {events} of {tasks}, and the keys. Guard it as you would them."
    print_result(made, line, as_json)


@backup.command("restore")
@click.argument("file")
def restore_backup(file: str, as_json: bool) -> None:
    """Restore a backup to a server that has no events. Tasks that were live come back held.

    Example:
      DEADRECKON_HOME=~/.deadreckon-restored deadreckon backup restore monday.backup
    """
    import anyio

    from deadreckon.config import settings
    from deadreckon.fleet import backups

    done = anyio.run(backups.restore, settings.load(), settings.absolute(file))
    lines = [
        f"Restored {counted(done.tasks, 'task')} as of {done.taken:%Y-%m-%d %H:%M:%S} UTC.",
        f"{len(done.held)} of them were live, and are held. See: deadreckon inbox",
        "Revoke again the tokens, and erase again the tasks, that were revoked or erased after that time.",
    ]
    if done.schedules:
        lines.append(f"{counted(done.schedules, 'schedule')} will fire from now on. See: deadreckon schedule list")
    print_result(done, "\n".join(lines), as_json)


@cli.command()
@options.task_id
@click.option("--note", default="no reason given", metavar="TEXT", help="Why. It stays, in the tombstone.")
@click.option("--despite-unknowns", is_flag=True, help="Even if an outside action is still unknown.")
@options.actor
async def erase(control: Control, task_id: str, note: str, despite_unknowns: bool, as_json: bool) -> None:
    """Remove a task's events, snapshots, key and rows for good, with the tasks below it, and leave a tombstone.

    Example:
      deadreckon erase fix-1 --note "a tool printed a customer's password"
    """
    erased = await client.administration.erase(control, task_id, note, despite_unknowns)
    what = f"{counted(erased.events, 'event')} and {erased.objects} stored objects"
    print_result(erased, f"{task_id}: erased {what}; a tombstone remains", as_json)
