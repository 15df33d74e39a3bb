"""The fuzz harnesses without atheris, and what they found."""

import io
import tarfile
from datetime import UTC, datetime
from random import Random

import msgspec
import pytest
from msgspec import msgpack

from deadreckon.errors import Damaged
from deadreckon.projections.state import rewinding
from deadreckon.projections.views import summary
from deadreckon.schemas import events as ev
from fuzz import bundles, events, logs, messages, records, snapshots, texts, traffic


def as_input(*bodies):
    return b"\n".join(events.as_line(body, minute) for minute, body in enumerate(bodies))


def test_the_seed_logs_are_valid_and_hold_every_type_of_event():
    assert {body.TYPE for log in logs.logs() for body in log} == ev.BODIES.keys()
    for log in logs.logs():
        task = events.check(as_input(*log))
        assert (task.chain.n, task.chain.strays, task.chain.skipped) == (len(log), [], [])


def test_the_seed_packs_restore_and_the_seed_bundles_verify():
    assert [snapshots.check(seed) for seed in snapshots.seeds()] == [None] * 3
    assert bundles.check(bundles.seeds()[0]).ok


@pytest.mark.parametrize("target", [events, snapshots, bundles, messages, traffic, texts, records])
def test_no_harness_raises_on_its_seeds_or_their_mutations(target):
    random = Random(0)
    for seed in target.seeds():
        target.check(seed)
        target.check(target.mutate(seed, random))


@pytest.mark.parametrize("time", ["0001-01-01T00:00:00+23:59", "0001-01-01T00:00:00", "9999-12-31T23:59:59-23:59"])
@pytest.mark.parametrize("field", ["time", "since", "expires", "started", "intended", "changed"])
def test_an_event_with_a_time_at_the_edge_of_the_calendar_is_a_stray(field, time):
    name = f'"{field}":"'.encode()
    seeds = [seed for seed in events.seeds()[:6] if name in seed]
    assert seeds
    for before, _, after in (seed.partition(name) for seed in seeds):
        changed = before + name + time.encode() + after[after.index(b'"') :].partition(b"\n")[0]
        assert "it is not an event" in events.check(changed).chain.strays[0].reason


def test_a_late_time_within_the_calendar_is_folded():
    granted = ev.ApprovalGranted("op-1", 1, datetime(9998, 12, 31, tzinfo=UTC))
    assert events.check(as_input(*logs.WORK[:7], granted)).ledger.operations["op-1"].approval


def test_credentials_that_last_for_ever_make_a_stray():
    log = as_input(*logs.WORK[:6], ev.LeaseReleased(1), ev.StopRequested("all", credential_seconds=1e308))
    assert "it is not an event" in events.check(log).chain.strays[0].reason


def test_a_save_that_was_left_out_after_a_break_is_not_reported():
    outdated = ev.WorkspaceSaved(msgspec.structs.replace(logs.files(2), generation=7))
    later = msgspec.json.encode({"type": "later", "time": logs.START, "body": {}})
    after = as_input(outdated, ev.WorkspaceRecovered("restored", "/w", logs.files(1)))
    assert events.check(b"\n".join([as_input(*logs.WORK[:6]), later, after])).chain.n == 9


def test_a_fallback_to_a_negative_position_is_folded():
    fell_back = ev.WorkspaceRecovered("fell_back", "/w", logs.files(2), as_of=-1)
    assert events.check(as_input(*logs.WORK[:6], fell_back)).files.snapshot == logs.files(2)


def test_a_rewind_is_refused_when_no_files_are_kept():
    task = events.check(as_input(*logs.WORK[:6], ev.CleanupStarted((3,))))
    assert rewinding.objection(task, 4) == "t: the files of event 4 have expired"


def test_an_inheritance_cannot_take_the_place_of_a_call_of_the_tasks_own():
    submitted, _, _, part, *_ = logs.fork()
    task = events.check(as_input(submitted, logs.reply(1, ("op-2", "shell")), part, ev.StopRequested("exchange")))
    assert task.chain.skipped == [3]
    assert task.ledger.operations["op-2"].state == "cancelled"


def test_a_pause_that_outlasts_the_calendar_is_shown_as_its_end():
    busy = ev.LookupFinished("op-3", logs.START, error="busy", retry_after=1e308)
    shown = summary.summarize(events.check(as_input(*logs.WORK, busy)), logs.START.timestamp() + 86_400, None)
    assert shown.operations[-1].verdict_due == datetime(9999, 1, 1, tzinfo=UTC)


def test_an_operation_that_a_later_release_began_can_be_read_about():
    later = msgspec.json.encode({"type": "later", "time": logs.START, "body": {}})
    log = b"\n".join([as_input(logs.WORK[0]), later, as_input(ev.OperationConfirmed("op-1", logs.TEXT))])
    assert events.check(log).chain.n == 3


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        ((1,), [[[b"\0", 1, 2]]], "is damaged"),
        ((1,), [[[b"\0", -1]]], "is damaged"),
        ((0, 0, "root", 5), [], "root is not a folder"),
        ((0, 0, "root", 1), "link", "root is not a folder"),
        ((0, 2, 2, 5), [b"\2"], "contains itself"),
        ((0, 2, 1, 5), [b"a\0"], "no folder can have"),
        ((0, 2, 0, 7), [[b"a\0", b""]], "no folder can have"),
        ((0, 2, 0, 2), 2**63, "no valid node"),
        ((0, 4, 1, 4), 2**63, "no valid node"),
        ((0, 2, 0, 5), [], "do not add up"),
        ((0, 8, 0, 0), b"kept", "one name twice"),
        ((0, 6), b"\xc1", "what it left out"),
    ],
)
def test_a_malformed_snapshot_under_the_right_key_is_called_damaged(place, value, words):
    part = document = msgpack.decode(snapshots.seeds()[0])
    for key in place[:-1]:
        part = part[key]
    part[place[-1]] = value

    refusal = snapshots.check(msgpack.encode(document))

    assert isinstance(refusal, Damaged) and words in str(refusal)


def test_an_attribute_whose_name_is_not_utf_8_goes_into_a_tar_file():
    objects, _ = msgpack.decode(snapshots.seeds()[0])
    objects[2][0][7] = [[b"user.\xff", b"b"]]

    with tarfile.open(fileobj=io.BytesIO(snapshots.as_tar(snapshots.pack(objects, None)))) as archive:
        assert archive.getmember("a").pax_headers["LIBARCHIVE.xattr.user.%FF"] == "Yg=="
