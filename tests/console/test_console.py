import json
import signal
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from deadreckon import tool
from deadreckon.client.control import ControlClient
from deadreckon.schemas import limits, work
from support.bench import simulated
from support.console import HOST, opened, start_console
from support.rig import ledger
from support.scripts import DONE, call, shell, turn, use, write
from support.web_service import WebService

HOSTILE = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>[a](javascript:1)'


def paying(paid):
    @tool(effect="external", approval=True)
    async def pay(to: str):
        paid.append(to)

    return pay


@tool(effect="none")
async def look(at: int):
    return at


@simulated
async def test_only_the_consoles_own_page_with_its_token_decides(bench):
    paid = []
    await bench.run([use("pay", to="a"), use("pay", to="b"), DONE], paying(paid))
    refused = [
        ({"authorization": None}, 401),
        ({"authorization": "Bearer wrong"}, 401),
        ({"authorization": "Bearer \xe9"}, 401),
        ({"authorization": None, "cookie": "token=right"}, 401),
        ({"host": "other.example:7878"}, 403),
        ({"host": "localhost.other.example"}, 403),
        ({"host": "[bad"}, 403),
        ({"host": None}, 403),
        ({"origin": "http://other.example"}, 403),
        ({"origin": "http://127.0.0.1:7879"}, 403),
        ({"origin": "null"}, 403),
        ({"sec_fetch_site": "cross-site"}, 403),
        ({"sec_fetch_site": "same-site"}, 403),
    ]
    async with opened(bench) as console:
        for headers, status in refused:
            assert (await console.send("/api/tasks", **headers)).status_code == status, headers
            assert (await console.send("/api/tasks/t/approve", {"op": "op-1"}, **headers)).status_code == status, (
                headers
            )
        for host in ("localhost:9", "[::1]:7878", "ops.EXAMPLE"):
            assert (await console.send("/api/tasks", host=host)).status_code == 200
        assert (await console.send("/", host="other.example")).status_code == 403
        assert (await console.send("/api/tasks/t/approve", {"op": "op-1", "actor": "someone"})).status_code == 400
        assert (await console.send("/api/tasks/t/approve", query={"op": "op-1"})).status_code == 404
        assert (await console.send("/api/tasks/t/erase", {})).status_code == 404
        padded = b'{"op": "op-1"}'.ljust(limits.MESSAGE_BYTES + 1)
        assert (await console.send("/api/tasks/t/approve", padded)).status_code == 413
        assert "approval_granted" not in bench.types()

        [item] = (await console.get("inbox"))["rows"]
        assert (item["kind"], json.loads(item["args"])) == ("approval", {"to": "a"})
        assert (await console.send("/api/tasks/t/approve", {"op": "op-1"}, origin=f"http://{HOST}")).status_code == 200
        await bench.until(lambda task: "op-2" in task.ledger.open and task.ledger.open["op-2"].request)
        assert (await console.send("/api/tasks/t/deny", {"op": "op-2", "note": "not b"})).status_code == 200
        assert (await bench.rest(), paid) == ("completed", ["a"])
        assert (await console.get("inbox"))["total"] == 0
        decisions = [line for line in (await console.get("tasks/t/timeline"))["rows"] if line["mark"] == "decision"]
        assert [line["text"] for line in decisions] == ["op-1 pay  by tester", "op-2 pay  by tester: not b"]


@simulated
async def test_bad_requests_get_a_reason_and_every_answer_the_policy(bench):
    await bench.run([use("look", at=1), DONE], look)
    async with opened(bench) as console:
        for path, body, query, status, reason in [
            ("/", None, {}, 200, "<!doctype html>"),
            ("/main.js", None, {}, 200, "import"),
            ("/%2e%2e/site.py", None, {}, 404, "no such page"),
            ("/api/tasks/nobody", None, {}, 404, "there is no task nobody"),
            ("/api/tasks/a.>", None, {}, 400, "not a valid id"),
            ("/api/tasks/t/timeline", None, {"end": "-1"}, 400, "whole number"),
            ("/api/tasks/t/event", None, {"seq": "999"}, 404, "no event"),
            ("/api/tasks/t/changes", None, {"n": "2"}, 404, "changed no files"),
            ("/api/charts", None, {"span": "1; FROM events"}, 400, "day, week, month"),
            ("/api/tasks/t/resolve", b"\xff{", {}, 400, "no valid resolve"),
            ("/api/tasks/t/resolve", {"op": "op-1", "verdict": "happened", "note": ""}, {}, 400, "note"),
            ("/api/tasks/t/resolve", {"op": "op-1", "verdict": "not-happened", "note": "x"}, {}, 409, "op-1"),
        ]:
            response = await console.send(path, body, query)
            assert (response.status_code, reason in response.content.decode()) == (status, True), (
                path,
                response.content,
            )
            policy = response.headers["Content-Security-Policy"]
            assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


@simulated
async def test_a_decision_has_the_roles_and_the_name_of_the_consoles_token(bench):
    paid, owner = [], ControlClient(bench.user.context)
    await bench.run([use("pay", to="a"), DONE], paying(paid))
    for role, statuses in (("submit", [403, 403]), ("approve", [200, 403])):
        _, secret = await owner.ask_control(work.CreateToken(f"may-{role}", (role,)), tuple[work.Token, str])
        async with opened(bench, token=secret) as console:
            answers = [await console.send("/api/tasks/t/approve", {"op": "op-1"}), await console.send("/api/charts")]
            assert [answer.status_code for answer in answers] == statuses

    steering = {"send": {"text": "more"}, "rewind": {"to": 1}, "fork": {"id": "f"}}
    async with opened(bench, token=secret) as console:
        for name, fields in steering.items():
            assert (await console.send(f"/api/tasks/t/{name}", fields)).status_code == 403

    assert (await bench.rest(), paid) == ("completed", ["a"])
    assert [e.envelope.actor for e in bench.events() if e.envelope.type == "approval_granted"] == ["may-approve"]


@simulated
async def test_forks_rewinds_and_strays_stand_out_and_an_erased_task_is_forgotten(bench):
    @tool(effect="external")
    async def mail(text: str):
        raise ConnectionResetError

    async def marks(task):
        return [line["mark"] for line in (await console.get(f"tasks/{task}/timeline", marked=1))["rows"]]

    async def everything(task):
        tabs = ("", "/timeline", "/transcript", "/ledger", "/files", "/report")
        return str([await console.get(f"tasks/{task}{tab}") for tab in tabs])

    owner = ControlClient(bench.user.context)
    await bench.run([use("mail", text="private words"), DONE], mail)
    async with opened(bench) as console:
        await owner.ask_control(work.Fork("t", 1, "f"), type(None))
        bench.worker.kill()
        await bench.until(lambda task: task.leases.current is None)
        await bench.command("rewind", to=1)
        assert ("rewind" in await marks("t"), await marks("f")) == (True, ["fork"])
        rows = sorted((item["task"], item["kind"]) for item in (await console.get("inbox"))["rows"])
        assert rows == [("f", "unattended"), ("t", "unattended"), ("t", "unknown")]
        assert [(item["op"], item["owner"]) for item in (await console.get("tasks/f"))["inbox"]][1:] == [("op-1", "t")]

        await bench.user.context.log.stream.append("f", b"junk", "junk", (await owner.task("f")).chain.seq)
        assert (await console.get("tasks/f/timeline"))["rows"][-1]["type"] == "stray"
        assert "the log is broken" in await everything("f")

        assert "private words" in await everything("t")
        await bench.command("stop", scope="all")
        await owner.ask_control(work.Erase("t", "why", despite_unknowns=True), work.Erased)
        assert "private words" not in await everything("t")


async def every_page(console, path):
    pages = [await console.get(path)]
    while pages[0]["start"]:
        pages.insert(0, await console.get(path, end=pages[0]["start"]))
    assert len(pages) > 1 and all(len(page["rows"]) <= page["size"] for page in pages)
    return list({page["start"] + i: row for page in pages for i, row in enumerate(page["rows"])}.values())


@simulated
async def test_pages_cover_a_long_task_and_many_tasks(bench):
    await bench.run([turn(*(call("look", at=3 * i + j) for j in range(3))) for i in range(40)] + [DONE], look)
    async with opened(bench) as console:
        await console.get("tasks/t/timeline")
        seen = (await console.get("changes"))["position"]
        bench.worker.kill()
        await bench.command("send", text="more")
        assert (await console.get("changes", seen=seen))["position"] > seen

        assert [line["type"] for line in await every_page(console, "tasks/t/timeline")] == bench.types()
        said = await every_page(console, "tasks/t/transcript")
        assert [entry["text"] for entry in said if entry["text"]] == ["do it", "done", "more"]
        assert [each["result"] for entry in said for each in entry["calls"]] == [str(i) for i in range(120)]
        assert [op["op"] for op in await every_page(console, "tasks/t/ledger")] == [f"op-{i + 1}" for i in range(120)]

        names = [f"u{i}" for i in range(limits.CONSOLE_ROWS + 5)]
        for name in names:
            await bench.submit([], task=name)
        await bench.command("stop", task="u7")
        assert sorted(row["id"] for row in await every_page(console, "tasks")) == sorted(["t", *names])
        assert [row["id"] for row in (await console.get("tasks", group="finished", find="U"))["rows"]] == ["u7"]


@simulated
async def test_each_step_shows_its_own_files_and_a_recovery_is_marked_and_counted(bench):
    long = "".join(f"{i}\n" for i in range(limits.CONSOLE_PATCH_LINES + 9))
    await bench.submit([write("a", "one\n"), write("a", "two\n"), write("long", long), DONE], workspace=True)
    await bench.start_worker()
    bench.kill_at("after", "model_replied", 3)
    await bench.death()
    (bench.workspace / "a").unlink()
    bench.workspace.rmdir()
    assert await bench.restart() == "completed"
    await bench.sql("FROM tasks")

    async with opened(bench) as console:
        steps = (await console.get("tasks/t/files"))["rows"]
        changes = [(await console.get("tasks/t/changes", n=step["n"]))["rows"] for step in steps]
        files = [row for rows in changes for row in rows]
        assert [(row["path"], row["lines"][1:3], row["more"]) for row in files] == [
            ("a", ["+one"], 0),
            ("a", ["-one", "+two"], 0),
            ("long", ["+0", "+1"], 10),
        ]
        marked = (await console.get("tasks/t/timeline", marked=1))["rows"]
        assert [line["mark"] for line in marked] == ["crash", "recovery", "recovery"]
        assert json.loads(await console.get("tasks/t/event", seq=marked[0]["seq"]))["type"] == "lease_expired"
        assert [each["kind"] for each in (await console.get("tasks/t/report"))["files"]["rows"]] == ["restored"]
        charts = await console.get("charts", span="week")
        assert charts["outcomes"] == [{"bar": charts["bars"] - 1, "outcome": "recovered", "count": 1}]
        assert {"replay", "restore"} <= {row["phase"] for row in charts["phases"]}


@pytest.mark.slow
def test_a_browser_follows_a_live_task_and_resolves_an_unknown(rig, service):
    from playwright.sync_api import expect

    from support.browser import chromium

    console, url = start_console(rig, "--by", "reviewer")
    origin = url.partition("#")[0]
    assert urlsplit(url).hostname == "127.0.0.1"
    for headers, status in (({}, 401), ({"Host": "other.example"}, 403), ({"Origin": "http://other.example"}, 403)):
        connection = HTTPConnection(urlsplit(url).netloc)
        connection.request("GET", "/api/tasks", headers=headers)
        assert connection.getresponse().status == status
        connection.close()

    with chromium() as browser:
        page, errors, requested = browser.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requested.append(request.url))
        page.goto(origin)
        expect(page.get_by_text("This page needs its token")).to_be_visible()
        page.goto(url)
        expect(page.get_by_text("No tasks yet")).to_be_visible()
        assert "token" not in page.url

        gate = service.hold(HOSTILE, "after")
        script = [
            write("<b>.html", HOSTILE) | {"text": HOSTILE},
            use("bare", text=HOSTILE),
            use("approved", text="pay"),
        ]
        run = rig.start(*rig.task([*script, {"text": f"{HOSTILE}\u202e"}]))
        gate.reached()
        expect(page.locator(".activities")).to_contain_text("op-2 bare")
        page.get_by_role("link", name="t", exact=True).press("Enter")
        expect(page.get_by_role("heading", name="Still running")).to_be_visible()

        run.kill()
        expect(page.locator(".marked .badge").get_by_text("Crash")).to_be_visible()
        rig.cli("resume", "t", status=3)
        expect(page.locator(".marked .badge").get_by_text("Unknown")).to_be_visible()
        expect(page.locator(".marked .badge").get_by_text("Recovery")).to_be_visible()

        # By keyboard alone, and an event arrives in the middle of the note.
        page.get_by_label("It happened").press("Space")
        page.keyboard.press("Tab")
        page.keyboard.type("the service ")
        rig.cli("send", "t", "meanwhile")
        expect(page.get_by_role("list", name="Timeline")).to_contain_text("tester: meanwhile")
        page.keyboard.type("has it")
        page.keyboard.press("Tab")
        page.keyboard.type("{not json")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("The receipt is not JSON")
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.type('{"id": 9007199254740993}')
        page.keyboard.press("Enter")
        expect(page.get_by_text("happened, says reviewer: the service has it")).to_be_visible()
        expect(page.get_by_text("deadreckon resume t", exact=True)).to_be_visible()

        rig.cli("resume", "t", status=3)
        page.set_viewport_size({"width": 360, "height": 740})
        page.get_by_role("link", name="Inbox").click()
        expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
        page.get_by_role("button", name="Approve").click()
        expect(page.get_by_role("heading", name="It will not go on by itself")).to_be_visible()
        expect(page.get_by_text("approve is recorded")).to_contain_text("To go on: deadreckon resume t")
        ended = rig.cli("resume", "t", "--json").json
        expect(page.get_by_text("Nothing needs a person")).to_be_visible()
        assert ledger(ended)[1:] == [("bare", "confirmed", 1), ("approved", "confirmed", 1)]
        assert (service.texts(), ended["operations"][1]["receipt"]) == ([HOSTILE, "pay"], {"id": 9007199254740993})

        def shows(text):
            expect(page.locator(".record")).to_contain_text(text)
            assert page.locator("main img, main script, main a[href^=javascript]").count() == 0
            assert page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [None, 360]

        page.goto(f"{origin}#/tasks/t")
        expect(page.locator(".title")).to_contain_text("Completed")
        shows("<img src=x")
        for tab, text in (("Transcript", f"{HOSTILE}\\u202e"), ("Ledger", "acts outside"), ("Report", "It happened")):
            page.get_by_role("link", name=tab).click()
            shows(text)
        page.get_by_role("link", name="Files").click()
        page.get_by_role("list", name="Steps").locator("summary").last.press("Enter")
        shows(f"+{HOSTILE}")
        page.get_by_role("link", name="Recoveries").click()
        expect(page.get_by_role("img", name=" recovered")).to_be_visible()
        assert "TrustedHTML" in page.evaluate(
            "() => { try { document.body.innerHTML = 'x' } catch (e) { return `${e}` } }"
        )

        console.process.send_signal(signal.SIGINT)
        console.wait()
        expect(page.get_by_role("alert")).to_contain_text("does not answer")
        assert not errors and all(each.startswith(origin) for each in requested)


@pytest.mark.in_ci("plain")
def test_a_browser_shows_a_request_under_its_command_and_offers_no_retry_of_it(desk, rig):
    from playwright.sync_api import expect

    with WebService() as web:
        script = [shell(f"curl -s {web.url}; curl -s -d a=1 {web.url}/{path}") for path in ("500", "pay")]
        rig.cli(*rig.task([*script, DONE], tools=None), status=3)

    with desk.browsing("tasks") as page:
        page.get_by_role("link", name="t", exact=True).click()

        expect(page.get_by_label("Lines for the settings file")).to_contain_text(f'[hosts."localhost:{web.port}"]')
        expect(page.get_by_role("radio")).to_have_count(3)
        page.get_by_role("link", name="Ledger").click()
        expect(page.locator(".ledger b.mono")).to_have_text(["op-3 shell", "op-1 shell", f"op-2 POST {web.url}/500"])
        page.get_by_role("link", name="Transcript").click()
        expect(page.get_by_label("Requests and connections").first).to_contain_text(f"POST {web.url}/500")
        page.get_by_role("link", name="Report").click()
        expect(page.locator(".findings").nth(1)).to_contain_text("op-1: curl -s")


TREE = """
from deadreckon import program, tool
@tool
def pay():
    raise TimeoutError
@program
async def leaf(task):
    await task.gather(task.call("pay", pay), task.receive("verdict", "ci", timeout=3600))
@program
async def root(task):
    await (await task.spawn("ask", leaf)).result()
"""


@pytest.mark.in_ci("plain")
def test_a_browser_goes_between_a_program_and_its_child_and_answers_the_childs_question_at_the_root(desk, rig):
    from playwright.sync_api import expect

    (rig.root / "app.py").write_text(TREE)
    child = rig.cli("start", "root", "--id", "t", "--tools", "app.py", "--json", status=3).json["children"][0]["id"]
    rig.cli("send", child, HOSTILE, "--topic", "other")

    with desk.browsing("tasks") as page:
        page.get_by_role("link", name=child).click()
        expect(page.locator("aside")).to_contain_text("waits for a message on the topic ci")
        expect(page.locator("aside")).to_contain_text(f"1 message on the topic other{HOSTILE}")
        page.locator(".facts").get_by_role("link", name="t", exact=True).click()
        expect(page.locator(".relatives").get_by_role("link")).to_have_text([child])
        expect(page.locator(".facts")).to_contain_text("Whole tree2 tasks")
        for tab, text in (("Transcript", "root()"), ("Ledger", child), ("Report", "op-1 pay")):
            page.get_by_role("link", name=tab).click()
            expect(page.locator(".record")).to_contain_text(text)
        expect(page.locator(".findings").nth(1).get_by_role("link")).to_have_text([child])
        page.get_by_role("radio").first.check()
        page.get_by_label("What you checked").fill("it is there")
        page.get_by_role("button", name="Resolve").click()
        expect(page.get_by_role("radio")).to_have_count(0)
    assert rig.cli("show", child, "--json").json["operations"][0]["state"] == "confirmed"
