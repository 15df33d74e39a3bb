import os
import shutil
import socket
import ssl
import sys
import threading

import pytest

from deadreckon.gateway.certificates import Authority
from deadreckon.schemas.gateway import Address, Answered, Passage, Reaching, Sending
from deadreckon.schemas.values import Host
from support.gateways import raw_request, read_until
from support.web_service import WebService

APPROVAL = {"localhost": Host(approval=("POST /charges",))}


def connection_to(port):
    return Reaching(Address(f"localhost:{port}"), "connection")


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        yield listening, listening.getsockname()[1]


@pytest.fixture
def stranger(stage):
    """Its certificate is from a root that the gateway does not know."""
    return stage.enter_context(WebService(stage.folder / "private.pem"))


def test_a_server_of_the_tasks_own_is_not_reported_or_denied(stage, web):
    stage.own_ports.add(web.port)
    stage.open(deny_hosts=("*",))
    assert stage.output(f"curl -sS -d x {web.url}/a {web.url}/b") == "receipt 1receipt 2"
    assert [each.target for each in web.received] == ["/a", "/b"]
    assert (stage.reports, stage.gateway.close(), web.connections) == ([], [], 1)


def test_odd_bytes_pass_to_an_own_server_and_back(stage, listener):
    listening, port = listener
    stage.own_ports.add(port)
    stage.open()
    odd = b" HTTP/1.1\r\nno colon\r\nContent-Length: -1\r\n\r\n\xff"
    client = stage.connect(b"get http://127.0.0.1:%d/a b" % port + odd)
    client.shutdown(socket.SHUT_WR)
    with listening.accept()[0] as server:
        assert read_until(server) == b"get /a b" + odd
        server.sendall(b"not HTTP")
    assert read_until(client) == b"not HTTP"


def test_a_write_that_follows_an_own_request_on_one_connection_is_reported(stage, plain):
    own = stage.serve()
    stage.own_ports.add(own.port)
    client = stage.connect()
    for service, receipt in [(own, b"receipt 1"), (plain, b"receipt 1"), (own, b"receipt 2")]:
        client.sendall(raw_request(f"{service.url}/pay"))
        assert read_until(client, receipt).endswith(receipt)
    assert [each.address.name for each in stage.told(Sending)] == [f"localhost:{plain.port}"]


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_where_nobody_listens_the_client_fails(stage, closed_port, scheme):
    stage.open()
    curl = stage.run(f"curl -sS -d x {scheme}://localhost:{closed_port}/")
    assert (curl.returncode != 0, curl.out, stage.reports) == (True, "", [])
    assert stage.gateway.close() == [f"Nothing was listening at localhost:{closed_port}, so nothing was sent there."]


def test_a_name_that_does_not_resolve_is_a_clear_failure(stage, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    stage.open()
    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    curl = stage.run("curl -sS -d x http://service.test/")
    assert curl.returncode != 0
    assert curl.out == "deadreckon: Nothing was sent to service.test:80: name or service not known.\n"


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "LOCALHOST.", "app.localhost", "[::ffff:127.0.0.1]"])
def test_our_own_addresses_are_forbidden(stage, web, host):
    stage.open(forbidden=(f"localhost:{web.port}",))
    curl = stage.run(f"curl -sSf {web.url.replace('localhost', host)}/")
    [remark] = stage.gateway.close()
    assert "403" in curl.errors and "belongs to deadreckon" in remark
    assert (web.connections, stage.reports) == (0, [])


def test_a_denied_host_is_not_even_connected_to(stage, web):
    stage.open(deny_hosts=("localhost",))
    stage.decide = lambda _: Passage("Denied.", 403)
    assert "403" in stage.run(f"curl -sSf -d x {web.url}/").errors
    assert (web.connections, stage.gateway.close()) == (0, ["Denied."])


def test_a_host_with_tunnel_is_a_connection(stage, web):
    stage.open(hosts={"localhost": Host(tunnel=True)})
    assert stage.output(f"curl -sS -d x {web.url}/") == "receipt 1"
    assert stage.reports == [connection_to(web.port)]


def test_plain_http_inside_connect_is_http(stage, plain):
    assert stage.output(f"curl -sS --proxytunnel -d x {plain.url}/pay") == "receipt 1"
    assert [type(each) for each in stage.reports] == [Sending, Answered]


@pytest.mark.parametrize("first_words", [b"", b"\0\0\0\x08", b"PING\r\n", b"PRI * HTTP/2.0\r\n"])
def test_another_protocol_is_a_connection_whoever_speaks_first(stage, listener, first_words):
    listening, port = listener
    stage.open()
    client = stage.tunnel(port)
    with listening.accept()[0] as server:
        client.sendall(first_words)
        assert server.recv(len(first_words), socket.MSG_WAITALL) == first_words
        server.sendall(b"220 ready\n")
        assert read_until(client, b"\n") == b"220 ready\n"
        assert stage.reports == [connection_to(port)]
        client.sendall(b"last words")
        client.close()
        stage.gateway.close()
        assert read_until(server) == b"last words"


def test_a_refused_connection_carries_nothing(stage, listener):
    listening, port = listener
    stage.open()
    stage.decide = lambda _: Passage("Held.")
    stage.tunnel(port).sendall(b"PING\r\n")
    with listening.accept()[0] as server:
        assert read_until(server) == b""
    assert stage.gateway.close() == ["Held."]


def test_a_websocket_is_a_connection(stage, web):
    code = f"""from websockets.sync.client import connect
with connect('{web.url.replace("http", "ws")}/socket') as socket: socket.send('echo'); print(socket.recv())"""
    assert stage.output(f'{sys.executable} -c "{code}"') == "echo\n"
    assert stage.reports == [connection_to(web.port)]


def test_the_client_judges_a_certificate_that_we_cannot_verify(stage, stranger):
    stage.open()
    assert stage.run(f"curl -sS -d x {stranger.url}/").returncode == 60
    assert stranger.received == []
    assert stage.output(f"curl -sSk -d x {stranger.url}/") == "receipt 1"
    assert stage.output(f"curl -sS --cacert private.pem -d x {stranger.url}/") == "receipt 2"
    assert stage.reports == [connection_to(stranger.port)]
    [remark] = stage.gateway.close()
    assert "its certificate is not trusted" in remark


def test_a_certificate_for_another_name_is_not_vouched_for(stage):
    web = stage.serve("https", name="other.test")
    stage.open()
    assert stage.run(f"curl -sS https://localhost:{web.port}/").returncode == 60
    assert web.received == []


def test_an_unverified_certificate_is_no_way_round_approval(stage, stranger):
    stage.open(hosts=APPROVAL)
    assert stage.run(f"curl -sSk -d x {stranger.url}/charges").returncode != 0
    assert stranger.received == [] and "need approval" in stage.gateway.close()[-1]


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("mode", [ssl.CERT_OPTIONAL, ssl.CERT_REQUIRED])
def test_a_server_that_asks_for_a_certificate_gets_the_clients(stage, mode, version):
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem"
    web = stage.serve("https")
    stage.open()
    stage.output(f"openssl req -x509 {new_key} -subj /CN=client -out client.pem")
    web.context.load_verify_locations(stage.folder / "client.pem")
    web.context.verify_mode, web.context.maximum_version = mode, version
    assert stage.output(f"curl -sS --cert client.pem --key key.pem -d x {web.url}/") == "receipt 1"
    assert stage.reports == [connection_to(web.port)]


@pytest.mark.parametrize(("offered", "spoken"), [(["h2"], ["h2", "http/1.1"]), (["h2", "http/1.1"], ["h2"])])
def test_http2_alone_on_either_side_is_tunnelled(stage, offered, spoken):
    web = stage.serve("https")
    web.context.set_alpn_protocols(spoken)
    stage.open()
    context = ssl.create_default_context(cafile=stage.roots)
    context.set_alpn_protocols(offered)
    with context.wrap_socket(stage.tunnel(web.port), server_hostname="localhost") as client:
        assert client.selected_alpn_protocol() == "h2"
    assert stage.reports == [connection_to(web.port)]


def test_a_server_that_names_no_protocol_is_still_read(stage):
    web = stage.serve("https")
    web.context.set_alpn_protocols([])
    stage.open()
    assert stage.output(f"curl -sS -d x {web.url}/a {web.url}/b") == "receipt 1receipt 2"
    assert len(stage.told(Answered)) == 2


CLIENTS_WITH_OWN_ROOTS = {
    "curl": "curl -sS --cacert trusted.pem -d x URL",
    "wget": "wget -qO- --ca-certificate trusted.pem --post-data x URL",
    sys.executable: f"""{sys.executable} -c "import requests
print(end=requests.post('URL', verify='trusted.pem').text)" """,
    "node": """node -e "
const ca = fs.readFileSync('trusted.pem'), target = url.parse('URL')
http.request(process.env.https_proxy, {method: 'CONNECT', path: target.host}).on('connect', (_, socket) => {
  const createConnection = () => tls.connect({socket, ca, servername: 'localhost'})
  https.request(target.href, {method: 'POST', createConnection}, reply => reply.pipe(process.stdout)).end()
}).end()" """,
}


@pytest.mark.parametrize("program", CLIENTS_WITH_OWN_ROOTS, ids=os.path.basename)
def test_a_client_with_its_own_roots_works_when_it_tries_again(stage, program):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    web = stage.serve("https")
    script = CLIENTS_WITH_OWN_ROOTS[program].replace("URL", f"{web.url}/pay")
    stage.open()
    assert stage.run(script).returncode != 0
    [remark] = stage.gateway.close()
    assert "Try again" in remark
    stage.open()
    assert stage.output(script) == "receipt 1"
    assert (stage.reports, stage.gateway.close()) == ([connection_to(web.port)], [])
    stage.task = "another"
    stage.open()
    assert stage.run(script).returncode != 0


def test_refusing_our_certificate_is_no_way_round_approval(stage):
    web = stage.serve("https")
    for _ in range(2):
        stage.open(hosts=APPROVAL)
        assert stage.run(f"curl -sS --cacert trusted.pem -d x {web.url}/charges").returncode == 60
        [remark] = stage.gateway.close()
        assert "need approval" in remark and "Try again" not in remark
    assert web.received == []


def test_spare_connections_are_not_refusals(stage):
    web = stage.serve("https")
    for _ in range(2):
        context = ssl.create_default_context(cafile=stage.open().roots)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        stage.tunnel(web.port).close()
        for _ in range(5):
            context.wrap_socket(stage.tunnel(web.port), server_hostname="localhost").close()
        with context.wrap_socket(stage.tunnel(web.port), server_hostname="localhost") as client:
            client.sendall(raw_request("/pay"))
            read_until(client, b"receipt ")
        assert stage.gateway.close() == []
    assert len(stage.told(Sending)) == 2


@pytest.mark.parametrize("was_cut_off", [False, True])
def test_a_silent_close_is_a_refusal_unless_the_command_was_cut_off(stage, was_cut_off):
    web = stage.serve("https")
    context = ssl.create_default_context(cafile=stage.open().roots)
    context.wrap_socket(stage.tunnel(web.port), server_hostname="localhost").close()
    assert bool(stage.gateway.close(was_cut_off=was_cut_off)) is not was_cut_off
    stage.open()
    with context.wrap_socket(stage.tunnel(web.port), server_hostname="localhost"):
        assert stage.reports == ([] if was_cut_off else [connection_to(web.port)])


def test_a_job_that_outlives_its_authority_is_tunnelled(stage, monkeypatch):
    web = stage.serve("https")
    stage.open()
    monkeypatch.setattr(Authority, "has_expired", lambda _: True)
    assert stage.output(f"curl -sS {web.url}/") == "hello"
    assert stage.reports == [connection_to(web.port)]


def test_closing_leaves_no_thread_or_descriptor(stage):
    def in_use():
        for thread in threading.enumerate():
            if thread.name.startswith("gateway"):
                thread.join()
        return len(os.listdir("/dev/fd"))

    with socket.create_server(("127.0.0.1", 0)) as silent:
        before = in_use()
        stage.open()
        with stage.connect(), stage.tunnel(silent.getsockname()[1]):
            stage.gateway.close()
        assert in_use() <= before
