import secrets

from deadreckon.gateway import handshakes
from deadreckon.gateway.handshakes import Distrust, Hello

HOST = "service.test:443"
WGET, CURL = Hello(None, (), b"wget"), Hello(None, (b"http/1.1",), b"curl")


def test_in_a_job_a_long_silence_counts_against_that_kind_of_client_alone(monkeypatch):
    job = Distrust(secrets.token_hex())
    job.closed_silently(HOST, WGET, in_handshake=False)
    assert not job.applies(HOST, WGET)
    monkeypatch.setattr(handshakes, "_LONG_SILENCE", -1)
    assert (job.applies(HOST, WGET), job.applies(HOST, CURL), job.applies("other.test:443", WGET)) == (
        True,
        False,
        False,
    )


def test_a_client_that_trusted_us_is_excused_once():
    task = secrets.token_hex()
    Distrust(task).accepted(HOST, WGET)
    for expected in ([], [HOST]):
        command = Distrust(task)
        command.closed_silently(HOST, WGET, in_handshake=False)
        assert command.conclude() == expected
