"""What the benchmarks share."""

import compileall
import os
import shutil
import statistics
from pathlib import Path

import deadreckon


def compile_our_source() -> None:
    """As an install does for the peers. With PYTHONDONTWRITEBYTECODE set, each of our starts would compile it anew."""
    for folder, _, _ in os.walk(Path(deadreckon.__file__).parent, followlinks=True):
        compileall.compile_dir(folder, maxlevels=0, quiet=1)


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def copy_tree(source: Path, tree: Path, copies: int) -> None:
    """Later copies have their bytes substituted, so that nobody can deduplicate them."""
    tree.mkdir()
    for copy in range(copies):
        shutil.copytree(source, tree / str(copy), symlinks=True)
        table = bytes((byte + copy) % 256 for byte in range(256))
        for path in (tree / str(copy)).rglob("*") if copy else ():
            if path.is_file() and not path.is_symlink():
                path.chmod(0o644)
                path.write_bytes(path.read_bytes().translate(table))
