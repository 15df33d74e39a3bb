"""How a process with OTEL_* variables asks for traces: by a file in the home, which it keeps locked while it works.

The home has a tracer for each set of variables. It reads these files, so it may start late, or after a crash.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from deadreckon.config.otel import Otel
from deadreckon.config.settings import Settings
from deadreckon.host.background import server_label
from deadreckon.host.home import Home
from deadreckon.host.locks import Lock
from deadreckon.storage import files


class Request(Struct, frozen=True):
    """For the tasks that are taken up between two stream sequences."""

    after: int
    worker: str
    everything: bool = False
    """Otherwise only those that this worker runs, and those that are submitted to a pool."""
    until: int | None = None

    def covers(self, seq: int) -> bool:
        return self.after < seq and (self.until is None or seq <= self.until)


def role(otel: Otel) -> str:
    return f"tracer-{otel.key}"


def _folder(settings: Settings) -> Path:
    return settings.home / f"tracing{server_label(settings)}"


def progress_file(settings: Settings, otel: Otel) -> Path:
    return _folder(settings) / f"{otel.key}.progress"


@contextmanager
def asking(settings: Settings, otel: Otel, request: Request) -> Iterator[None]:
    path = _folder(settings) / f"{otel.key}-{request.worker}-{request.after}.request"
    with _lock(settings, path) as lock:
        lock.acquire(wait=True)
        files.write_file(path, msgspec.json.encode(request), durable=False)
        yield


def _lock(settings: Settings, path: Path) -> Lock:
    return Home(settings.home).lock(f"tracing/{path.stem}")


def read(settings: Settings, otel: Otel | None) -> dict[Path, Request]:
    """Those with these variables, or else all."""
    found = {}
    for path in _folder(settings).glob(f"{otel.key if otel else '*'}-*.request"):
        with suppress(FileNotFoundError, msgspec.DecodeError):
            found[path] = msgspec.json.decode(path.read_bytes(), type=Request)
    return found


def is_live(settings: Settings, path: Path) -> bool:
    return _lock(settings, path).is_held()


def close(path: Path, request: Request, until: int) -> None:
    files.write_file(path, msgspec.json.encode(msgspec.structs.replace(request, until=until)), durable=False)


def close_for_everything(settings: Settings, but: Otel, until: int) -> None:
    """A projector's request lasts through its restarts. It ends when one starts without those variables."""
    kept = read(settings, but)
    for path, request in read(settings, None).items():
        if request.everything and request.until is None and path not in kept and not is_live(settings, path):
            close(path, request, until)


def remove(settings: Settings, path: Path) -> None:
    path.unlink(missing_ok=True)
    _lock(settings, path).path.unlink(missing_ok=True)
