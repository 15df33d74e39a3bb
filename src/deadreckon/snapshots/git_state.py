"""Git reconstruction: a workspace as its remote, its commit, its local commits and a patch."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from deadreckon.config.settings import command_environment
from deadreckon.errors import WorkspaceError
from deadreckon.schemas import limits
from deadreckon.schemas.addresses import recordable
from deadreckon.schemas.values import Attachment, Blob, GitState, Snapshot, shorten
from deadreckon.snapshots.exclusions import Exclusions
from deadreckon.storage.repository import Repository

_INLINE_BYTES = 8 * limits.KIB
_REMOTE_SECONDS = 3600
_DIFF = ("diff", "--binary", "--no-renames", "--no-ext-diff", "--no-textconv", "--no-color", "--ignore-submodules")
_SETTINGS = (
    "core.fsmonitor=false",
    "core.quotePath=false",
    "core.splitIndex=false",
    "gc.auto=0",
    "maintenance.auto=false",
)
_NOT_OURS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES")


class _Git:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The agent can configure filters, which Git then runs.
        self.environment = command_environment(os.environ, ("AWS_", *_NOT_OURS))
        self.environment |= {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0"}
        self.complaint = ""

    def run(self, *arguments: str | bytes, feed: bytes = b"") -> bytes | None:
        """What it printed, or None if it failed."""
        settings = [part for setting in _SETTINGS for part in ("-c", setting)]
        command = ["git", "-C", os.fspath(self._folder), *settings, *arguments]
        try:
            done = subprocess.run(
                command, input=feed, capture_output=True, env=self.environment, timeout=_REMOTE_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            self.complaint = str(error)
            return None
        self.complaint = shorten(" ".join(map(recordable, done.stderr.decode(errors="replace").split())), 300)
        return None if done.returncode else done.stdout

    def line(self, *arguments: str) -> str | None:
        return (self.run(*arguments) or b"").decode(errors="replace").strip() or None


def settings_text(folder: Path) -> str:
    """The settings of the repository and its submodules, read without running Git."""
    found = [folder / ".git/config", *folder.glob(".git/modules/*/config")]
    with suppress(OSError):
        return "\n".join(p.read_text(errors="replace") for p in found if p.is_file() and p.stat().st_size < limits.MIB)
    return ""


def _attach(repository: Repository, data: bytes | None, previous: Attachment | None) -> Attachment | None:
    if not data:
        return None
    digest = repository.cipher.identify(data).hex()
    if previous is not None and previous.digest == digest:
        return previous
    if len(data) <= _INLINE_BYTES:
        return Attachment(digest, repository.cipher.seal(data, bytes.fromhex(digest)))
    return Attachment(digest, blob=Blob(repository.put_blob(data), len(data), "bytes"))


def _attached(repository: Repository, attachment: Attachment | None) -> bytes:
    if attachment is None:
        return b""
    if attachment.blob is not None:
        return repository.get_blob(attachment.blob.id)
    return repository.cipher.open(attachment.sealed, bytes.fromhex(attachment.digest), "the Git state")


def copy(git: GitState, source: Repository, target: Repository) -> GitState:
    commits, patch = (_attach(target, _attached(source, each), None) for each in (git.commits, git.patch))
    return msgspec.structs.replace(git, commits=commits, patch=patch)


def pointer(git: GitState, generation: int) -> Snapshot:
    """What stands in for a snapshot where none is stored."""
    digest = hashlib.sha256(msgspec.json.encode(git)).hexdigest()
    return Snapshot(digest, 0, 0, git=git, git_only=True, generation=generation)


def capture(repository: Repository, folder: Path, exclusions: Exclusions, previous: GitState | None) -> GitState:
    """It writes nothing in the folder, not even to Git's index."""
    git, previous = _Git(folder), previous or GitState()
    if not (folder / ".git").exists() or git.run("rev-parse", "--git-dir") is None:
        return GitState(lacks=(f"every file: the workspace is no Git repository. {git.complaint}".strip(),))
    head, branch = git.line("rev-parse", "-q", "--verify", "HEAD"), git.line("symbolic-ref", "-q", "--short", "HEAD")
    remotes = (git.line("remote") or "").split()
    name = "origin" if "origin" in remotes else next(iter(remotes), None)
    url = git.line("remote", "get-url", "--", name) if name else None
    if url is not None:  # events are not encrypted, so a token in the address stays out of them
        url = recordable(url) if ":" in url else os.path.normpath(folder / url)
    local = ["HEAD", *(["--not", f"--remotes={name}"] if name else [])]
    lacks: list[str] = []
    commits = previous.commits if (head, url) == (previous.head, previous.remote) and not previous.lacks else None
    if head and commits is None and git.line("rev-list", "-1", *local):
        size = int(git.line("rev-list", "--objects", "--disk-usage", *local) or 0)
        bundle = git.run("bundle", "create", "-q", "-", *local) if size <= limits.GIT_BYTES else None
        commits = _attach(repository, bundle, None)
        lacks += [] if bundle else [f"the local commits: {git.complaint or f'they are past {limits.GIT_BYTES} bytes'}"]
    patch = _uncommitted(git, folder, head, exclusions)
    lacks += [] if patch is not None else [f"the uncommitted changes: {git.complaint}"]
    return GitState(True, url, branch, head, commits, _attach(repository, patch, previous.patch), tuple(lacks))


def _uncommitted(git: _Git, folder: Path, head: str | None, exclusions: Exclusions) -> bytes | None:
    """Tracked and untracked files against the commit, through an index and an object folder of our own."""
    index = git.line("rev-parse", "--path-format=absolute", "--git-path", "index")
    objects = git.line("rev-parse", "--path-format=absolute", "--git-path", "objects")
    base = head or git.line("hash-object", "-t", "tree", os.devnull) or ""
    paths: tuple[str | bytes, ...] = ("--", ".", *(b":(exclude,literal)" + path for path in exclusions.private))
    untracked = git.run("ls-files", "-z", "--others", "--exclude-standard", *paths) or b""
    with tempfile.TemporaryDirectory() as scratch:
        if index and os.path.exists(index):
            shutil.copy2(index, f"{scratch}/index")
        git.environment |= {"GIT_INDEX_FILE": f"{scratch}/index", "GIT_OBJECT_DIRECTORY": scratch}
        # A name that ends in a slash is a nested repository. With the real objects in sight, `add` would touch them.
        files = [name for name in untracked.split(b"\0") if name and not name.endswith(b"/")]
        if files := [name for name in files if not exclusions.outermost(folder, name)]:
            adding = ("--literal-pathspecs", "add", "-N", "--pathspec-from-file=-", "--pathspec-file-nul")
            if git.run(*adding, feed=b"\0".join(files)) is None:
                return None
        git.environment["GIT_ALTERNATE_OBJECT_DIRECTORIES"] = f'"{objects}"'
        changed = (git.run("diff", "--name-only", "--no-renames", "-z", base, *paths) or b"").split(b"\0")
        excluded = {name: outer for name in changed if name and (outer := exclusions.outermost(folder, name))}
        paths += tuple(b":(exclude,literal)" + path for path in set(excluded.values()))
        present = (os.path.join(os.fsencode(folder), name) for name in changed if name and name not in excluded)
        if sum(os.lstat(path).st_size for path in present if os.path.lexists(path)) > limits.GIT_BYTES:
            git.complaint = f"the changed files are past {limits.GIT_BYTES} bytes"
            return None
        return git.run(*_DIFF, "--src-prefix=a/", "--dst-prefix=b/", base, *paths)


def changed_paths(repository: Repository, folder: Path, old: GitState, new: GitState) -> list[bytes]:
    def sections(state: GitState) -> set[bytes]:
        return set((b"\n" + _attached(repository, state.patch).rstrip(b"\n")).split(b"\ndiff --git ")[1:])

    headings = (section.partition(b"\n")[0] for section in sections(old) ^ sections(new))
    paths = {heading[len(heading) // 2 + 1 :].strip(b'"').removeprefix(b"b/") for heading in headings}
    if old.head and new.head:
        paths.update((_Git(folder).run("diff", "--name-only", "-z", old.head, new.head) or b"").split(b"\0"))
    return sorted(paths - {b""}) or [b".git"]


def reconstruct(repository: Repository, state: GitState, folder: Path) -> list[str]:
    """Fill an empty folder. Returns what is known to be lost, beyond all that Git never sees."""
    git, losses = _Git(folder), list(state.lacks)
    if not state.is_repository:
        return losses
    if git.run("init", "-q", *(["--object-format=sha256"] if len(state.head or "") == 64 else [])) is None:
        raise WorkspaceError(f"git cannot make a repository: {git.complaint}")
    unreachable = None
    if state.remote is not None:
        git.run("remote", "add", "--", "origin", state.remote)
        if git.run("fetch", "-q", "--tags", "origin") is None:
            unreachable = f"the remote cannot be fetched: {git.complaint}"
    if state.commits is not None:
        (bundle := folder / ".git" / "local.bundle").write_bytes(_attached(repository, state.commits))
        git.run("fetch", "-q", "--", str(bundle), "HEAD")
        bundle.unlink()
    commit = state.head
    if commit is not None and git.run("cat-file", "-e", f"{commit}^{{commit}}") is None:
        losses.append(f"commit {commit[:12]}, since {unreachable or 'the remote no longer has what it needs'}")
        commit = git.line("rev-parse", "-q", "--verify", f"refs/remotes/origin/{state.branch}")
    if state.branch is not None:
        git.run("symbolic-ref", "HEAD", f"refs/heads/{state.branch}")
    checkout = ("reset", "-q", "--hard") if state.branch is not None else ("checkout", "-q", "--detach")
    if commit is not None and git.run(*checkout, commit) is None:
        losses.append(f"the files of commit {commit[:12]}: {git.complaint}")
    if state.patch and git.run("apply", "--whitespace=nowarn", feed=_attached(repository, state.patch)) is None:
        losses.append(f"the uncommitted changes: the patch no longer applies ({git.complaint})")
    return losses
