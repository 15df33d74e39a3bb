"""What `fleet status`, `token` and `erase` do."""

from deadreckon.cli.terminal import inform, print_json, print_text, table
from deadreckon.client.control import ControlClient
from deadreckon.errors import Unavailable
from deadreckon.runtime import discovery
from deadreckon.schemas import work
from deadreckon.schemas.values import ActorRole
from deadreckon.schemas.wording import counted
from deadreckon.services.control.auth.tokens import lapsed


async def status(client: ControlClient, as_json: bool) -> None:
    services = await discovery.census(client.context.bus)
    columns = ("service", "id", "version", "health", "pool", "load", "sandbox", "tools")
    rows = [[service.get(column) for column in columns] for service in services]
    print_json(services) if as_json else print_text(table([column.upper() for column in columns], rows))


def _print_tokens(tokens: list[work.Token], now: float, as_json: bool) -> None:
    rows = [(t.id, t.actor, ",".join(t.roles), f"{t.created:%Y-%m-%d}", lapsed(t, now) or "valid") for t in tokens]
    print_json(tokens) if as_json else print_text(table(("ID", "ACTOR", "ROLES", "CREATED", "STATE"), rows))


async def create_token(
    client: ControlClient, actor: str, roles: tuple[ActorRole, ...], expires_in: float | None, as_json: bool
) -> None:
    token, secret = await client.ask_control(work.CreateToken(actor, roles, expires_in), tuple[work.Token, str])
    print_json({"id": token.id, "actor": actor, "roles": roles, "token": secret}) if as_json else print_text(secret)


async def list_tokens(client: ControlClient, as_json: bool) -> None:
    _print_tokens(await client.ask_control(work.ListTokens(), list[work.Token]), client.context.machine.now(), as_json)


async def revoke_tokens(client: ControlClient, which: str, as_json: bool) -> None:
    revoked = await client.ask_control(work.RevokeTokens(which), list[work.Token])
    _print_tokens(revoked, client.context.machine.now(), as_json)


async def erase(client: ControlClient, task_id: str, note: str, despite_unknowns: bool, as_json: bool) -> None:
    context, workspace = client.context, (await client.task(task_id)).setup.workspace
    request = work.Erase(task_id, context.log.mask.value(note), despite_unknowns, context.named_store)
    erased = await client.ask_control(request, work.Erased)
    try:
        await client.sql("SELECT 1")  # a projector catches up before it answers
    except Unavailable:
        inform("No projector answers. Each removes the task's rows when it next runs.")
    if workspace is not None:
        inform(f"The folder {workspace} is yours, and is left as it is.")
    inform("Backups and exports that were made earlier still hold the task.")
    line = (
        f"{task_id}: erased {counted(erased.events, 'event')} and {erased.objects} stored objects; a tombstone remains"
    )
    print_json(erased) if as_json else print_text(line)
