"""A file in a folder that others use too, and that no snapshot brings back."""

import os
import stat
from pathlib import Path
from typing import Any

from deadreckon.host.locks import Lock
from deadreckon.schemas.envelope import digest
from deadreckon.storage import files
from deadreckon.tools.definition import Call, Rejected, Tool, tool

_RECORDS = ".deadreckon"


class _Write:
    """One write's record. The rename of `staged` is its commit: it happened if `begun` is there and `staged` is not."""

    def __init__(self, root: Path, key: str) -> None:
        folder = root / _RECORDS / key
        self.staged, self.prior, self.begun = folder / "staged", folder / "prior", folder / "begun"

    @property
    def happened(self) -> bool:
        return self.begun.exists() and not self.staged.exists()

    def stage(self, target: Path, data: bytes) -> None:
        files.write_file(self.staged, data)
        self.prior.unlink(missing_ok=True)
        if target.exists():
            files.write_file(self.prior, target.read_bytes())
        self.staged.chmod(stat.S_IMODE(target.stat().st_mode) if target.exists() else 0o644)
        files.write_file(self.begun, b"1\n")
        target.parent.mkdir(parents=True, exist_ok=True)

    def perform(self, target: Path, data: bytes) -> None:
        try:
            self.stage(target, data)
            self.staged.replace(target)
        except OSError as error:
            if self.happened:
                raise
            raise Rejected(f"{target.name} was not written: {error.strerror}") from error
        files.sync_folder(target.parent)


def write_shared_file(
    folder: str | Path, *, key_ttl: float = 30 * 86_400, approval: bool = False, name: str = "write_shared_file"
) -> Tool[..., Any]:
    """Records, with the bytes that each write replaced, go in `<folder>/.deadreckon`. Keep them for `key_ttl`."""
    root = Path(os.path.realpath(folder))

    def resolve(path: str) -> Path:
        if not root.is_dir():
            raise Rejected(f"the shared folder {root} is not there", retry_after=0)
        target = Path(os.path.realpath(root / path)) if "\0" not in path else root
        records = str(root / _RECORDS).lower()  # the disk may fold case
        inside = target.is_relative_to(root) and not Path(str(target).lower()).is_relative_to(records)
        if not inside or (os.path.lexists(target) and not os.path.isfile(target)):
            raise Rejected(f"{path} is not a file in the shared folder")
        return target

    def exclusive() -> Lock:
        lock = Lock(root / _RECORDS / "lock")
        try:
            lock.acquire(wait=True)
        except OSError as error:
            raise Rejected(f"cannot write to {root}: {error.strerror}") from error
        return lock

    description = f"Create or replace a text file in the shared folder {root}."

    @tool(effect="external", key_ttl=key_ttl, approval=approval, name=name, description=description)
    def write(call: Call, path: str, content: str) -> dict[str, Any]:
        target, record = resolve(path), _Write(root, call.key)
        with exclusive():
            if not record.happened:
                record.perform(target, content.encode())
        return {"path": path, "sha256": digest(content.encode()), "replaced": record.prior.exists()}

    @write.undo
    def put_back(call: Call, path: str, content: str) -> dict[str, Any]:
        target, record = resolve(path), _Write(root, str(call.undoes_key))
        with exclusive():
            if not record.happened:
                raise Rejected(f"the record of that write is gone from {root / _RECORDS}")
            if not target.exists() or target.read_bytes() != content.encode():
                raise Rejected(f"{path} has changed since, and an undo would destroy that")
            if record.prior.exists():
                _Write(root, call.key).perform(target, record.prior.read_bytes())
            else:
                target.unlink()
        return {"path": path, "restored": record.prior.exists()}

    return write.declare(
        resource=str(root),
        permits="create and replace files",
        revoked_by=f"the owner of {root}, by its permissions",
        activity_log=f"{root / _RECORDS}, with the bytes that each write replaced",
        reversible=True,
        route="restore_separately",
    )
