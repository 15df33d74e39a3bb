"""An independent walk of a tree: it shares no code with the snapshotter."""

import hashlib
import os
import shutil
import stat
import subprocess

GIT_ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": "test",
    "GIT_AUTHOR_EMAIL": "test@example.invalid",
    "GIT_COMMITTER_NAME": "test",
    "GIT_COMMITTER_EMAIL": "test@example.invalid",
}


def walk(root, times=True, ignore=()):
    root, found, pending = os.fsencode(root), {}, [b""]
    while pending:
        folder = pending.pop()
        for name in os.listdir(os.path.join(root, folder)):
            if os.fsdecode(name) in ignore:
                continue
            relative = os.path.join(folder, name)
            path = os.path.join(root, relative)
            status, content = os.lstat(path), None
            if stat.S_ISDIR(status.st_mode):
                pending.append(relative)
            elif stat.S_ISLNK(status.st_mode):
                content = os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    content = hashlib.file_digest(file, "sha256").hexdigest()
            found[relative] = (oct(status.st_mode), status.st_mtime_ns if times else 0, content)
    return found


def names_by_inode(folder, ignore=()):
    groups = {}
    for path in walk(folder, ignore=ignore):
        groups.setdefault(os.lstat(os.path.join(os.fsencode(folder), path)).st_ino, []).append(path)
    return sorted(map(sorted, groups.values()))


def contents(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


def wipe(root):
    shutil.rmtree(root)


def git(folder, *arguments, check=True):
    command = ["git", "-C", str(folder), *arguments]
    done = subprocess.run(command, env=os.environ | GIT_ENVIRONMENT, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done.stdout
