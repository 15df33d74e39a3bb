"""What a later release wrote is refused with the remedy, and left as it is. Events are in test_log.py."""

import io
import json
from datetime import UTC, datetime

import msgspec
import pytest

from deadreckon.errors import DeadreckonError
from deadreckon.fleet import backup_file, provisioning
from deadreckon.host import markers
from deadreckon.host.home import Home
from deadreckon.projections.audit import verification
from deadreckon.services.control.auth.tokens import Tokens
from deadreckon.services.control.store.keys import Keys
from deadreckon.snapshots import tree
from deadreckon.storage.repository import PackWriter, Repository
from deadreckon.testing.simulator.store import MemoryStore
from support.trees import walk

KEY = b"k" * 32
LATER_JSON = json.dumps({"v": 2, "all": "else has changed"})


def raised(sealed, at=0):
    return sealed[:at] + b"\x02" + sealed[at + 1 :]


def packed(data):
    writer = PackWriter(Repository(MemoryStore(), "t", KEY))
    object_id = writer.add(data)
    writer.flush()
    return writer.repository, object_id


def layout(home):
    (home.path / "version").write_text("2\n")
    return home.prepare


def task_key(home):
    Keys(home).create("t")
    (path := home.keys / "tasks/t").write_bytes(raised(path.read_bytes()))
    return lambda: Keys(home).get("t")


def token(home):
    made, secret = Tokens(home.keys).create("bo", ("submit",), None, "ada", 0)
    (home.keys / "tokens" / made.id).write_text(LATER_JSON)
    return lambda: Tokens(home.keys).check(secret, 0)


def marker(home):
    markers.write(home, home.path, "t", 1, None, restoring=False)
    next(home.markers.iterdir()).write_text(LATER_JSON)
    return lambda: markers.write(home, home.path, "t", 2, None, restoring=False)


def fleet(home):
    (home.path / "fleet.json").write_text(LATER_JSON)
    return lambda: provisioning.init(home.path, "127.0.0.1:4222")


def blob(_):
    repository = Repository(store := MemoryStore(), "t", KEY)
    blob_id = repository.put_blob(b"value")
    store.objects = {name: raised(data) for name, data in store.objects.items()}
    return lambda: repository.get_blob(blob_id)


def pack(_):
    repository, object_id = packed(b"chunk")
    store, trailer_at = repository.store, repository.index[object_id].length
    store.objects = {name: raised(raised(data), trailer_at) for name, data in store.objects.items()}
    return lambda: Repository(store, "t", KEY).get(object_id)


def manifest(_):
    repository, object_id = packed(msgspec.msgpack.encode({"version": 3}))
    return lambda: tree.load_manifest(repository, object_id.hex())


def bundle(_):
    return lambda: verification.verify(io.BytesIO(b"deadreckon-audit 3\n").readline)


def backup(home):
    with backup_file.writing(path := home.path / "backup") as add:
        add(backup_file.Header(2, datetime.now(UTC)))
    return lambda: [*backup_file.records(path)]


@pytest.mark.parametrize("write", [layout, task_key, token, marker, fleet, blob, pack, manifest, bundle, backup])
def test_a_later_format_is_refused(tmp_path, write):
    use = write(Home(tmp_path))
    before = walk(tmp_path)

    with pytest.raises((DeadreckonError, verification.NotABundle), match=r"Upgrade|from a later release"):
        use()

    assert walk(tmp_path) == before


def test_a_later_token_does_not_keep_an_expired_one_connected(tmp_path):
    token(home := Home(tmp_path))
    expiring, _ = Tokens(home.keys).create("cy", ("submit",), 1, "ada", 0)

    assert Tokens(home.keys).lapsed_ids(2) == {expiring.id}
