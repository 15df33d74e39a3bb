"""The bubblewrap sandbox for commands.

It shows a command a list of folders and hides the rest, since a socket on a read-only mount still takes connections.
"""

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from deadreckon.config.settings import Settings, command_environment
from deadreckon.errors import WorkspaceError
from deadreckon.schemas.values import Sandbox

WORKSPACE = Path("/workspace")
SCRIPT = "/run/command.sh"

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/nix/store")
_SYSTEM_SECRETS = ("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/ssh", "/etc/ssl/private")
_ENVIRONMENT = ("PATH", "LANG", "LANGUAGE", "LC_*", "TERM", "TZ", "USER", "LOGNAME", "GIT_AUTHOR_*", "GIT_COMMITTER_*")
_NETWORK_ENVIRONMENT = ("*_PROXY", "*_proxy", "SSL_CERT_*")
_ISOLATION = ("--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev")
_REMEDY = "Install bubblewrap (Linux only) and allow unprivileged user namespaces, or turn the sandbox off."


@functools.cache
def find() -> str:
    """The program, once it has been seen to work here."""
    if (program := shutil.which("bwrap")) is None:
        raise WorkspaceError(f"the sandbox is asked for, and bwrap is not on PATH. {_REMEDY}")
    trial = subprocess.run([program, "--ro-bind", "/", "/", *_ISOLATION, "/bin/sh", "-c", ""], capture_output=True)
    if trial.returncode:
        words = " ".join(trial.stderr.decode(errors="replace").split())
        raise WorkspaceError(f"the sandbox is asked for, and does not work here ({words}). {_REMEDY}")
    return program


def private_to(settings: Settings) -> list[Path]:
    """Our home, and the files that hold credentials."""
    aws = (os.environ.get(name) for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"))
    named = (settings.nats_credentials, settings.nats_key, settings.token_file, *aws)
    return [settings.home, *(Path(os.path.realpath(path)) for path in named if path)]


def _programs() -> Iterator[Path]:
    """The folders on PATH. A `bin` comes with the folder around it, which has its libraries."""
    home = Path(os.path.expanduser("~"))
    for folder in (Path(entry) for entry in os.get_exec_path() if entry.startswith("/") and os.path.isdir(entry)):
        whole = folder.name in ("bin", "shims") and folder.parent != home / ".local"
        for candidate in (folder.parent, folder) if whole else (folder,):
            if not home.is_relative_to(candidate) and candidate not in (Path("/tmp"), Path("/var"), Path("/run")):
                yield candidate
                break
    if not home.is_relative_to(sys.base_prefix):
        yield Path(sys.base_prefix)  # a virtual environment on PATH leads here


@dataclass(frozen=True)
class Jail:
    terms: Sandbox
    folder: Path
    hidden: tuple[Path, ...]
    guarded: tuple[Path, ...]
    """Files that the worker runs or obeys. They are read-only, in the workspace too."""

    def environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        patterns = (*_ENVIRONMENT, *self.terms.environment, *(_NETWORK_ENVIRONMENT if self.terms.network else ()))
        offered = command_environment(environ)
        passed = {name: value for name, value in offered.items() if any(fnmatchcase(name, p) for p in patterns)}
        return passed | {"HOME": "/tmp", "PWD": str(WORKSPACE)}

    def readable(self) -> list[Path]:
        resolver = [Path(os.path.realpath("/etc/resolv.conf"))] if self.terms.network else []
        return [*map(Path, (*_SYSTEM, *self.terms.readable)), *_programs(), *resolver]

    def prefix(self, script: Path | None, status_descriptor: int, ours: Sequence[Path] = ()) -> list[str]:
        """What to put before a command. `ours` are shown where they are, even in a hidden folder."""
        options = [*_ISOLATION, "--tmpfs", "/tmp", "--json-status-fd", str(status_descriptor)]
        options += ["--share-net"] if self.terms.network else []
        shown: dict[Path, Path] = {}
        for path in sorted(set(self.readable())):
            if path.exists() and not any(path.is_relative_to(outer) for outer in (*shown, WORKSPACE)):
                shown[path] = Path(os.path.realpath(path))
                options += ["--ro-bind", str(shown[path]), str(path)]
        writable = {Path(path): Path(os.path.realpath(path)) for path in self.terms.shared} | {WORKSPACE: self.folder}
        for inside, source in writable.items():
            options += ["--bind", str(source), str(inside), *self._pins(inside, source)]
        covers = [cover for inside, source in (shown | writable).items() for cover in self._covers(inside, source)]
        options += [word for cover in covers for word in cover]
        options += [word for path in ours for word in ("--ro-bind", str(path), str(path))]
        options += [word for cover in covers if cover[0] == "--tmpfs" for word in ("--remount-ro", cover[1])]
        options += ["--ro-bind", str(script), SCRIPT] if script else []
        return [find(), *options, "--remount-ro", "/", "--chdir", str(WORKSPACE), "--"]

    def _pins(self, inside: Path, source: Path) -> Iterator[str]:
        """A mount point cannot be renamed, so nothing that is covered can be moved out from under its cover."""
        covered = (path.relative_to(source) for path in (*self.hidden, *self.guarded) if path.is_relative_to(source))
        for way in sorted({parent for path in covered if (source / path).exists() for parent in path.parents[:-1]}):
            yield from ("--bind", str(source / way), str(inside / way))

    def _covers(self, inside: Path, source: Path) -> Iterator[tuple[str, ...]]:
        hidden = sorted({*self.hidden, *map(Path, _SYSTEM_SECRETS)})
        for path in (*self.guarded, *hidden):
            if any(outer in path.parents for outer in hidden) or not os.path.exists(path):
                continue
            if path in hidden and source.is_relative_to(path) and inside != WORKSPACE:
                place = str(inside)
            elif path.is_relative_to(source):
                place = str(inside / path.relative_to(source))
            else:
                continue
            if path not in hidden:
                yield "--ro-bind", str(path), place
            elif path.is_dir():
                yield "--tmpfs", place
            else:
                yield "--ro-bind", os.devnull, place


def notice(terms: Sandbox | None) -> str:
    if terms is None:
        return "The sandbox is off: commands can do whatever this user can. Turn it on with --sandbox."
    shared = f", and may write {', '.join(terms.shared)}" if terms.shared else ""
    return f"Commands run in the sandbox, {'with' if terms.network else 'with no'} network{shared}."
