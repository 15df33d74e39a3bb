"""Against a real SeaweedFS with STS."""

import base64

import anyio
import pytest
from botocore.exceptions import ClientError
from msgspec.structs import replace

from deadreckon.client import administration
from deadreckon.client.control import ControlClient
from deadreckon.errors import Denied
from deadreckon.schemas.values import Setup
from deadreckon.storage import locations
from support.bench import simulated
from support.programs import ROLE
from support.scripts import DONE, shell, use, write
from support.trees import contents, walk, wipe


async def on_s3(bench, s3):
    """Returns the store's address, once the task has run and its worker holds the lease."""
    store = s3.new_store()
    bench.hub.kill()
    bench.world.open_store = locations.open_store
    bench.settings = replace(bench.settings, store=store, store_role=ROLE)
    bench.hub, bench.user = await bench.start_hub(), await bench.world.start(bench.settings)
    await bench.run([write("a", "1"), write("a", "2"), DONE], workspace=True)
    return store


def denied(action, **request):
    with pytest.raises(ClientError, match="AccessDenied"):
        action(Bucket="versioned", **request)


@pytest.mark.slow
@simulated
async def test_a_workers_credentials_cannot_read_another_task_delete_or_spoil(bench, s3):
    store = await on_s3(bench, s3)
    prefix, packs = store.rpartition("/")[2], s3.versions(store)
    s3.client.put_object(Bucket="versioned", Key=(other := f"{prefix}/tasks/tb/packs/x"), Body=b"theirs")
    async with bench.worker.context.grants.repository("t", "snapshots", 1) as repository:
        worker, key = repository.store.inner.client, bench.worker.context.grants._grants["t", "snapshots", 1].key
    denied(worker.get_object, Key=other)
    denied(worker.put_object, Key=other, Body=b"")
    for listed in (f"{prefix}/tasks/tb/", f"{prefix}/tasks/t", ""):
        denied(worker.list_objects_v2, Prefix=listed)
    denied(worker.put_bucket_versioning, VersioningConfiguration={"Status": "Suspended"})
    for pack in packs:  # it has filled its base under this lease, so it can write there too
        version = worker.head_object(Bucket="versioned", Key=pack)["VersionId"]
        denied(worker.delete_object, Key=pack)
        denied(worker.delete_object, Key=pack, VersionId=version)
        denied(worker.delete_objects, Delete={"Objects": [{"Key": pack, "VersionId": version}]})
        worker.put_object(Bucket="versioned", Key=pack, Body=b"spoilt")
    wipe(bench.workspace)

    assert await bench.restart("other") == "completed"
    assert contents(bench.workspace) == {"a": "2"}
    log = b"".join(event.data for event in bench.events())
    assert not any(form in log for form in (key, key.hex().encode(), base64.b64encode(key), b"s3-secret"))

    assert (await bench.gc(scrub=True)).damage == ()
    assert len({name for name in packs if "/packs/" in name} & set(s3.versions(store))) == 1, (
        "the janitor removes every version"
    )


@pytest.mark.slow
@simulated
async def test_a_worker_reads_the_base_that_it_shares_and_nothing_that_is_private(bench, s3):
    (bench.workspace / "given").write_text("given")
    store = await on_s3(bench, s3)
    bench.worker.kill()
    await bench.until(lambda task: task.leases.current is None)
    first = s3.versions(store)
    await bench.join_pool("host")
    for task, actor in (("theirs", "other"), ("second", "tester")):
        before = s3.versions(store)
        bench.script = [use("sleep", seconds=20), DONE]
        setup = Setup("script:bench", source=str(bench.workspace), pool="p")
        await bench.command("submit", actor, task, prompt="do it", setup=setup)
        await bench.until(lambda state: state.files.snapshot, task)
    async with bench.worker.context.grants.repository("second", "snapshots", 1) as repository:
        worker = repository.store.inner.client

    for name in before:
        if name in first and "/bases/" in name:
            worker.get_object(Bucket="versioned", Key=name)
        else:
            denied(worker.get_object, Key=name)
        denied(worker.put_object, Key=name, Body=b"")
        denied(worker.delete_object, Key=name)
    denied(worker.list_objects_v2, Prefix=f"{store.rpartition('/')[2]}/bases/")
    assert await bench.rest("second") == "completed"

    await administration.erase(ControlClient(bench.user.context), "t", "why", False)
    assert contents(await bench.export(bench.task.files.snapshot, "second")) == {"given": "given", "a": "2"}
    await bench.until(lambda task: task.leases.current is None, "second")
    await administration.erase(ControlClient(bench.user.context), "second", "why", False)
    assert set(s3.versions(store)) == set(before) - set(first)


@pytest.mark.slow
@simulated
async def test_each_role_gets_only_what_it_needs(bench, s3):
    store = await on_s3(bench, s3)
    pack, grants = next(name for name in s3.versions(store) if "/packs/" in name), bench.user.context.grants
    blob = pack.replace("/packs/", "/blobs/")
    async with grants.repository("t", "read") as reader, grants.repository("t", "values") as agent:
        reader.store.inner.client.get_object(Bucket="versioned", Key=pack)
        denied(reader.store.inner.client.put_object, Key=blob, Body=b"")
        assert reader.get_blob(agent.put_blob(b"value")) == b"value"
        denied(agent.store.inner.client.get_object, Key=pack)
        denied(agent.store.inner.client.put_object, Key=pack, Body=b"")
    await bench.restart()
    with pytest.raises(Denied, match="only the lease holder"):
        async with grants.repository("t", "snapshots", 1):
            pass


@pytest.mark.slow
@simulated
async def test_credentials_are_renewed_during_long_work(bench, s3):
    await on_s3(bench, s3)
    async with bench.user.context.grants.repository("t", "values") as repository:
        first = repository.store.inner
        await anyio.sleep(1700)
        assert repository.store.inner is first
        await anyio.sleep(200)

        assert repository.store.inner is not first
        assert repository.get_blob(repository.put_blob(b"value")) == b"value"


@simulated
async def test_a_role_that_cannot_be_assumed_is_recorded_as_a_failure_of_authorization(bench, s3):
    await on_s3(bench, s3)
    bench.hub.kill()
    bench.settings = replace(bench.settings, store_role=ROLE + "-gone")
    await bench.start_hub()

    assert await bench.restart() == "failed"
    assert await bench.sql("SELECT phase FROM recovery_phases WHERE failure IS NOT NULL") == [["authorization"]]


@pytest.mark.slow
def test_a_task_on_s3_survives_a_kill_and_a_wipe(rig, service, s3):
    rig.cli("list")  # leaves services running that know only the folder store
    store = s3.new_store()
    rig.env |= s3.environment | {"DEADRECKON_STORE": store, "DEADRECKON_STORE_ROLE": ROLE}
    run = rig.task([shell("env >env; head -c 99999 /dev/urandom | tee noise"), use("keyed", text="pay"), DONE])
    rig.crash("before:operation_confirmed:2", *run)
    rig.kill_everything()
    before = walk(rig.workspace)
    wipe(rig.workspace)

    rig.cli(*run)

    assert (walk(rig.workspace), service.texts()) == (before, ["pay"])
    assert rig.cli("result", "t", "op-1").data == (rig.workspace / "noise").read_bytes()
    assert "s3-secret" not in (rig.workspace / "env").read_text()
    assert (len(s3.versions(store)), (rig.home / "store").exists()) == (3, False)


@pytest.mark.slow
def test_doctor_says_what_a_store_does_not_enforce(rig, s3):
    def lacking(status=0, **settings):
        env = s3.environment | {f"DEADRECKON_{name.upper()}": value for name, value in settings.items()}
        findings = rig.cli("doctor", "--json", env=env, status=status).json
        return {f["check"]: f["result"] for f in findings if f["result"] != "ok" and f["check"] != "sandbox"}

    assert lacking() == {"worker access": "not enforced"}
    assert lacking(store=s3.new_store(False)) == {"worker access": "not enforced", "overwrites": "not enforced"}
    assert lacking(store=(store := s3.new_store()), store_role=ROLE).keys() <= {"copies"}
    assert s3.versions(store) == []
    assert lacking(1, store="s3://versioned/x", store_role=ROLE + "-gone") == {"store": "broken"}
