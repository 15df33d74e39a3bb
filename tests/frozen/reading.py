"""How the scenes and their tests both read a home."""

from deadreckon.fleet import backup_file
from deadreckon.schemas.subjects import SCHEDULES


def part(found, like):
    """What `found` has of the fields that `like` names. A later release may print more."""
    if isinstance(like, dict) and isinstance(found, dict):
        return {name: part(found[name], like[name]) for name in like if name in found}
    if isinstance(like, list) and isinstance(found, list) and len(found) == len(like):
        return [*map(part, found, like)]
    return found


def schedule_log(rig):
    """No command prints these events, but a backup has them."""
    rig.cli("backup", "create", path := rig.root / "schedules.backup")
    messages = (each for each in backup_file.records(path) if isinstance(each, backup_file.Message))
    return [each.data for each in messages if each.task == SCHEDULES]
