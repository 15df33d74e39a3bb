"""The `deadreckon` command. Only this module turns errors into exit statuses."""

import errno
import os
import sys
import threading
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import click

from deadreckon.cli.command import cli
from deadreckon.cli.terminal import print_json
from deadreckon.errors import DeadreckonError, UsageError
from deadreckon.host import WORK_THREAD
from deadreckon.schemas.wording import clean

for _file in Path(__file__).parent.glob("*_commands.py"):
    import_module(f"deadreckon.cli.{_file.stem}")  # which adds its commands to `cli`


def _print_as_json(code: str, message: str) -> None:
    if "--json" in sys.argv[1:]:
        print_json({"error": {"code": code, "message": clean(message)}})


def _fail(code: str, message: str, status: int) -> int:
    click.echo(f"deadreckon: {clean(message)}", err=True)
    _print_as_json(code, message)
    return status


def _run() -> int:
    try:
        return int(cli.main(prog_name="deadreckon", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        _print_as_json(UsageError.code, error.format_message())
        return error.exit_code
    except click.Abort:
        return 130
    except DeadreckonError as error:
        return _fail(error.code, str(error), 2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        if error.errno is None:
            raise
        remedies = {errno.ENOSPC: "Make room on the disk of DEADRECKON_HOME", errno.ENOENT: "Check the path"}
        remedy = remedies.get(error.errno, "Mend that")
        return _fail("error", f"{error.filename or 'a write failed'}: {error.strerror}. {remedy}, and try again.", 1)


def main() -> NoReturn:
    status = _run()
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    if any(not thread.daemon or thread.name == WORK_THREAD for thread in others):
        # Python would wait for a thread that a tool left behind, and abort on one of ours that is inside DuckDB.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)
