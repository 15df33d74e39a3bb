"""The Node example and the AsyncAPI document, with real Node, a real token and the embedded server."""

import functools
import json
import operator
import re
import shutil
import subprocess

import anyio
import jsonschema
import nats
import pytest

from deadreckon.schemas import subjects
from support.programs import program
from support.rig import ledger

pytestmark = pytest.mark.slow

FOLLOW = """
import { Client } from "./deadreckon.js";
const client = await Client.connect(process.env.DEADRECKON_NATS_URL, process.env.DEADRECKON_TOKEN);
await client.ensure("long", "talk", { model: "program" });
const talk = async (count) => { for (let i = 0; i < count; i++) await client.command("send", "long", { text: "hi" }); };
await talk(280);
const seen = [], more = talk(40);
for await (const { n } of client.follow("long", 7)) if (seen.push(n) && n === 321) break;
await more;
console.log(JSON.stringify(seen));
await client.nats.close();
"""


def install(folder, *packages):
    command = [program("npm", "nodejs"), "install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefer-offline"]
    subprocess.run([*command, "--prefix", folder, *packages], cwd=folder, check=True, timeout=180)


@pytest.fixture(scope="module")
def example(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("node") / "example"
    shutil.copytree(pytestconfig.rootpath / "examples/node", folder, ignore=shutil.ignore_patterns("node_modules"))
    install(folder)
    return folder


@pytest.fixture
def outside(rig, service):
    """All that a program outside is given."""
    rig.env["DEADRECKON_LEASE_SECONDS"] = "3"
    rig.start("up").says("ready")
    token = rig.cli("token", "create", "ada", "--role", "submit").out.strip()
    address = (rig.home / "run/nats.url").read_text().strip().rpartition("@")[2]
    return {"DEADRECKON_NATS_URL": address, "DEADRECKON_TOKEN": token}


def test_the_example_is_killed_after_the_service_accepted_and_has_one_effect(rig, service, example, outside):
    command = [program("node", "nodejs"), example / "main.js", "t", rig.script([{"text": "2.0 is out"}])]
    gate = service.hold("2.0 is out", "after")
    first = rig.launch(command, outside)
    gate.reached()
    first.kill()

    second, third = rig.launch(command, outside).wait(), rig.launch(command, outside).wait()

    assert second.out == third.out == "post 1: 2.0 is out\n"
    assert service.texts() == [request["text"] for request in service.requests] == ["2.0 is out"]
    task = rig.show()
    assert (task["status"], ledger(task)) == ("completed", [("post", "confirmed", 1)])
    followed = [line.split()[1:] for line in first.err.splitlines()]
    assert followed == [[str(event["n"]), event["type"]] for event in rig.events("t-draft")][: len(followed)]
    assert followed[-1][1] == "exchange_closed"
    assert second.err == ""  # the draft was recalled


def test_following_from_a_position_has_no_gap_while_events_arrive(rig, example, outside):
    (example / "follow.js").write_text(FOLLOW)
    assert rig.launch([program("node", "nodejs"), example / "follow.js"], outside).wait().json == list(range(8, 322))


@pytest.mark.anyio
async def test_a_token_keeps_its_own_lease_alive_and_hears_no_other_heartbeat(outside):
    token, refusals, pings = outside["DEADRECKON_TOKEN"], [], anyio.Semaphore(0)
    login = token.split("_")[1]

    async def refused(error):
        refusals.append(str(error))

    async def answer(ping):
        await ping.respond(b"")
        pings.release()

    async def ask(name, /, **fields):
        data = json.dumps({"task": "t", "request_id": name, "token": token} | fields).encode()
        return json.loads((await connection.request(subjects.command(name), data, 10)).data)

    options = {"token": token, "inbox_prefix": subjects.inbox(login), "error_cb": refused}
    async with await nats.connect(outside["DEADRECKON_NATS_URL"], **options) as connection:
        others = ["*", subjects.outside_worker("*", "*"), subjects.outside_worker("0" * 12, "w")]
        for worker in [*others, subjects.outside_worker(login, "w")]:
            await connection.subscribe(subjects.heartbeat(worker), cb=answer)
        await ask("submit", prompt="p", setup={"model": "program"})
        epoch = (await ask("acquire", worker="w"))["epoch"]
        with anyio.fail_after(20):
            for _ in range(20):  # five a second, so longer than a lease
                await pings.acquire()

        assert (await ask("recall", epoch=epoch, name="s"))["next"] == {"do": "run"}
        assert ["permissions violation" in each for each in refusals] == [True] * len(others)


def test_the_document_fits_asyncapis_own_schema(tmp_path, pytestconfig):
    install(tmp_path, "@asyncapi/specs@6.11.1")
    schema = json.loads((tmp_path / "node_modules/@asyncapi/specs/schemas/3.0.0-without-$id.json").read_text())
    text = (pytestconfig.rootpath / "schemas/json/asyncapi.json").read_text()
    validator, document = jsonschema.Draft7Validator(schema), json.loads(text)

    validator.validate(document)

    assert not validator.is_valid(json.loads(text.replace('"receive"', '"hear"')))
    targets = [path.split("/") for path in re.findall(r'"\$ref": "#/(.*?)"', text)]
    assert targets
    assert all(functools.reduce(operator.getitem, path, document) for path in targets)
