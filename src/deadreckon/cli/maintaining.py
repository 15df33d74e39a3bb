"""What `gc` and `rotate-key` do."""

from collections.abc import Sequence

import msgspec

from deadreckon.cli.terminal import inform, print_json, print_text, table
from deadreckon.client.control import ControlClient
from deadreckon.errors import (
    Damaged,
    NotFound,
    Refused,
    StoreError,
    UsageError,
)
from deadreckon.log.task_log import check_id
from deadreckon.schemas.values import Retention
from deadreckon.schemas.wording import counted
from deadreckon.schemas.work import Clean, Cleaned, RotateKey


async def gc(
    client: ControlClient,
    task_ids: Sequence[str],
    rules: dict[str, float | None],
    dry_run: bool,
    scrub: bool,
    as_json: bool,
) -> int:
    context = client.context
    stated = {name: value for name, value in rules.items() if value is not None}
    try:
        retention = msgspec.convert(msgspec.structs.asdict(context.settings.retention) | stated, Retention)
    except msgspec.ValidationError as error:
        raise UsageError(f"the rules for what to keep are not valid: {error}") from error
    results = []
    for task_id in [*map(check_id, task_ids)] or sorted(await client.ids()):
        if scrub:
            inform(f"{task_id}: verifying")
        try:
            results.append(
                await client.ask_control(Clean(task_id, retention, context.named_store, dry_run, scrub), Cleaned)
            )
        except (Damaged, NotFound, Refused, StoreError) as error:
            results.append(Cleaned(task_id, damage=(f"not cleaned: {error}",)))
    if as_json:
        print_json({"dry_run": dry_run, "freed_bytes": sum(each.freed_bytes for each in results), "tasks": results})
    else:
        rows = [(r.task, r.expired_snapshots, r.removed_objects, r.freed_bytes, r.stored_bytes) for r in results]
        print_text(table(("TASK", "EXPIRED", "REMOVED", "BYTES FREED", "BYTES LEFT"), rows))
        if dry_run:
            print_text("This was a dry run: nothing changed.")
    for result in results:
        if result.suspended:
            inform(f"{result.task}: its clean-up is suspended while it is held")
        for line in result.damage:
            inform(f"{result.task}: {line}")
    return 1 if any(result.damage for result in results) else 0


async def rotate_key(client: ControlClient, as_json: bool) -> None:
    count = await client.ask_control(RotateKey(), int)
    if as_json:
        print_json({"rewrapped": count})
    else:
        tasks = counted(count, "task")
        print_text(f"The master key is replaced, and the keys of {tasks} are wrapped anew. Back up keys/ again.")
