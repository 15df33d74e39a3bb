"""`git push` as a compare-and-swap on one branch."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from deadreckon.config.settings import command_environment
from deadreckon.errors import ToolError
from deadreckon.schemas.addresses import without_login
from deadreckon.tools.definition import Call, Rejected, Tool, Uncertain, tool

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_REFUSAL = re.compile(r"^!\t.*\t(\[(remote )?rejected\].*)", re.MULTILINE)
# What a server says to a request whose twin has moved the branch, or is moving it.
_CONTENDED = re.compile(r"failed to (update|delete|lock)|(cannot|unable to) lock|old value|already exists|transaction")


class _Git:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout = url, timeout

    def run(self, folder: Path | str, *arguments: str, **variables: str) -> "subprocess.CompletedProcess[str]":
        environment = command_environment(os.environ) | {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"} | variables
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = ["git", "-C", str(folder), *arguments]
        with subprocess.Popen(command, env=environment, start_new_session=True, errors="replace", **pipes) as process:
            try:
                output, errors = process.communicate(timeout=self._timeout)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)  # ssh too: the attempt must be over when we say so
                raise TimeoutError(f"git {arguments[0]} took more than {self._timeout:g} s") from None
        return subprocess.CompletedProcess(command, process.returncode, output.strip(), errors.strip())

    def output(self, folder: Path | str, *arguments: str) -> str:
        done = self.run(folder, *arguments)
        if done.returncode:
            raise OSError(f"git {arguments[0]} failed: {done.stderr}")
        return done.stdout

    @contextmanager
    def apart_from(self, workspace: Path) -> Iterator[Path]:
        """A repository with the workspace's objects. The agent writes its config and hooks, so those stay out."""
        asked = ("--show-object-format", "--path-format=absolute", "--git-path", "objects", "--git-path", "shallow")
        if (found := self.run(workspace, "rev-parse", *asked)).returncode:
            raise Rejected(f"the workspace is not a repository: {found.stderr}")
        object_format, objects, shallow = found.stdout.splitlines()
        with tempfile.TemporaryDirectory() as scratch:
            self.output(scratch, "init", "--bare", f"--object-format={object_format}")
            Path(scratch, "objects/info/alternates").write_text(objects)
            if os.path.isfile(shallow):
                shutil.copy(shallow, scratch)
            yield Path(scratch)

    def tip(self, folder: Path, ref: str) -> str:
        lines = (line.split("\t") for line in self.output(folder, "ls-remote", "--", self.url, ref).splitlines())
        return next((commit for commit, name in lines if name == ref), "")

    def swap(self, folder: Path, ref: str, old: str, new: str, landed: Callable[[], bool]) -> None:
        try:
            tip = self.tip(folder, ref)  # a push that fails does not say whether it ever connected
        except OSError as error:
            raise Rejected(f"no connection to the remote was made: {error}", retry_after=0) from error
        if tip != old:  # Git calls it a success if the branch is at `new`, and an undo would remove another's push
            raise Rejected(f"the branch is at {tip or 'no commit'}, and must be at {old or 'no commit yet'}")
        flags = ("--porcelain", "--no-follow-tags", "--no-recurse-submodules", f"--force-with-lease={ref}:{old}")
        trace = folder / "curl.trace"
        tracing = {"GIT_TRACE_CURL": str(trace), "GIT_TRACE_CURL_NO_DATA": "1", "GIT_TRACE_REDACT": "1"}
        done = self.run(folder, "push", *flags, "--", self.url, f"{new}:{ref}", **tracing)
        if not done.returncode:
            return
        refusal = _REFUSAL.search(done.stdout)
        was_sent = refusal is None or bool(refusal[2])
        if was_sent and landed():
            return
        # libcurl sends a request again if its connection dies, and so may a proxy. The first may yet land.
        resent = trace.exists() and b"Connection died" in trace.read_bytes()
        if refusal is None or (was_sent and (resent or _CONTENDED.search(refusal[1]))):
            raise Uncertain(f"git push failed, and the remote does not show it so far: {done.stderr}")
        raise Rejected(f"{refusal[1]}; the branch must be at {old or 'no commit yet'}. {done.stderr}")

    def holds(self, folder: Path, ref: str, commit: str) -> bool:
        """Whether the remote branch is at this commit or has moved on from it."""
        if (tip := self.tip(folder, ref)) in ("", commit):
            return tip == commit
        # With all of the history: a shallow clone's edge could hide the commit.
        deepen = ["--unshallow"] if (folder / "shallow").exists() else []
        self.output(folder, "fetch", "--no-tags", *deepen, "--", self.url, ref)
        return commit in self.output(folder, "rev-list", "FETCH_HEAD").split()


def git_push(
    url: str,
    allow_branches: Sequence[str],
    *,
    settle_within: float = 60,
    timeout: float = 120,
    approval: bool = False,
    name: str = "git_push",
) -> Tool[..., Any]:
    """Pushes from the repository at the workspace's root, to a URL or an absolute path, and only forwards."""
    if isinstance(allow_branches, str) or not (":" in url or url.startswith("/")):
        raise ToolError(f"{name}: give the remote's URL, not its name, and a list of branch globs")
    git = _Git(url, timeout)

    @contextmanager
    def checked(call: Call, branch: str, *commits: str) -> Iterator[tuple[Path, str]]:
        if call.workspace is None:
            raise Rejected("this task has no workspace to push from")
        ref = f"refs/heads/{branch}"
        allowed = any(fnmatchcase(branch, pattern) for pattern in allow_branches)
        if not allowed or not branch.isprintable() or git.run(call.workspace, "check-ref-format", ref).returncode:
            raise Rejected(f"the branch must be a valid name that matches one of: {', '.join(allow_branches)}")
        if not all(map(_COMMIT.fullmatch, commits)):
            raise Rejected("name commits by their full hash, as `git rev-parse` prints it")
        with git.apart_from(call.workspace) as folder:
            yield folder, ref

    @tool(effect="external", settle_within=settle_within, timeout=3 * timeout, approval=approval, name=name)
    def push(call: Call, branch: str, commit: str, expected: str = "") -> dict[str, str]:
        """Push a commit to a remote branch. `expected` is the full hash that the branch has now, or "" if it is new."""
        with checked(call, branch, commit, expected or commit) as (folder, ref):
            if git.run(folder, "merge-base", "--is-ancestor", expected or commit, commit).returncode:
                raise Rejected("the commit is not in the workspace, or does not descend from `expected`")
            git.swap(folder, ref, expected, commit, lambda: git.holds(folder, ref, commit))
        return {"branch": branch, "commit": commit, "previous": expected}

    @push.lookup
    def find(call: Call, branch: str, commit: str, expected: str = "") -> list[dict[str, str]]:
        with checked(call, branch, commit) as (folder, ref):
            found = git.holds(folder, ref, commit)
        return [{"branch": branch, "commit": commit, "previous": expected}] if found else []

    @push.undo
    def put_back(call: Call, branch: str, commit: str, expected: str = "") -> dict[str, str]:
        with checked(call, branch, commit) as (folder, ref):
            # Refused if anyone has pushed since.
            git.swap(folder, ref, commit, expected, lambda: not git.holds(folder, ref, commit))
        return {"branch": branch, "commit": expected}

    return push.declare(
        resource=without_login(url),
        permits=f"push forwards to {', '.join(allow_branches)}",
        revoked_by="the remote's administrator, by removing the key or token that Git uses",
        activity_log="the history of the remote's branches",
        reversible=True,
    )
