"""Which commands are watched, and how all are kept from our own servers."""

import json
import sys
from urllib.parse import urlsplit

import pytest

from deadreckon.config.settings import Settings
from deadreckon.gateway.escort import forbidden, why_unwatched
from deadreckon.host import nats_server
from deadreckon.host.home import Home
from support.escorted import Yard, dial, python
from support.ports import free_ports
from support.scripts import DONE, shell

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the watch needs Linux")
CLI = f"{sys.executable} -m deadreckon"


@pytest.fixture
def yard(rig, monkeypatch):
    monkeypatch.setenv("TEST_RIG", rig.env["TEST_RIG"])
    with Yard(rig.root) as made:
        yield made


@on_linux
def test_only_a_command_that_raises_its_privileges_runs_unwatched(yard):
    named = ["sudo ls", "a && /usr/bin/sudo -n b", "bash -c 'doas x'", "pkexec", "su -c x", "a\n su db", "a; /bin/su"]
    plain = ["cat /etc/sudoers", "make pseudo", "ls sudo.txt sudo/ no-sudo", "git commit -m 'con su nombre'", "sum a"]
    assert [text for text in named + plain if why_unwatched(text, None)] == named

    check = "grep NoNewPrivs /proc/self/status"
    assert [yard.run(text).out.split()[1] for text in (check, f"{check} # sudo")] == ["1", "0"]


@on_linux
def test_under_another_watch_commands_are_unwatched(yard):
    code = "from deadreckon.gateway.escort import why_unwatched; print(why_unwatched('ls', None))"

    assert "another program already watches" in yard.run(f'{sys.executable} -c "{code}"').out


def test_forbidden_names_each_server_without_its_login(tmp_path):
    urls = "nats://user:secret@One.test:5222, tls://[::1],two.test"

    assert forbidden(Settings(home=tmp_path)) == ()
    assert forbidden(Settings(home=tmp_path, nats_url=urls)) == (
        *("one.test:5222", "one.test:8222", "[::1]:4222", "[::1]:8222", "two.test:4222", "two.test:8222"),
    )


@on_linux
def test_a_forbidden_address_is_refused_even_if_it_is_the_commands_own(yard):
    (port,) = free_ports(1)
    yard.forbidden = (f"127.0.0.1:{port}",)

    done = yard.run(python(f"s = socket.create_server(a := ('127.0.0.1', {port})); socket.create_connection(a)"))

    assert ("PermissionError" in done.out, yard.reports) == (True, [])
    assert "deadreckon's own server or console" in done.remarks[0]


@on_linux
@pytest.mark.slow
def test_a_server_and_a_console_that_start_after_the_command_are_refused(rig, yard):
    tries = f"read nats console <ports; {dial('$nats')}; {dial('$console')}; curl -s localhost:$console"
    running = yard.start(f"{yard.pause('go')}; {tries}")
    console = rig.start("console", "--listen", "0", "--json").says("token")
    ports = [urlsplit(url).port for url in (nats_server.url(Home(rig.home)), console.json["url"])]
    (yard.folder / "ports").write_text("{} {}\n".format(*ports))
    yard.go("go")

    running.wait()

    assert ("INFO" in running.out, "<html" in running.out, yard.reports) == (False, False, [])
    assert "only a person approves" in running.out
    assert all(any(f"to localhost:{port} was refused" in each for each in running.remarks) for port in ports)
    assert forbidden(Settings(home=rig.home)) == (f"127.0.0.1:{ports[0]}",)


@pytest.mark.slow
def test_no_command_or_job_can_approve_and_one_may_use_another_home(rig, yard):
    (rig.root / "deadreckon.toml").write_text('[policy]\nrequire_approval = ["shell"]\n')
    waiting = rig.cli(*rig.task([shell("touch approved"), DONE], "--wait", "0", tools=None), status=3).json
    (rig.root / "link").symlink_to(rig.home)
    approve = f"DEADRECKON_HOME={rig.root}/link {CLI} approve t op-1"
    client = f"DEADRECKON_HOME={rig.home} {sys.executable} -c 'import deadreckon; deadreckon.connect().__enter__()'"

    for text in (approve, f"{approve} # sudo", client):
        assert "only a person approves" in yard.run(text).out
    yard.job(approve).says("only a person approves")
    if sys.platform == "linux":
        yard.job(f"env -i {approve}").says("own server or console").end()

    assert rig.show()["operations"] == waiting["operations"]
    other = yard.run(f"DEADRECKON_HOME={rig.root}/other {CLI} doctor --json")
    findings = {each["check"]: each["result"] for each in json.loads(other.out)}
    assert (findings["connection watch"], findings["services"], yard.reports) == ("not enforced", "ok", [])
    if sys.platform == "linux":
        assert {each["check"]: each["result"] for each in rig.cli("doctor", "--json").json}["connection watch"] == "ok"
