"""Fuzzes one target with atheris: PYTHONPATH=tests uv run --group fuzz python -m fuzz events --seconds 45"""

import argparse
import importlib
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path
from random import Random

import atheris

parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
parser.add_argument("target", choices=["events", "snapshots", "bundles", "messages", "traffic", "texts", "records"])
parser.add_argument("--seconds", type=float, default=45)
parser.add_argument("--folder", type=Path, help="keeps the corpus and the findings; a new temporary one by default")
parser.add_argument("--replay", type=Path, metavar="FILE", help="run one finding, and show its traceback")
options = parser.parse_args()

with atheris.instrument_imports(include=["deadreckon"], enable_loader_override=False):
    target = importlib.import_module(f"fuzz.{options.target}")
if options.replay:
    target.check(options.replay.read_bytes())
    sys.exit()

folder = options.folder or Path(tempfile.mkdtemp(prefix="deadreckon-fuzz-"))
(corpus := folder / options.target).mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(target.seeds()):
    (corpus / f"seed-{number}").write_bytes(seed)
findings, inputs, deadline = set(), 0, time.monotonic() + options.seconds


def mutate(data, max_size, seed):
    random = Random(seed)
    return atheris.Mutate(data, max_size) if random.random() < 0.15 else target.mutate(data, random)[:max_size]


def check(data):
    """Goes on after a finding, and keeps one input for each line that raises."""
    global inputs
    inputs += 1
    try:
        target.check(data)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = ([each for each in frames if "site-packages" not in each.filename and "/lib/" not in each.filename])[-1]
        if (name := f"{Path(frame.filename).stem}-{frame.lineno}-{type(error).__name__}") not in findings:
            findings.add(name)
            (path := folder / f"{options.target}-{name}").write_bytes(data)
            print(f"{path}: {frame.line}: {str(error)[:200]}", flush=True)
    if time.monotonic() > deadline:
        print(f"{options.target}: {inputs} inputs, {len(findings)} findings, in {folder}", flush=True)
        os._exit(bool(findings))  # libFuzzer never returns, and would exit with 0


flags = ["-max_len=32768", "-len_control=0", "-timeout=5", f"-artifact_prefix={folder}/{options.target}-"]
atheris.Setup([sys.argv[0], str(corpus), *flags], check, custom_mutator=mutate)
atheris.Fuzz()
