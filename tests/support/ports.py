import os
import socket
from contextlib import ExitStack, suppress


def free_ports(count):
    """For programs that cannot pick their own. They lie below the range from which the system hands out others."""
    ports, port = [], 12_000 + os.getpid() % 400 * 40
    with ExitStack() as stack:
        while len(ports) < count:
            port += 1
            with suppress(OSError):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
                ports.append(port)
    return ports


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
