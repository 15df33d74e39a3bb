"""Commands under their watch and gateway, with accounts that only record, and servers that are not theirs."""

import shlex
import socket
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from deadreckon.gateway import keeper
from deadreckon.gateway.escort import Escort
from deadreckon.host import processes
from deadreckon.host.sandbox import Jail
from deadreckon.schemas.gateway import Passage, Reaching, Terms
from deadreckon.schemas.values import Policy, Sandbox
from support.programs import program
from support.rig import PATIENCE, eventually


def python(code):
    return f"{sys.executable} -I -S -c {shlex.quote('import os, socket, sys; ' + code)}"


def dial(port, host="127.0.0.1"):
    """Prints what the server says, or bash's error."""
    return f"head -n1 </dev/tcp/{host}/{port}"


def dial_unix(path):
    return python(f"s = socket.socket(socket.AF_UNIX); s.connect({str(path)!r}); print(s.recv(9).decode(), end='')")


class Greeter:
    """Says hello to each connection, and counts them."""

    def __init__(self, address=("127.0.0.1", 0), family=socket.AF_INET, **options):
        self._listener, self.calls = socket.create_server(address, family=family, **options), 0
        self.port = None if family == socket.AF_UNIX else self._listener.getsockname()[1]
        self.name = f"localhost:{self.port}"
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with suppress(OSError):
            while True:
                with self._listener.accept()[0] as connection, suppress(OSError):
                    self.calls += 1
                    connection.sendall(b"hello\n")

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class Running:
    def __init__(self, command, escort=None, started=None):
        self.command, self.escort, self.started, self.remarks = command, escort, started, None

    @property
    def out(self):
        path = Path(f"{self.command.stem}.out")
        return path.read_text() if path.exists() else ""

    def says(self, text):
        eventually(lambda: text in self.out, repr(text))
        return self

    def wait(self):
        self.started.command.wait(PATIENCE)
        return self.end()

    def end(self):
        if self.remarks is None:
            processes.end(self.command.owner, self.started and self.started.command.pid)
            self.remarks = self.escort.close() if self.escort else []
            for process in self.started or ():
                process.wait(PATIENCE)
        return self


class Yard(ExitStack):
    def __init__(self, root):
        super().__init__()
        self.root, self.home, self.folder = root, root / "home", root / "workspace"
        self.spool = self.home / "spool/t"
        self.folder.mkdir(exist_ok=True)
        self.reports, self.answer, self._count = [], lambda _: Passage(), 0
        self.policy, self.forbidden = Policy(), ()

    def accounts(self, report):
        self.reports.append(report)
        return self.answer(report)

    @property
    def claimed(self):
        return [each.address.name for each in self.reports if isinstance(each, Reaching) and each.how == "connection"]

    def greeter(self, *arguments, **options):
        self.callback((server := Greeter(*arguments, **options)).close)
        return server

    def jail(self, **terms):
        program("bwrap", "bubblewrap")
        return Jail(Sandbox(**terms), self.folder, (self.home,), ())

    def command(self, text, jail=None, is_job=False):
        self._count += 1
        stem, owner = self.spool / f"op-{self._count}", f"test-{id(self)}-{self.root.name}-{self._count}"
        return processes.Command(text, self.folder, stem, owner, (), jail, is_job, self.home)

    def start(self, text, jail=None, task="t"):
        command = self.command(text, jail)
        escort = Escort(Terms(task, self.policy, self.forbidden), self.accounts, self.spool)
        self.callback((running := Running(command, escort, escort.start(command))).end)
        return running

    def run(self, text, jail=None):
        return self.start(text, jail).wait()

    def job(self, text, jail=None):
        running = Running(command := self.command(text, jail, is_job=True))
        running.keeper = keeper.start(command, Terms("t", self.policy, self.forbidden), "op-job", self.spool)
        self.callback(running.keeper.wait, PATIENCE)
        self.callback(running.end)
        eventually(lambda: running.keeper.poll() is not None or processes.owned(command.owner), "the job's start")
        return running

    def desk(self):
        desk = keeper.Desk(self.spool, {"op-job": self.accounts}.__getitem__, lambda: self.policy)
        self.callback(desk.close)
        assert desk.delivered.wait(PATIENCE)
        return desk

    def pause(self, name):
        """A command that waits until the test has made that file."""
        return f"until [ -e {name} ]; do sleep 0.01; done"

    def go(self, name):
        (self.folder / name).touch()
