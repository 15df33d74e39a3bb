"""Clones a task's source. A login in its address gets into no event, no command line and no file of the clone."""

import hashlib
import os
import subprocess
from contextlib import suppress
from pathlib import Path

from deadreckon.config.settings import command_environment
from deadreckon.errors import Damaged, WorkspaceError
from deadreckon.schemas.addresses import recordable
from deadreckon.storage.repository import Repository


def _blob_id(url: str) -> str:
    return hashlib.sha256(f"login for {recordable(url)}".encode(errors="surrogateescape")).hexdigest()


def keep_login(repository: Repository, url: str) -> None:
    """Sealed, for whichever worker clones. No event names it, so no export has it and a clean-up removes it."""
    repository.store.delete(f"{repository.prefix}blobs/{_blob_id(url)}")  # an earlier one may have been wrong
    repository.put_blob(url.encode(), _blob_id(url))


def clone(repository: Repository, url: str, folder: Path, variables: dict[str, str]) -> None:
    public = recordable(url)
    with suppress(Damaged):
        url = repository.get_blob(_blob_id(url)).decode()
    environment = command_environment(os.environ) | variables | {"GIT_TERMINAL_PROMPT": "0"}
    if url != public:
        n = int(environment.get("GIT_CONFIG_COUNT") or 0)
        environment |= {f"GIT_CONFIG_KEY_{n}": f"url.{url}.insteadOf", f"GIT_CONFIG_VALUE_{n}": public}
        environment["GIT_CONFIG_COUNT"] = str(n + 1)
    command = ["git", "clone", "--quiet", "--no-hardlinks", "--dissociate", "--", public, str(folder)]
    try:
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError as error:
        raise WorkspaceError("--from with a Git URL needs git. Install it, and resume the task.") from error
    if done.returncode:
        words = " ".join(map(recordable, done.stderr.decode(errors="replace").split()))
        raise WorkspaceError(f"git could not clone the source: {words}")
