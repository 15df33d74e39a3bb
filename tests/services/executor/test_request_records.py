import pytest

from deadreckon.schemas.gateway import Address, Ref, Sending
from deadreckon.schemas.values import Host, Policy
from deadreckon.services.executor.request_records import recordable

OPEN = Policy()


def record(path, policy=OPEN, secret=b"secret", digest="", **more):
    request = Sending(Address("shop:443"), "https", "POST", path, digest, 0, **more)
    return recordable(request, policy, secret, lambda text: "open-sesame" in text)


@pytest.mark.parametrize(
    "token",
    [
        "bot123456:Qx7-Lm2ZpR9vTk4Wn8Yb3Hc6Jd1Fg5Ss0A",
        "3f2b8c1e-7d4a-4e9b-a6c5-0b1d2e3f4a5b",
        "eyJhbGciOiJub25lIn0.eyJhIjoxfQ.",
        "dXq3_Lk9-PzT7mWv2RbYc1",
        "9f86d081884c7d65",
        "b7x9kq2",
        "xkqzvbtrwp",
        "QWRT-7HJK-PLMN-ZXCV",
        "3fa9-1c07-beef-2044",
        "4242-4242-4242-4242",
        "4242%204242%204242%204242",
        "open-sesame",
        "open%2Dsesame",
    ],
)
def test_a_token_in_a_path_is_known_again_but_not_recorded(token):
    path = record(f"/hooks/{token}/send").path

    assert (path[:8], path[-5:], len(path)) == ("/hooks/~", "/send", 25)
    assert path == record(f"/hooks/{token}/send").path != record(f"/hooks/{token}/send", secret=b"other").path


@pytest.mark.parametrize(
    "path",
    [
        "/repos/shop/web/issues/12/comments",
        "/api/chat.postMessage",
        "/v1beta1/jobs:cancel",
        "/contents/README.md",
        "/bucket/report-2024-01-05.csv",
        "/bucket/My%20Notes.txt",
        "/send-test-mail",
    ],
)
def test_a_person_can_read_an_ordinary_path(path):
    assert record(path).path == path


def test_long_paths_stay_apart_and_a_push_stays_a_push():
    one, other = (record(f"/{name}{'/deep' * 200}/git-receive-pack").path for name in ("one", "other"))
    assert one != other
    assert (len(one), one.endswith("/git-receive-pack")) == (31, True)


def test_approval_goes_by_the_path_that_was_sent():
    policy = Policy(hosts={"shop": Host(approval=("POST /hooks/b7x9kq2",))})
    assert [record(f"/hooks/{each}", policy).needs_approval for each in ("b7x9kq2", "b7x9kq3")] == [True, False]


def test_a_push_is_known_by_its_refs_however_it_is_packed():
    refs = Ref("refs/heads/a", "0" * 40, "1" * 40), Ref("refs/heads/b", "0" * 40, "2" * 40)
    first, again, fewer = (
        record("/git-receive-pack", digest=digest, refs=each).digest
        for digest, each in (("x", refs), ("y", refs[::-1]), ("x", refs[:1]))
    )
    assert first == again != fewer


@pytest.mark.parametrize(("count", "name", "kept"), [(1500, "v", 1500), (20, "v" * 60_000, 0)], ids=["many", "vast"])
def test_a_push_keeps_all_the_refs_that_can_settle_it_or_none(count, name, kept):
    refs = tuple(Ref(f"refs/tags/{name}{number}", "0" * 40, "1" * 40) for number in range(count))
    assert len(record("/git-receive-pack", refs=refs).refs) == kept
