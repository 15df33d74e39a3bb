"""What the connection watch claims, lets pass and refuses."""

import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from deadreckon.gateway import seccomp
from deadreckon.gateway.escort import Escort, why_unwatched
from deadreckon.gateway.servers import Names, TaskServers
from deadreckon.schemas.gateway import Address, Passage, Terms
from deadreckon.schemas.values import Host, Policy
from support.escorted import dial, dial_unix, python
from support.http_server import Gate
from support.ports import free_ports
from support.programs import program
from support.rig import PATIENCE, SUPPORT, eventually, lives

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the watch needs Linux")

WITH_SUPPORT = {"PYTHONPATH": os.pathsep.join([str(SUPPORT.parent), *sys.path])}
CLIENTS = {
    "bash": "env -i bash -c 'head -n1 </dev/tcp/127.0.0.1/{port}'",
    "curl": "curl -s --noproxy '*' telnet://localhost:{port} </dev/null",
    "python": python("print(socket.create_connection(('::ffff:127.0.0.1', {port})).recv(5).decode())"),
    "node": "node -e \"require('net').connect({port}, '127.0.0.1').pipe(process.stdout)\"",
}


def serve(address, family="AF_INET", prelude="", **options):
    """A server that says "mine", and leaves the file `up` when it listens."""
    return python(
        f"{prelude}s = socket.create_server({address!r}, family=socket.{family}, **{options}); open('up', 'w')\n"
        "while True: s.accept()[0].sendall(b'mine\\n')"
    )


@pytest.mark.parametrize("client", CLIENTS)
def test_a_connection_is_claimed_once_and_before_it_is_made(yard, client):
    if client == "node":
        program("node", "nodejs")
    server, calls_at_claim = yard.greeter(), []
    yard.answer = lambda _: calls_at_claim.append(server.calls) or Passage()

    done = yard.run(f"for _ in 1 2; do {CLIENTS[client].format(port=server.port)}; done")

    assert (done.out, done.remarks) == ("hello\nhello\n", [])
    assert (yard.claimed, calls_at_claim) == ([server.name], [0])


def test_a_refused_connection_is_not_made_and_is_remarked_on_once(yard):
    server, yard.answer = yard.greeter(), lambda _: Passage("op-1 is unknown.")

    done = yard.run(f"{dial(server.port)}; {dial(server.port)}")

    assert (server.calls, "Permission denied" in done.out) == (0, True)
    assert done.remarks == [f"A connection to {server.name} was refused: op-1 is unknown."]


def test_what_reaches_nothing_outside_is_not_reported(yard, closed_port):
    with socket.socket(socket.AF_UNIX) as dead, socket.socket(type=socket.SOCK_DGRAM) as datagrams:
        dead.bind(str(yard.folder / "stale"))
        dead.close()
        datagrams.bind(("127.0.0.1", (server := yard.greeter()).port))
        steps = [f"echo hi >/dev/udp/127.0.0.1/{server.port}", "id nobody", dial(closed_port)]
        steps += [dial_unix(path) for path in ("stale", "missing", f"\0{yard.root}")]
        steps += [python("socket.socket(socket.AF_NETLINK, socket.SOCK_RAW).connect((0, 0))")]

        done = yard.run("; ".join(steps))

        assert (datagrams.recv(9), yard.reports) == (b"hi\n", [])
    assert (done.out.count("ConnectionRefusedError"), done.out.count("FileNotFoundError")) == (2, 1)


def test_unix_sockets_of_others_are_claimed_by_their_real_paths(yard):
    yard.greeter(str(yard.folder / "real"), socket.AF_UNIX)
    yard.greeter(f"\0{yard.root}", socket.AF_UNIX)
    for name in ("link", "named"):
        (yard.folder / name).symlink_to("real")
    yard.policy = Policy(hosts={f"unix:{yard.folder}/named": Host(scratch=True)})

    done = yard.run(f"{dial_unix('link')}; {dial_unix('/dev/fd/5/real')} 5<.; {dial_unix(chr(0) + str(yard.root))}")

    link, named, real = (f"unix:{yard.folder}/{name}" for name in ("link", "named", "real"))
    assert done.out == "hello\n" * 3
    assert [each.address for each in yard.reports] == [Address(real, (link, named)), Address(f"unix:@{yard.root}")]


@pytest.mark.parametrize("sandboxed", [False, True])
@pytest.mark.parametrize("kind", ["v4", "v6", "relative", "linked", "abstract"])
def test_a_server_of_the_commands_own_is_nothing_outside(yard, kind, sandboxed):
    (port,), abstract = free_ports(1), f"\0{yard.root}"
    server, client = {
        "v4": (serve(("127.0.0.1", port)), dial(port)),
        "v6": (serve(("::1", port), "AF_INET6"), dial(port, "::1")),
        "relative": (serve("s", "AF_UNIX"), f"mkdir d; cd d; {dial_unix('../s')}"),
        "linked": (serve("s", "AF_UNIX"), f"ln -s $PWD/s link; {dial_unix('link')}"),
        "abstract": (serve(abstract, "AF_UNIX"), dial_unix(abstract)),
    }[kind]

    done = yard.run(f"env -i {server} & {yard.pause('up')}; {client}", yard.jail(network=True) if sandboxed else None)

    assert (done.out, yard.reports) == ("mine\n", [])


def test_a_daemon_with_no_parent_session_or_environment_is_still_the_tasks_own(yard):
    (port,) = free_ports(1)
    prelude = "os.fork() and os._exit(0); os.setsid(); print(os.getpid(), flush=True); "
    first = yard.start(f"env -i {serve(('127.0.0.1', port), prelude=prelude)} >pid 2>&1; {yard.pause('up')}").wait()
    yard.callback(os.kill, int((yard.folder / "pid").read_text()), signal.SIGKILL)

    assert (first.out, yard.run(dial(port)).out, yard.reports) == ("", "mine\n", [])
    assert (yard.start(dial(port), task="other").wait().out, yard.claimed) == ("mine\n", [f"localhost:{port}"])


def test_a_port_that_passes_to_somebody_else_is_claimed(yard):
    (port,) = free_ports(1)
    server = f"{serve(('127.0.0.1', port))} & {yard.pause('up')}"
    running = yard.start(f"{server}; {dial(port)}; kill $!; wait; echo freed; {yard.pause('taken')}; {dial(port)}")
    running.says("freed")
    other = yard.greeter(("127.0.0.1", port))
    yard.go("taken")

    assert (running.wait().out.split()[-2:], yard.claimed) == (["freed", "hello"], [other.name])


def test_own_servers_are_found_without_the_kernels_list(yard):
    (port,), other = free_ports(1), yard.greeter()
    yard.start(f"{serve(('127.0.0.1', port))} & {yard.pause('up')}; echo up; wait").says("up")
    servers = TaskServers(f"t {yard.home}", Names())

    for listens in (servers.listen_at, servers._by_their_own_account):
        assert (listens("localhost", port), listens("localhost", other.port)) == (True, False)


@pytest.mark.slow
def test_postgresql_is_own_to_the_task_that_started_it_and_outside_to_another(yard):
    (port,), folder = free_ports(1), Path(yard.enter_context(tempfile.TemporaryDirectory()))
    initdb, pg_ctl, psql = (program(name, "postgresql") for name in ("initdb", "pg_ctl", "psql"))
    user = "setpriv --reuid=nobody --regid=nogroup --clear-groups" if os.geteuid() == 0 else ""
    folder.chmod(0o777)
    setup = f"cd {folder}; {user} {initdb} -N -A trust -U test data >/dev/null"
    yard.job(f"{setup}; {user} {pg_ctl} -D data -l log -o '-h 127.0.0.1 -p {port} -k {folder}' start").says("started")
    queries = "; ".join(
        f"{psql} -h {host} -p {port} -U test postgres -Atc 'select 7'" for host in ("localhost", folder)
    )

    assert (yard.run(queries).out, yard.reports) == ("7\n7\n", [])
    assert yard.start(queries, task="other").wait().out == "7\n7\n"
    assert yard.claimed == [f"localhost:{port}", f"unix:{folder}/.s.PGSQL.{port}"]


def test_a_number_gets_the_policys_names_for_it(yard, monkeypatch):
    server, asked, resolve = yard.greeter(), [], socket.getaddrinfo
    numbers = {"db.test": "127.0.0.1", "other.test": "127.0.0.9"}
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: asked.append(host) or resolve(numbers[host], 0))
    yard.policy = Policy(deny_hosts=("*.test", "port.test:1", "other.test"), hosts={"DB.test": Host(scratch=True)})

    yard.run("true")
    assert asked == []
    yard.run(dial(server.port))

    assert [each.address for each in yard.reports] == [Address(server.name, (f"db.test:{server.port}",))]


def test_a_slow_claim_holds_up_no_other_connection(yard):
    slow, quick, gate = yard.greeter(), yard.greeter(), Gate()
    yard.answer = lambda report: (report.address.name == slow.name and gate.hold()) or Passage()
    running = yard.start(f"{dial(slow.port)} & {yard.pause('held')}; {dial(quick.port)}; wait")
    yard.callback(gate.open)
    gate.reached()
    yard.go("held")

    running.says("hello")
    assert (slow.calls, quick.calls) == (0, 1)
    gate.open()
    assert running.wait().out == "hello\nhello\n"


def test_a_signal_during_a_claim_neither_fails_the_call_nor_claims_twice(yard):
    server, gate = yard.greeter(), Gate()
    yard.answer = lambda _: gate.hold() or Passage()
    handler = "import signal; signal.signal(10, lambda *_: 0); signal.siginterrupt(10, False)"
    client = f"print(socket.create_connection(('127.0.0.1', {server.port})).recv(5))"
    running = yard.start(python(f"{handler}; print(os.getpid(), flush=True); {client}"))
    gate.reached()
    os.kill(int(running.says("\n").out), signal.SIGUSR1)
    gate.open()

    assert ("hello" in running.wait().out, server.calls, yard.claimed) == (True, 1, [server.name])


def test_an_address_that_cannot_be_read_is_claimed_as_unknown(yard):
    done = yard.run(python("import ctypes; s = socket.socket(); print(ctypes.CDLL(None).connect(s.fileno(), 8, 16))"))

    assert (done.out, yard.claimed) == ("-1\n", [""])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86 code")
@pytest.mark.parametrize("number", [362, 102], ids=["connect", "socketcall"])
def test_32_bit_calls_are_watched_too(yard, number):
    server = yard.greeter()
    code = f"""import ctypes, mmap, struct
page = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x40, 7)
at, s = ctypes.addressof(ctypes.c_char.from_buffer(page)), socket.socket()
page[100:108] = struct.pack('=H', 2) + struct.pack('!H4B', {server.port}, 127, 0, 0, 1)
page[200:212] = struct.pack('=3I', *(direct := (s.fileno(), at + 100, 16)))
a, b, c = direct if {number} == 362 else (3, at + 200, 0)
page.write(struct.pack('=BBIBIBIBI4B', 0x53, 0xB8, {number}, 0xBB, a, 0xB9, b, 0xBA, c, 0xCD, 0x80, 0x5B, 0xC3))
print(ctypes.CFUNCTYPE(ctypes.c_int)(at)(), s.recv(5))"""
    if subprocess.run(python(code), shell=True, capture_output=True).returncode:
        pytest.skip("this kernel runs no 32-bit calls")

    assert (yard.run(python(code)).out, yard.claimed) == ("0 b'hello'\n", [server.name])


def test_a_dead_workers_command_reaches_nothing_though_the_worker_had_forked(yard):
    server = yard.greeter()
    text = f"{dial(server.port)}; {yard.pause('dead')}; {dial(server.port)}; echo over"
    code = f"""import os, pathlib, subprocess, sys
from support.escorted import Yard
running = Yard(pathlib.Path({str(yard.root)!r})).start({text!r}).says("hello")
subprocess.Popen("cat", close_fds=False)
if os.fork() == 0:
    print("forked", flush=True)
sys.stdin.read()
os._exit(0)"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | WITH_SUPPORT, **pipes) as worker:
        assert worker.stdout.readline() == b"forked\n"
        children = psutil.Process(worker.pid).children()
        worker.kill()
        worker.wait()
        yard.go("dead")
        eventually(lambda: "over" in (yard.spool / "op-1.out").read_text(), "the command's end")
        assert sum(map(lives, children)) >= 2

    assert server.calls == 1


def test_a_process_that_outlasts_its_escort_reaches_nothing(yard):
    server = yard.greeter()
    running = yard.start(f"{yard.pause('closed')}; {dial(server.port)}")
    running.escort.close()
    yard.go("closed")

    assert ("connect" in running.wait().out, server.calls, yard.reports) == (True, 0, [])


def test_nothing_is_left_behind_and_the_worker_is_not_filtered(yard):
    server = yard.greeter()
    yard.run("true")
    threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()

    yard.run(dial(server.port))
    escort = Escort(Terms("t", Policy()), yard.accounts, yard.spool)
    with pytest.raises(FileNotFoundError):
        escort.start(yard.command("true")._replace(folder=yard.root / "gone"))

    eventually(lambda: set(threading.enumerate()) <= threads and psutil.Process().num_fds() <= descriptors)
    with socket.create_connection(("127.0.0.1", server.port)):
        assert yard.claimed == [server.name]


def test_a_watch_that_fails_to_start_starts_no_command(yard, monkeypatch):
    assert why_unwatched("touch ran", None) is None
    monkeypatch.setattr(seccomp, "_program", lambda: bytes(8))  # which the kernel refuses

    with pytest.raises(OSError, match="Invalid argument"):
        yard.start("touch ran")
    assert not (yard.folder / "ran").exists()


def test_in_the_sandbox_only_a_host_with_a_contract_is_reached_directly(yard):
    plain, tunnel, scratch = (yard.greeter() for _ in range(3))
    yard.policy = Policy(hosts={tunnel.name: Host(tunnel=True), scratch.name: Host(scratch=True)})

    done = yard.run("sudo; " + "; ".join(dial(each.port) for each in (plain, tunnel, scratch)), yard.jail(network=True))

    assert ([each.calls for each in (plain, tunnel, scratch)], yard.claimed) == ([0, 1, 1], [tunnel.name, scratch.name])
    (remark,) = done.remarks
    assert f'tunnel = true or scratch = true under [hosts."{plain.name}"]' in remark


def test_the_sandbox_shows_the_roots_and_nothing_else_of_the_home(yard):
    yard.spool.mkdir(parents=True)
    (yard.home / "secret").touch()
    text = f"grep -q CERTIFICATE $SSL_CERT_FILE && ls {yard.home}; touch $SSL_CERT_FILE {yard.home}/x 2>&1 | wc -l"

    assert yard.run(text, yard.jail(network=True, readable=(str(yard.root),))).out == "spool\n2\n"
    assert yard.run(text, yard.jail(network=True)).out.split()[0] == "spool"
    assert not (yard.home / "x").exists()


def test_a_sandbox_with_no_network_claims_only_sockets_in_shared_folders(yard):
    (shared := yard.root / "shared").mkdir()
    yard.greeter(str(shared / "s"), socket.AF_UNIX)
    other = yard.greeter()
    own = f"{serve('/tmp/s', 'AF_UNIX')} & {yard.pause('up')}; {dial_unix('/tmp/s')}"

    done = yard.run(f"{own}; {dial_unix(shared / 's')}; {dial(other.port)}", yard.jail(shared=(str(shared),)))

    assert (done.out.split()[:2], other.calls, yard.claimed) == (["mine", "hello"], 0, [f"unix:{shared}/s"])


class TestWithMoreAddresses:
    """They bind to every address and dial remote ones, so they run in a network that leads nowhere."""

    HERE, REMOTE = "198.51.100.7", "198.51.100.9"
    isolated = pytest.mark.skipif("TEST_OWN_NETWORK" not in os.environ, reason="the test before runs it")

    @pytest.mark.slow
    def test_in_a_network_of_their_own(self):
        setup = f'{program("ip", "iproute2", "Debian")} link set lo up && ip address add {self.HERE}/32 dev lo && "$@"'
        tests = [sys.executable, "-m", "pytest", "-n0", "-p", "no:cacheprovider", __file__, "-k", "isolated"]
        passes(["unshare", "-rn", "sh", "-c", setup, "sh", *tests], "3 passed", TEST_OWN_NETWORK="1")

    @isolated
    def test_isolated_wildcards_of_the_tasks_own(self, yard):
        server = serve(("::", 8000), "AF_INET6", dualstack_ipv6=True)
        dials = "; ".join(dial(8000, host) for host in ("127.0.0.1", "::1", "0.0.0.0", self.HERE))
        yard.greeter(("127.0.0.2", 8001))
        beside = f"rm up; {serve(('127.0.0.1', 8001))} & {yard.pause('up')}; {dial(8001)}"

        done = yard.run(f"{server} & {yard.pause('up')}; {dials}; {beside}; {dial(9, self.HERE)} 2>&-")

        assert (done.out.split()[:5], yard.reports) == (["mine"] * 5, [])

    @isolated
    def test_isolated_wildcards_of_others_and_remote_hosts(self, yard):
        yard.greeter(("0.0.0.0", 8002))
        yard.greeter(("127.0.0.1", 53))

        yard.run(f"{dial(8002, self.HERE)}; {dial(22, self.REMOTE)}; {dial(22, '2001:db8::1')}; {dial(53)}")

        here = Address(f"{self.HERE}:8002", ("localhost:8002",))
        remote = [Address(f"{self.REMOTE}:22"), Address("[2001:db8::1]:22")]
        assert [each.address for each in yard.reports] == [here, *remote]

    @isolated
    def test_isolated_our_server_by_any_of_its_addresses(self, yard):
        ours, yard.forbidden = yard.greeter(("0.0.0.0", 4222)), ("localhost:4222", f"{self.REMOTE}:4222")

        done = yard.run(f"{dial(4222, self.HERE)}; {dial(4222, self.REMOTE)}")

        assert (ours.calls, len(done.remarks), yard.reports) == (0, 2, [])


def passes(command, words, user=None, **variables):
    ids = {"user": user, "group": user, "extra_groups": []} if user else {}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, timeout=3 * PATIENCE, **ids)
    assert (done.returncode, words in done.stdout.decode()) == (0, True), done.stdout.decode() + done.stderr.decode()


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="all of them already run as an ordinary user")
def test_all_of_it_as_an_ordinary_user():
    nobody, version = 65534, "python{}.{}".format(*sys.version_info)
    probe = ["sh", "-c", f'test -r {__file__} && "$0" -c "import pytest"']
    pythons = filter(None, (sys.executable, shutil.which(version, path=os.defpath)))
    options = {"user": nobody, "env": WITH_SUPPORT, "capture_output": True}
    if not (usable := [each for each in pythons if subprocess.run([*probe, each], **options).returncode == 0]):
        pytest.skip("an ordinary user cannot read this Python or this folder")
    tests = [Path(__file__).with_name(name) for name in ("test_watch.py", "test_keeper.py")]
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, nobody, nobody)
        options = ["-n0", "-p", "no:cacheprovider", "-m", "", "-k", "not of_their_own", f"--basetemp={home}/t"]
        passes([usable[0], "-m", "pytest", *options, *tests], "passed", nobody, HOME=home, **WITH_SUPPORT)
