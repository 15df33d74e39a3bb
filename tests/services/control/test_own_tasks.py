"""A token with only the role `submit` sees its own tasks and no others."""

import json
import sys
import urllib.error
import urllib.request
from contextlib import asynccontextmanager, suppress

import anyio
import nats
import pytest

from support.rig import Rig, eventually
from support.scripts import DONE, use, write

pytestmark = [pytest.mark.slow, pytest.mark.anyio]
SECRET = "the-merger"
READ = "deadreckon.log.DIRECT.GET.DEADRECKON"


class Team:
    def __init__(self, rig):
        self.rig = rig
        rig.start("up").says("ready")
        roles = {"ada": "submit", "bo": "submit", "cy": "approve"}
        self.tokens = {name: rig.cli("token", "create", name, "--role", roles[name]).out.strip() for name in roles}
        self.address = (rig.home / "run/nats.url").read_text().strip().rpartition("@")[2]

    def env(self, name):
        home = str(self.rig.root / name)
        return {"DEADRECKON_HOME": home, "DEADRECKON_NATS_URL": self.address, "DEADRECKON_TOKEN": self.tokens[name]}

    def cli(self, name, *arguments, status=0):
        return self.rig.cli(*arguments, env=self.env(name), status=status)

    def run(self, name, task, text, status=0):
        model = self.rig.script([write("a", text), {"text": text}], task)
        arguments = "--id", task, "--model", model, "--pool", "default", "--from", self.rig.workspace
        return self.cli(name, "run", text, *arguments, status=status)

    def login(self, name):
        return self.tokens[name].split("_")[1]

    @asynccontextmanager
    async def stock_client(self, name):
        async def ignore(_):
            pass

        options = {"token": self.tokens[name], "inbox_prefix": f"_INBOX.{self.login(name)}", "error_cb": ignore}
        async with await nats.connect(self.address, **options) as client:
            yield client


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("team"))
    try:
        made = Team(rig)
        made.run("ada", "hers", "her own words")
        made.run("bo", "his", SECRET)
        yield made
    finally:
        rig.close()


def test_the_children_of_its_own_tasks_are_its_own(team):
    model = team.rig.script([use("delegate", prompt="help", tools=[]), DONE], "parent")
    done = team.cli("bo", "run", "go", "--id", "parent", "--model", model, "--pool", "default", "--json").json
    child = done["children"][0]["id"]

    assert team.cli("bo", "show", child, "--json").json["parent"] == "parent"
    assert [each["task"] for each in team.cli("bo", "report", "parent", "--json").json["descendants"]] == [child]
    assert "there is no task" in team.cli("ada", "show", child, status=1).err


def test_the_commands_show_only_its_own(team):
    def listed(name):
        return {task["id"] for task in team.cli(name, "list", "--json").json} & {"hers", "his"}

    assert (listed("ada"), listed("bo"), listed("cy")) == ({"hers"}, {"his"}, {"hers", "his"})
    out = team.rig.root / "out"
    reads = [
        ["show"],
        ["events"],
        ["replay"],
        ["report"],
        ["result", "op-1"],
        ["restore", "--to", out],
        ["fork", "--id", "copy"],
    ]
    for name, *rest in (*reads, ["send", "hi"], ["stop"], ["resume"], ["pin"]):
        refused = team.cli("ada", name, "his", *rest, status=1)
        assert SECRET not in refused.out + refused.err
    for command in (["sql", "FROM events"], ["audit", "export", "his", "-o", out]):
        team.cli("ada", *command, status=1)
    assert "Choose another id" in team.run("ada", "his", "mine now", status=1).err
    assert "Choose another id" in team.cli("ada", "fork", "hers", "--id", "his", status=1).err

    for name, *rest in reads:
        team.cli("ada", name, "hers", *rest)
    assert (out / "a").read_text() == "her own words"


def test_two_people_run_the_same_prompt_with_no_id(team):
    run = "run", "the usual", "--model", team.rig.script([DONE]), "--pool", "default", "--json"

    assert len({team.cli(name, *run).json["id"] for name in ("ada", "bo")}) == 2


async def test_no_read_of_the_stream_shows_anothers(team):
    asked = [{"seq": seq} for seq in range(1, 40)]
    for subject in ("deadreckon.events.his", "deadreckon.events.*", "deadreckon.>", ">"):
        asked += [{"last_by_subj": subject}, {"next_by_subj": subject, "batch": 500}, {"multi_last": [subject]}]
        asked += [{"subjects_filter": subject}]
    heard = []
    async with team.stock_client("ada") as client:

        async def hear(message):
            heard.append(message.data + repr(message.headers).encode())

        await client.subscribe(inbox := client.new_inbox(), cb=hear)
        as_bo = {"Nats-Request-Info": json.dumps({"user": team.login("bo")})}
        for prefix in ("deadreckon.log", "$JS.API"):
            for endpoint in ("DIRECT.GET", "STREAM.MSG.GET", "STREAM.INFO", "CONSUMER.CREATE"):
                for request in asked:
                    for headers in (None, as_bo):
                        await client.publish(
                            f"{prefix}.{endpoint}.DEADRECKON", json.dumps(request).encode(), inbox, headers
                        )
        await client.publish(f"{READ}.deadreckon.events.his", b"", inbox)
        with anyio.fail_after(60):
            while len(heard) < 3 * 2 * len(asked):
                await anyio.sleep(0.01)
        own = await client.request(READ, b'{"next_by_subj": "deadreckon.events.hers"}', 30)

    assert b"her own words" in own.data
    assert not [each for each in heard if SECRET.encode() in each or b"events.his" in each]


async def test_it_hears_its_own_events_notices_and_live_text_and_no_others(team, monkeypatch):
    heard, own = [], f"deadreckon.own.{team.login('ada')}"
    async with team.stock_client("ada") as client:

        async def hear(message):
            heard.append(message)

        for prefix in ("deadreckon", "deadreckon.own.*", f"deadreckon.own.{team.login('bo')}", own):
            for feed in ("committed.*", "committed.later", "live.*", "notice.*.*", "events.*"):
                await client.subscribe(f"{prefix}.{feed}", cb=hear)
        await client.subscribe(">", cb=hear)
        await client.flush()
        await anyio.to_thread.run_sync(team.run, "bo", "later", SECRET)
        assert not heard
        await anyio.to_thread.run_sync(team.run, "ada", "mine", "news")
        kinds = {f"{own}.committed.mine", f"{own}.live.mine", f"{own}.notice.finished.mine"}
        await anyio.to_thread.run_sync(eventually, lambda: kinds <= {message.subject for message in heard})

    assert {message.subject.rpartition(".")[2] for message in heard} == {"mine"}


async def test_a_request_id_that_another_has_used_tells_nothing_of_their_task(team):
    async def submit(name):
        command = {"task": "twice", "request_id": "submit", "prompt": "p", "setup": {"model": "program"}}
        async with team.stock_client(name) as client:
            data = json.dumps(command | {"token": team.tokens[name]}).encode()
            return json.loads((await client.request("deadreckon.cmd.submit", data, 30)).data)

    assert [(await submit(name))["ok"] for name in ("bo", "bo", "ada")] == [True, True, False]


def test_the_console_and_the_python_client(team):
    link = json.loads(team.rig.start("console", "--listen", "0", "--json", env=team.env("ada")).says("}").out)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def page(path):
        headers = {"Authorization": f"Bearer {link['token']}"}
        with suppress(urllib.error.HTTPError):
            return opener.open(urllib.request.Request(link["url"].partition("#")[0] + path, None, headers)).read()
        return b""

    assert SECRET.encode() not in eventually(lambda: (found := page("api/tasks")) and b"hers" in found and found)
    program = f"""
import asyncio, deadreckon
async def main():
    async with deadreckon.connect() as client:
        handle = await client.submit("go", id="by-python", model={team.rig.script([DONE])!r}, pool="default")
        print((await handle.wait()).status)
asyncio.run(main())
"""
    assert team.rig.launch([sys.executable, "-c", program], team.env("ada")).wait().out == "completed\n"
