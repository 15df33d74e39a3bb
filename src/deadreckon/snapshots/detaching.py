"""Changes whatever in a copied tree would lead back to the original, so that work in the copy stays there."""

import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deadreckon.errors import WorkspaceError

_LARGEST_TEXT_BYTES = 1024 * 1024
_GIT_CONFIGS = ("config", "config.worktree")
_OWN_WORK_TREE = re.compile(rb"(?im)^[ \t]*(worktree[ \t]*=.*|bare[ \t]*=[ \t]*true[ \t]*)\n?")
# What a repository holds for its main work tree alone. A linked one has its own.
_OF_THE_MAIN_TREE = re.compile(
    r"(logs/)?HEAD|[A-Z_]+|index|sharedindex\..*|config\.worktree|rebase-.*|sequencer|info/sparse-checkout"
    r"|refs/(bisect|worktree|rewritten)|modules"
)
_NEVER_COPIED = re.compile(r"worktrees|commondir|gitdir|locked|gc\.pid|.*\.lock|.*\.ipc")
_FINDS_A_PACKAGE = re.compile(r".*\.(pth|egg-link)|__editable__.*\.py|_.*_editable.*\.py|direct_url\.json")


def detach(copy: Path, original: Path, *, trusted: bool) -> list[str]:
    """Returns the paths that it changed.

    A tree that is not `trusted` could name any repository on this host. It gets a copy only of one that names it too.
    """
    job = _Detach(Path(os.path.realpath(copy)), original, trusted)
    if job.copy != job.original:
        try:
            job.run()
        except OSError as error:
            raise WorkspaceError(f"cannot part {copy} from {original}: {error}. Mend that, and try again.") from error
    return sorted(job.changed)


def _text(path: Path) -> bytes:
    """Nothing, unless it is a small plain file of text."""
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _LARGEST_TEXT_BYTES:
        return b""
    return b"" if b"\0" in (data := path.read_bytes()) else data


def _named_in(file: Path, base: Path, prefix: bytes = b"") -> Path | None:
    text = _text(file).rstrip(b"\r\n")
    return _real(base / os.fsdecode(text.removeprefix(prefix))) if text and text.startswith(prefix) else None


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_git_folder(folder: Path) -> bool:
    return (folder / "HEAD").is_file() and ((folder / "objects").is_dir() or (folder / "commondir").is_file())


def _work_tree_of(config: Path, base: Path) -> Path | None:
    found = re.search(rb'(?im)^[ \t]*worktree[ \t]*=[ \t]*"?(.*?)"?[ \t]*$', _text(config))
    return _real(base / os.fsdecode(found[1])) if found else None


def _copy_git_folder(source: Path, target: Path, but: re.Pattern[str] = _NEVER_COPIED) -> None:
    def ignored(folder: str, names: list[str]) -> list[str]:
        paths = {name: os.path.relpath(os.path.join(folder, name), source) for name in names}
        unwanted = {name for name, path in paths.items() if but.fullmatch(path) or _NEVER_COPIED.fullmatch(path)}
        return [name for name in names if name in unwanted or not os.path.exists(os.path.join(folder, name))]

    shutil.copytree(source, target, ignore=ignored, dirs_exist_ok=True)


class _Detach:
    def __init__(self, copy: Path, original: Path, trusted: bool) -> None:
        self.copy, self.original, self.trusted = copy, _real(original), trusted
        spellings = b"|".join(re.escape(os.fsencode(path)) for path in (original, self.original))
        self.mention = re.compile(rb"(?:(?<![\w./-])|(?<=file://))(?:" + spellings + rb")(?![^/\s\"':;])")
        self.changed: set[str] = set()

    def run(self) -> None:
        venvs: set[Path] = set()
        pending = [self.copy]
        while pending:
            folder = pending.pop()
            if (folder / "pyvenv.cfg").is_file() or (folder / "conda-meta").is_dir():
                venvs.add(folder)
            self._own_repository(folder / ".git")
            if ".git" in folder.relative_to(self.copy).parts and _is_git_folder(folder):
                self._part_git_folder(folder)
            holds_scripts = folder.name == "bin" and folder.parent in venvs
            for entry in list(os.scandir(folder)):
                if entry.is_symlink():
                    self._turn_link(Path(entry))
                elif entry.is_dir():
                    pending.append(Path(entry))
                elif holds_scripts or folder.name == ".bin" or self._is_python_setting(folder, entry.name):
                    self._rename_mentions(Path(entry))

    def _is_python_setting(self, folder: Path, name: str) -> bool:
        installed = "site-packages" in (folder.name, folder.parent.name)
        return name == "pyvenv.cfg" or (installed and _FINDS_A_PACKAGE.fullmatch(name) is not None)

    def _as_it_was(self, path: Path) -> Path:
        return self.original / path.relative_to(self.copy)

    def _twin(self, path: Path) -> Path | None:
        """What stands in the copy for this path of the original."""
        if path.is_relative_to(self.copy) and self.copy.is_relative_to(self.original):
            return path
        return self.copy / path.relative_to(self.original) if path.is_relative_to(self.original) else None

    @contextmanager
    def _changing(self, path: Path) -> Iterator[None]:
        mode = stat.S_IMODE(path.parent.stat().st_mode)
        path.parent.chmod(mode | stat.S_IRWXU)
        yield
        path.parent.chmod(mode)
        self.changed.add(str(path.relative_to(self.copy)))

    def _rewrite(self, path: Path, data: bytes) -> None:
        if data != _text(path):
            with self._changing(path):
                mode = stat.S_IMODE(path.lstat().st_mode)
                path.unlink()
                path.write_bytes(data)
                path.chmod(mode)

    def _rename_mentions(self, path: Path) -> None:
        data = self.mention.sub(lambda _: os.fsencode(self.copy), _text(path))
        if data != _text(path) and " " in str(self.copy):  # a first line cannot name a program with a space in its path
            launcher = rb"""#!/bin/sh\n'''exec' "\1" "$0" "$@"\n' '''"""
            data = re.sub(rb"\A#!(" + re.escape(os.fsencode(self.copy)) + rb"\S*python[\d.]*)(?=\n)", launcher, data)
        self._rewrite(path, data)

    def _turn_link(self, link: Path) -> None:
        target = os.readlink(link)
        if not os.path.isabs(target) and Path(os.path.normpath(link.parent / target)).is_relative_to(self.copy):
            return
        # The last part may be a link that leads on, as a venv's python is.
        meant = self._as_it_was(link.parent) / target
        twin = self._twin(Path(os.path.normpath(_real(meant.parent) / meant.name))) or self._twin(_real(meant))
        if twin is not None:
            with self._changing(link):
                link.unlink()
                link.symlink_to(os.path.relpath(twin, link.parent))

    def _own_repository(self, pointer: Path) -> None:
        """A linked work tree or a submodule has a file or a link in place of its `.git` folder."""
        tree = self._as_it_was(pointer.parent)
        theirs = _real(tree / os.readlink(pointer)) if pointer.is_symlink() else _named_in(pointer, tree, b"gitdir: ")
        if theirs is None:
            return
        if (twin := self._twin(theirs)) is not None:
            if not pointer.is_symlink() and _named_in(pointer, pointer.parent, b"gitdir: ") != twin:
                self._rewrite(pointer, b"gitdir: " + os.fsencode(os.path.relpath(twin, pointer.parent)) + b"\n")
            return
        if not _is_git_folder(theirs):
            return
        names_it_too = _named_in(theirs / "gitdir", theirs) == tree / ".git"
        names_it_too = names_it_too or _work_tree_of(theirs / "config", theirs) == tree
        with self._changing(pointer):
            pointer.unlink()
            if not (self.trusted or names_it_too):
                pointer.write_text("The original's repository was not copied.\n")  # Git stops here, and looks no higher
                return
            if (common := _named_in(theirs / "commondir", theirs)) is not None:
                _copy_git_folder(common, pointer, but=_OF_THE_MAIN_TREE)
            _copy_git_folder(theirs, pointer, but=re.compile("modules"))
            for config in (pointer / name for name in _GIT_CONFIGS):
                self._rewrite(config, _OWN_WORK_TREE.sub(b"", _text(config)))
            self._take_borrowed_objects(pointer / "objects", (common or theirs) / "objects")

    def _part_git_folder(self, folder: Path) -> None:
        was = self._as_it_was(folder)
        for link in [Path(entry) for entry in os.scandir(folder) if entry.is_symlink()]:
            shared = _real(was / os.readlink(link))
            if self.trusted and self._twin(shared) is None and shared.exists():
                with self._changing(link):
                    link.unlink()
                    shutil.copytree(shared, link) if shared.is_dir() else shutil.copy2(shared, link)
        for config in (folder / name for name in _GIT_CONFIGS):
            if (tree := _work_tree_of(config, was)) is not None and self._twin(tree) is None:
                self._rewrite(config, _OWN_WORK_TREE.sub(b"", _text(config)))
        for name in (*_GIT_CONFIGS, "commondir", "gitdir"):
            self._rename_mentions(folder / name)
        if self.trusted and not (folder / "objects").is_symlink():
            self._take_borrowed_objects(folder / "objects", was / "objects")
        for record in () if (folder / "worktrees").is_symlink() else list(folder.glob("worktrees/*/gitdir")):
            linked = _named_in(record, self._as_it_was(record.parent))
            if linked is not None and self._twin(linked) is None and not record.parent.is_symlink():
                with self._changing(record.parent):  # else `git worktree remove` in the copy deletes that folder
                    shutil.rmtree(record.parent)

    def _take_borrowed_objects(self, objects: Path, was: Path) -> None:
        """Git's alternates: objects that lie in another repository, which may drop them."""

        def lenders(folder: Path, base: Path) -> list[Path]:
            lines = _text(folder / "info/alternates").splitlines()
            return [_real(base / os.fsdecode(line)) for line in lines if line and not line.startswith(b"#")]

        found = lenders(objects, was)
        for lender in found:
            found += [further for further in lenders(lender, lender) if further not in found]
            for file in (*lender.glob("??/*"), *lender.glob("pack/pack-*")):
                if not os.path.lexists(target := objects / file.relative_to(lender)):
                    target.parent.mkdir(exist_ok=True)
                    shutil.copy2(file, target)
        if found and all(lender.is_dir() for lender in found):
            with self._changing(objects / "info/alternates"):
                (objects / "info/alternates").unlink()
