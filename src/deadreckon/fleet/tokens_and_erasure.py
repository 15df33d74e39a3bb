"""What an administrator asks of control: tokens, and the erasure of a task."""

from collections.abc import Callable

from deadreckon.client.control import ControlClient
from deadreckon.errors import Unavailable
from deadreckon.schemas import work
from deadreckon.schemas.values import ActorRole


async def create_token(
    client: ControlClient, actor: str, roles: tuple[ActorRole, ...], expires_in: float | None
) -> tuple[work.Token, str]:
    """With its secret, which is not kept."""
    return await client.ask_control(work.CreateToken(actor, roles, expires_in), tuple[work.Token, str])


async def list_tokens(client: ControlClient) -> list[work.Token]:
    return await client.ask_control(work.ListTokens(), list[work.Token])


async def revoke_tokens(client: ControlClient, id_or_actor: str) -> list[work.Token]:
    return await client.ask_control(work.RevokeTokens(id_or_actor), list[work.Token])


async def erase(
    client: ControlClient, task_id: str, note: str, despite_unknowns: bool, on_remainder: Callable[[str], None]
) -> work.Erased:
    """`on_remainder` is told of each place that may still hold something of the task."""
    context, workspace = client.context, (await client.task(task_id)).setup.workspace
    request = work.Erase(task_id, context.log.mask.value(note), despite_unknowns, context.named_store)
    erased = await client.ask_control(request, work.Erased)
    try:
        await client.sql("SELECT 1")  # a projector catches up before it answers
    except Unavailable:
        on_remainder("No projector answers. Each removes the task's rows when it next runs.")
    if workspace is not None:
        on_remainder(f"The folder {workspace} is yours, and is left as it is.")
    on_remainder("Backups and exports that were made earlier still hold the task.")
    return erased
