"""`git push` as a compare-and-swap on one branch."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from deadreckon.errors import ToolError
from deadreckon.settings import command_environment, without_login
from deadreckon.tools import Call, Rejected, Tool, tool

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class _Git:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout = url, timeout

    def run(self, folder: Path | str, *arguments: str) -> "subprocess.CompletedProcess[str]":
        environment = command_environment(os.environ) | {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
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

    def tip(self, folder: Path, ref: str) -> str:
        lines = (line.split("\t") for line in self.output(folder, "ls-remote", "--", self.url, ref).splitlines())
        return next((commit for commit, name in lines if name == ref), "")

    def swap(self, folder: Path, ref: str, old: str, new: str) -> None:
        try:
            self.tip(folder, ref)  # a push that fails does not say whether it ever connected
        except OSError as error:
            raise Rejected(f"no connection to the remote was made: {error}", retry_after=0) from error
        flags = ("--porcelain", "--no-follow-tags", "--no-recurse-submodules", f"--force-with-lease={ref}:{old}")
        done = self.run(folder, "push", *flags, "--", self.url, f"{new}:{ref}")
        if refusal := re.search(r"^!\t.*\t(\[(remote )?rejected\].*)", done.stdout, re.MULTILINE):
            raise Rejected(f"{refusal[1]}; the branch must be at {old or 'no commit yet'}. {done.stderr}")
        if done.returncode:
            raise OSError(f"git push failed: {done.stderr}")

    def holds(self, folder: Path, ref: str, commit: str) -> bool:
        """Whether the remote branch is at this commit or has moved on from it."""
        if (tip := self.tip(folder, ref)) in ("", commit):
            return tip == commit
        objects = self.output(folder, "rev-parse", "--path-format=absolute", "--git-path", "objects")
        with tempfile.TemporaryDirectory() as scratch:  # a lookup must leave the workspace as it is
            self.output(scratch, "init", "--bare", f"--object-format={'sha1' if len(commit) == 40 else 'sha256'}")
            Path(scratch, "objects/info/alternates").write_text(objects)
            self.output(scratch, "fetch", "--no-tags", "--", self.url, ref)
            return commit in self.output(scratch, "rev-list", "FETCH_HEAD").split()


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

    def checked(call: Call, branch: str, *commits: str) -> tuple[Path, str]:
        if call.workspace is None:
            raise Rejected("this task has no workspace to push from")
        ref = f"refs/heads/{branch}"
        allowed = any(fnmatchcase(branch, pattern) for pattern in allow_branches)
        if not allowed or not branch.isprintable() or git.run(call.workspace, "check-ref-format", ref).returncode:
            raise Rejected(f"the branch must be a valid name that matches one of: {', '.join(allow_branches)}")
        if not all(map(_COMMIT.fullmatch, commits)):
            raise Rejected("name commits by their full hash, as `git rev-parse` prints it")
        return call.workspace, ref

    @tool(effect="external", settle_within=settle_within, timeout=3 * timeout, approval=approval, name=name)
    def push(call: Call, branch: str, commit: str, expected: str = "") -> dict[str, str]:
        """Push a commit to a remote branch. `expected` is the full hash that the branch has now, or "" if it is new."""
        folder, ref = checked(call, branch, commit, expected or commit)
        if git.run(folder, "merge-base", "--is-ancestor", expected or commit, commit).returncode:
            raise Rejected("the commit is not in the workspace, or does not descend from `expected`")
        git.swap(folder, ref, expected, commit)
        return {"branch": branch, "commit": commit, "previous": expected}

    @push.lookup
    def find(call: Call, branch: str, commit: str, expected: str = "") -> list[dict[str, str]]:
        found = git.holds(*checked(call, branch, commit), commit)
        return [{"branch": branch, "commit": commit, "previous": expected}] if found else []

    @push.undo
    def put_back(call: Call, branch: str, commit: str, expected: str = "") -> dict[str, str]:
        git.swap(*checked(call, branch, commit), commit, expected)  # refused if anyone has pushed since
        return {"branch": branch, "commit": expected}

    return push.declare(
        resource=without_login(url),
        permits=f"push forwards to {', '.join(allow_branches)}",
        revoked_by="the remote's administrator, by removing the key or token that Git uses",
        activity_log="the history of the remote's branches",
        reversible=True,
    )
