"""deadreckon beside DBOS, LangGraph and Temporal's dev server. See docs/how-it-works/benchmarks.md.

uv run --group bench python benchmarks/compare.py [--only turn,many] [--engines own-loop,dbos] [--quick]
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from comparison import machine, report
from comparison.cases import CASES, Sample
from comparison.effects import NotExactlyOnce
from comparison.engines import ENGINES
from comparison.options import positive, some_of
from comparison.processes import Failed
from comparison.report import Result
from comparison.work import Job
from measuring import compile_our_source, copy_tree, folder_bytes


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", type=some_of(CASES), action="extend", metavar="CASES", help=",".join(CASES))
    parser.add_argument("--engines", type=some_of(ENGINES), action="extend", help=",".join(ENGINES))
    parser.add_argument("--repeats", type=positive, help="3, or 1 with --quick")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it works")
    parser.add_argument("--tree", type=Path, help="is copied as the workspace; by default, this Python's install")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="%(default)s")
    options = parser.parse_args()
    if options.repeats is None:
        options.repeats = 1 if options.quick else 3
    options.tree = options.tree or (
        Path(argparse.__file__).with_name("json") if options.quick else Path(sys.base_prefix)
    )
    if not options.tree.is_dir():
        parser.error("--tree must be a folder")
    return options


def plan(options: argparse.Namespace) -> tuple[list[Result], dict[str, str]]:
    """What will run, and why each of the rest will not."""
    results, skipped = [], {}
    for name in dict.fromkeys(options.only or CASES):
        case = CASES[name]
        for engine in (each for each in case.engines if each in (options.engines or ENGINES)):
            if lack := ENGINES[engine].lacks(*["restic"] if case.has_workspace and engine == "dbos" else []):
                skipped[f"{name}, {engine}"] = lack
            elif engine in case.on_request and not options.engines:
                skipped[f"{name}, {engine}"] = "it takes minutes or gigabytes. Name it in --engines to run it"
            else:
                results.append(Result(name, engine, case.turns_for(engine, options.quick)))
    return results, skipped


def sample(result: Result, workspace: Path) -> Sample:
    case = CASES[result.case]
    with tempfile.TemporaryDirectory() as area, ENGINES[result.engine].started(Path(area).resolve()) as engine:
        folder = str(workspace) if case.has_workspace else None
        os.sync()  # so that nobody pays for another's unwritten pages
        job = Job(str(engine.area), result.turns, case.tasks, workspace=folder, by_command=case.by_command)
        return case.measure(engine, job)


def main() -> int:
    options, failed = parse_options(), {}
    results, skipped = plan(options)
    compile_our_source()
    for name, reason in skipped.items():
        print(f"Skipped {name}: {reason}.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        facts = {"machine": machine.describe(Path(scratch)), "skipped": skipped, "failed": failed}
        workspace = Path(scratch, "workspace").resolve()
        if any(CASES[result.case].has_workspace for result in results):
            copy_tree(options.tree, workspace, 1)
            facts["workspace"] = size = {"entries": len(list(workspace.rglob("*"))), "bytes": folder_bytes(workspace)}
            print(f"The workspace: {size['entries']} entries, {size['bytes'] / 1e6:.0f} MB", file=sys.stderr)
        for repeat in range(options.repeats):
            # Every other round runs backwards, so that a drift in the machine's pace favours nobody.
            for result in results[:: -1 if repeat % 2 else 1]:
                if repeat and not CASES[result.case].repeated:
                    continue
                name, started = f"{result.case}, {result.engine}, round {repeat + 1}", time.monotonic()
                try:
                    result.samples.append(sample(result, workspace))
                    print(f"{name}: {result.values[-1]:.4g} (took {time.monotonic() - started:.0f} s)", file=sys.stderr)
                except (Failed, NotExactlyOnce) as error:
                    failed[name] = f"{type(error).__name__}: {error}"
                    print(f"{name}: {failed[name]}", file=sys.stderr)
                report.write(options.out, results, facts)
    print(report.table(results))
    return 1 if failed or not results else 0


if __name__ == "__main__":
    sys.exit(main())
