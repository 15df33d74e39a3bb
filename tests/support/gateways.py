"""A gateway with real clients on one side, and a record of its reports in place of the ledger."""

import os
import secrets
import socket
import subprocess
import threading
from contextlib import ExitStack

import pytest

from deadreckon.gateway.proxy import Gateway
from deadreckon.schemas.gateway import Passage, Sending, Terms
from deadreckon.schemas.values import Policy
from support.git_server import GIT_ENVIRON
from support.http_server import PATIENCE
from support.web_service import WebService


class Stage(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.task = folder, secrets.token_hex(4)
        self.roots = folder / "trusted.pem"
        self.environ = {"PATH": os.environ["PATH"], "HOME": str(folder), "SSL_CERT_FILE": str(self.roots)} | GIT_ENVIRON
        self.reports, self.own_ports = [], set()
        self.decide = lambda report: None
        self._reported = threading.Condition()

    def serve(self, scheme="http", **options):
        return self.enter_context(WebService(self.roots if scheme == "https" else None, **options))

    def open(self, forbidden=(), **policy):
        terms = Terms(self.task, Policy(**policy), forbidden)
        self.gateway = Gateway(terms, self._accounts, self._is_own, self.environ, self.folder / "roots")
        self.callback(self.gateway.close, 0)
        return self.gateway

    def _is_own(self, _ip, port):
        return port in self.own_ports

    def _accounts(self, report):
        with self._reported:
            self.reports.append(report)
            op = f"op-{len(self.told(Sending))}"
            self._reported.notify_all()
        return self.decide(report) or Passage(op=op, attempt=1)

    def told(self, kind):
        return [report for report in self.reports if isinstance(report, kind)]

    def wait_for(self, kind, count=1):
        with self._reported:
            assert self._reported.wait_for(lambda: len(self.told(kind)) >= count, PATIENCE)
        return self.told(kind)[count - 1]

    def start(self, script):
        environ = self.environ | self.gateway.variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = self.enter_context(subprocess.Popen(["bash", "-c", script], env=environ, cwd=self.folder, **pipes))
        self.callback(process.kill)
        return process

    def run(self, script):
        process = self.start(script)
        process.out, process.errors = process.communicate()
        return process

    def output(self, script):
        process = self.run(script)
        assert process.returncode == 0, process.errors
        return process.out

    def connect(self, sending=b""):
        client = self.enter_context(socket.create_connection(("127.0.0.1", self.gateway.port), PATIENCE))
        client.sendall(sending)
        return client

    def tunnel(self, port):
        client = self.connect(b"CONNECT localhost:%d HTTP/1.1\r\n\r\n" % port)
        assert read_until(client, b"\r\n\r\n").startswith(b"HTTP/1.1 200")
        return client


def read_until(client, end=None):
    """Or until it closes."""
    data = b""
    while not (end and data.endswith(end)) and (more := client.recv(1)):
        data += more
    return data


def raw_request(url, method="POST", body="x"):
    return f"{method} {url} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


@pytest.fixture
def stage(tmp_path):
    with Stage(tmp_path) as made:
        yield made


@pytest.fixture(params=["http", "https"])
def web(request, stage):
    service = stage.serve(request.param)
    stage.open()
    return service


@pytest.fixture
def plain(stage):
    service = stage.serve()
    stage.open()
    return service
