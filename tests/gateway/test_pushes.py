import gzip

import pytest

from deadreckon.gateway import pushes
from deadreckon.schemas.gateway import Advertised, Answered, Reaching, Ref, Sending
from deadreckon.schemas.values import Host
from support.gateways import read_until
from support.git_server import GitServer
from support.web_service import BLOCK

NONE, SOME = "0" * 40, "a" * 40


@pytest.fixture(params=["http", "https"])
def remote(request, stage):
    server = stage.enter_context(GitServer(stage.folder / "server", stage.roots if request.param == "https" else None))
    stage.open(hosts={"localhost": Host(approval=("push",))})
    stage.output(f"git init -qb main work; cd work; git commit -qm one --allow-empty; git remote add o {server.remote}")
    return server


def test_a_large_push_is_one_write_and_a_clone_is_none(stage, remote):
    (stage.folder / "work/large").write_bytes(BLOCK + BLOCK[::-1])
    head = stage.output("cd work; git add .; git commit -qm two; git push -q o main && git rev-parse HEAD").strip()
    stage.output(f"git clone -q {remote.remote} copy && cmp copy/large work/large && git -C work push -q o main")
    assert b"0000" in [each.body for each in remote.received]
    assert [type(each) for each in stage.reports] == [Reaching, Advertised, Sending, Answered, Advertised]
    _, before, sending, answered, after = stage.reports
    assert sending.refs == (Ref("refs/heads/main", NONE, head),)
    assert (answered.status, answered.problem) == (200, None)
    assert (before.refs, after.refs, after.path) == ({}, remote.refs(), sending.path)


def test_a_rejected_push_has_a_problem(stage, remote):
    hook = remote.repository / "hooks/update"
    hook.write_text('#!/bin/sh\nseq 20000\ntest "$1" != refs/heads/main\n')
    hook.chmod(0o755)
    assert stage.run("git -C work push o main main:other").returncode != 0
    [answered] = stage.told(Answered)
    assert (answered.problem, answered.broke_off) == ("the server rejected refs/heads/main (hook declined)", False)
    assert answered.took_some
    assert stage.run("git -C work push o main").returncode != 0
    assert not stage.told(Answered)[1].took_some


def test_a_push_without_a_report_is_not_called_rejected(stage, remote):
    remote.next_mishaps.append("cut")
    stage.run("git -C work push o main")
    [answered] = stage.told(Answered)
    assert (answered.status, answered.broke_off, list(remote.refs())) == (200, True, ["refs/heads/main"])


def packet(text):
    return f"{len(text) + 4:04x}{text}".encode()


def test_refs_are_read_from_a_compressed_push(stage, plain):
    body = gzip.compress(packet(f"shallow {SOME}") + packet(f"{SOME} {NONE} refs/heads/old\0report-status") + b"0000")
    head = (
        f"POST {plain.url}/git-receive-pack HTTP/1.0\r\nContent-Encoding: gzip\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    read_until(stage.connect(head.encode() + body))
    assert stage.told(Sending)[0].refs == (Ref("refs/heads/old", SOME, NONE),)


def test_part_of_a_list_of_refs_is_not_taken_for_the_whole():
    refs = packet(f"{SOME} refs/heads/a\0caps\n") + packet(f"{SOME} refs/heads/b\n")
    whole = packet("# service=git-receive-pack\n") + b"0000" + refs + b"0000"
    assert pushes.advertised_refs(whole) == {"refs/heads/a": SOME, "refs/heads/b": SOME}
    assert [pushes.advertised_refs(whole[:end]) for end in range(len(whole))] == [None] * len(whole)
