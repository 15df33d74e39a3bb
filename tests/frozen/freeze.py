"""Writes this release's folder: `python tests/frozen/freeze.py [--replace]`. Needs Linux, bwrap, curl and git.

The scenes run under a host name, in a folder and with a path to Python of their own, since events record those.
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


def mounts(how):
    """bwrap's flags for this machine's folders under a new root, which has room for the stage."""
    return [word for entry in Path("/").iterdir() if entry.name not in ("dev", "proc") for word in (how, entry, entry)]


def play(output, scenes):
    command = ["bwrap", "--unshare-all", "--die-with-parent", "--hostname", "example", "--uid", "1000", "--gid", "1000"]
    command += mounts("--ro-bind-try")
    command += ["--dev", "/dev", "--proc", "/proc", "--tmpfs", STAGE, "--bind", output, f"{STAGE}/release"]
    command += ["--dir", f"{STAGE}/tmp", "--chdir", STAGE, "--ro-bind", sys.prefix, f"{STAGE}/python"]
    command += [Path(STAGE, "python", Path(sys.executable).relative_to(sys.prefix)), "-m", "frozen.scenes", *scenes]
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
    parser.add_argument("--only", nargs="+", default=(), metavar="SCENE", help="try these scenes, and write nothing")
    options = parser.parse_args()
    folder = HERE / tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    if folder.exists() and not (options.replace or options.only):
        sys.exit(f"{folder} exists. Raise the version, or pass --replace if this one has not been released.")
    if shutil.which("bwrap") is None:
        sys.exit("bwrap is not on PATH. Install bubblewrap.")
    with tempfile.TemporaryDirectory() as scratch:
        (output := Path(scratch, "release")).mkdir()
        play(output, options.only)
        refuse_local_paths(output)
        if options.only:
            return
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(output, folder, copy_function=shutil.copyfile)
    print(f"Wrote {folder}.")


if __name__ == "__main__":
    main()
