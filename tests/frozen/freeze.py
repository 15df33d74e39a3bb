"""Writes this release's folder: `python tests/frozen/freeze.py [--replace]`. Needs Linux, bwrap and git.

The scenes run under a host name and in a folder of their own, since events record both.
"""

import argparse
import gzip
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parent.parent
STAGE = "/example"


def play(output):
    command = ["bwrap", "--unshare-all", "--die-with-parent", "--hostname", "example", "--uid", "1000", "--gid", "1000"]
    for entry in Path("/").iterdir():
        if entry.name not in ("dev", "proc"):
            command += ["--ro-bind-try", entry, entry]
    command += ["--dev", "/dev", "--proc", "/proc", "--tmpfs", STAGE, "--bind", output, f"{STAGE}/release"]
    command += ["--dir", f"{STAGE}/tmp", "--chdir", STAGE, sys.executable, "-m", "frozen.scenes"]
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(HERE.parent), "HOME": STAGE, "TMPDIR": f"{STAGE}/tmp"}
    if subprocess.run(command, env=environment | {"USER": "ada", "TZ": "UTC"}, umask=0o022).returncode:
        sys.exit("The scenes failed, and nothing was written.")


def refuse_local_paths(output):
    for path in output.iterdir():
        data = path.read_bytes()
        data = gzip.decompress(data) if path.suffix in (".gz", ".backup") else data
        for local in (REPOSITORY, sys.prefix, sys.base_prefix, Path.home()):
            if os.fsencode(f"{local}/") in data:
                sys.exit(f"{path.name} names {local}, so nothing was written.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replace", action="store_true", help="only for a version that has not been released")
    replace = parser.parse_args().replace
    folder = HERE / tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    if folder.exists() and not replace:
        sys.exit(f"{folder} exists. Raise the version, or pass --replace if this one has not been released.")
    if shutil.which("bwrap") is None:
        sys.exit("bwrap is not on PATH. Install bubblewrap.")
    with tempfile.TemporaryDirectory() as scratch:
        (output := Path(scratch, "release")).mkdir()
        play(output)
        refuse_local_paths(output)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(output, folder, copy_function=shutil.copyfile)
    print(f"Wrote {folder}.")


if __name__ == "__main__":
    main()
