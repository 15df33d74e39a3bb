import socket

import pytest

from deadreckon.gateway.routes import Routes, Target
from deadreckon.gateway.wire import Wire, splice
from deadreckon.schemas.gateway import Address, Sending
from support.web_service import WebService


class UsersProxy(WebService):
    """Takes every name for loopback, and answers plain requests itself."""

    def serve(self, call):
        if call.headers["Proxy-Authorization"] != "Basic dXNlcjpwQHNz":
            call.reply(b"", 407)
        elif call.command != "CONNECT":
            super().serve(call)
        else:
            call.close_connection = True
            with socket.create_connection(("127.0.0.1", int(call.path.partition(":")[2]))) as server:
                call.start(200, {})
                splice(Wire(call.connection, self.fileno()), Wire(server, self.fileno()))

    def handle_error(self, *_):
        pass


def test_requests_go_on_through_the_users_proxy_with_its_login(stage):
    proxy, web = stage.enter_context(UsersProxy()), stage.serve("https", name="service.test")
    stage.environ["ALL_PROXY"] = f"http://user:p%40ss@127.0.0.1:{proxy.port}"
    stage.open()
    stage.output(f"curl -sSf -d x {web.url}/a {web.url}/b http://service.test/c")
    assert [each.target for each in web.writes + proxy.writes] == ["/a", "/b", "http://service.test/c"]
    assert "Proxy-Authorization" not in web.writes[0].headers
    assert {each.address for each in stage.told(Sending)} == {
        Address(f"service.test:{port}") for port in (80, web.port)
    }


def test_a_proxy_that_refuses_is_named_without_its_login(stage):
    proxy = stage.enter_context(UsersProxy())
    stage.environ["https_proxy"] = f"user:wrong@127.0.0.1:{proxy.port}"
    stage.open()
    assert "502" in stage.run("curl -sS https://service.test/").errors
    failure = f"the proxy 127.0.0.1:{proxy.port} failed: it answered 407"
    assert stage.gateway.close() == [f"Nothing was sent to service.test:443: {failure}."]


@pytest.mark.parametrize("url", ["socks5://localhost:1080", "https://localhost:3128", "http://localhost:port"])
def test_a_proxy_that_we_cannot_use_is_left_to_the_command(stage, url):
    stage.environ["https_proxy"] = url
    assert stage.open().variables == {}


def test_such_a_proxy_is_no_way_round_the_policy(stage, plain):
    stage.environ["all_proxy"] = f"socks5h://127.0.0.1:{plain.port}"
    stage.open(deny_hosts=("denied.test",))

    assert "only through an http:// proxy" in stage.run("curl -sS -m 5 -d x http://service.test/").out
    assert plain.connections == 0
    assert stage.output(f"curl -sS -d x {plain.url}") == "receipt 1"


@pytest.mark.parametrize(
    ("exceptions", "host", "is_direct"),
    [
        ("*", "a.test", True),
        ("b.test, a.test", "api.a.test", True),
        (".a.test", "a.test", True),
        ("*.A.test:443", "api.a.test", True),
        ("a.test:80", "a.test", False),
        ("a.test", "nota.test", False),
        ("192.0.2.0/24", "192.0.2.7", True),
        ("192.0.2.0/24", "198.51.100.7", False),
        ("", "localhost", True),
    ],
)
def test_no_proxy(exceptions, host, is_direct, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(("192.0.2.1", 443),)])
    route = Routes({"HTTPS_PROXY": "proxy.test:3128", "NO_PROXY": exceptions}).find(Target(host, 443), "https")
    assert (route.proxy is None) is is_direct


def test_a_name_is_also_its_numbers(monkeypatch):
    found = [((number, 443),) for number in ("192.0.2.1", "2001:db8::1", "127.0.0.1")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    also = ("192.0.2.1:443", "[2001:db8::1]:443", "localhost:443")
    assert Routes({}).find(Target("a.test.", 443), "https").address == Address("a.test:443", also)
