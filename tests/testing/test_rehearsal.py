import json
import signal
import sys
from types import SimpleNamespace

import pytest

from deadreckon import tool
from deadreckon.errors import UsageError
from deadreckon.testing.rehearsal import checks, places, plan, runner, service_checks
from support.awkward import Awkward
from support.rig import eventually

LOCAL = runner.LOCAL_PLAN.read_text()
KEYS_IGNORED = ('TICKETS_KEYS = "honoured"', 'TICKETS_KEYS = "ignored"')
LOG_TOOLS = """
import os
from deadreckon import Call, Rejected, tool

@tool({contract})
async def note(call: Call, text: str):
    if os.path.exists("revoked"):
        {when_revoked}
    with open("service.log", "a") as log:
        print(text, file=log)

@note.revoke
def withdraw():
    open("revoked", "w").close()
"""
LOG_PLAN = """
version = 1
tools = ["tools.py"]
[actions.note]
tool = "note"
args.text = "{mark}"
inspect.command = ["cat", "service.log"]
"""


def local_plan(folder, *changes):
    runner.copy_template(str(folder))
    for old, new in changes:
        (file,) = [file for file in folder.iterdir() if old in file.read_text()]
        file.write_text(file.read_text().replace(old, new))
    return folder / "plan.toml"


def log_plan(rig, expectations, contract="", when_revoked="raise Rejected('403')"):
    (rig.root / "tools.py").write_text(LOG_TOOLS.format(contract=contract, when_revoked=when_revoked))
    (rig.root / "service.log").touch()
    (rig.root / "plan.toml").write_text(LOG_PLAN + expectations)
    return "plan.toml"


def results(rig, *arguments, status=1, **options):
    return rig.cli("rehearse", *arguments, "--json", status=status, **options).json["results"]


@pytest.mark.slow
def test_it_catches_ignored_keys_and_a_late_revocation(rig):
    late = ('DELAY = "0.2"', 'DELAY = "2"'), ("revoked_within = 1", "revoked_within = 0.2")

    key, revoke = results(rig, local_plan(rig.root / "plan", KEYS_IGNORED, *late), "--only", "revoke,key")

    assert (key["status"], key["measured"]) == ("differs", {"records": 2})
    first, second = key["inspections"][-1]["records"]
    assert first["key"] == second["key"]
    assert revoke["status"] == "differs"
    assert 0.2 <= revoke["measured"]["at_least"] < 2
    assert [each["records"] for each in revoke["measured"]["tries"][-4:]] == [1, 0, 0, 0]


def test_it_catches_a_lookup_that_lags_past_settle_within(rig):
    path = local_plan(rig.root / "plan", ('LAG = "0.1"', 'LAG = "1.5"'), ("settle_within=1", "settle_within=0.1"))

    key, lookup = results(rig, path, "--only", "key", "--only", "lookup:remote-record")

    assert (key["status"], lookup["status"]) == ("as_expected", "differs")
    assert 0.1 <= lookup["measured"]["at_least"] < 1.5


@pytest.fixture
def checked(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARED_FOLDER", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    def check(*changes, only=()):
        path = local_plan(tmp_path, *changes)
        selected = checks.selected(places.bind(plan.read(path), path), only)
        return [result.title for check in selected for result in check.results]

    return check


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", "is of version 2"),
        ("version = 1", "version = ", "not valid TOML"),
        ('expect.reset = "gone"', "", r"local-file\] expect is empty"),
        ('expect.reset = "gone"', 'expect.rest = "gone"', "Did you mean reset"),
        ('expect.reset = "gone"', 'expect.reset = "away"', 'Write "gone" or "remains"'),
        ('expect.reset = "gone"', 'expect.key = "honoured"', "external tool of your own"),
        ('crash = "once"', 'crash.during = "once"', "before_claim, after_claim"),
        ("revoked_within = 1", "revoked_within = nan", "seconds above 0, up to 3600"),
        ('expect.key = "honoured"', 'expect.key = "ignored"', "Drop key_ttl"),
        ('within = "declared"', "within = 5", "past the settle_within"),
        ("settle_within=1, ", "", "declares no settle_within"),
        ("expect.revoked_within", "Expect.revoked_within", "expect is there twice"),
        ('file = "{workspace}', 'file = "{scratch}', "{scratch} has no value here"),
        ("@create_ticket.revoke", "", "has no revoke"),
        ('tool = "create_ticket"', 'tool = "create"', "no tool 'create'"),
        ('title = "Rehearsal {mark}"', 'title = "Rehearsal"', "put {mark} in its args"),
        ('title = "Rehearsal {mark}"', 'titel = "{mark}"', "do not fit create_ticket"),
        (':tickets_with"', ':tickets"', "names no function"),
        (':tickets_with"', ':tickets_with"\ninspect.file = "a"', "exactly one of"),
        ("[environment]", '[environment]\nDEADRECKON_HOME = "/"', "cannot set DEADRECKON_HOME"),
    ],
)
def test_a_plan_that_cannot_be_tried_is_refused_with_its_cause(checked, old, new, message):
    with pytest.raises(UsageError, match=message):
        checked((old, new))


def test_a_program_is_not_rehearsed_as_a_tool(checked, tmp_path):
    (tmp_path / "app.py").write_text("import deadreckon\n@deadreckon.program\ndef release(task, title: str): ...\n")
    with pytest.raises(UsageError, match="release is a program, and no tool"):
        checked(("tools = [", 'tools = ["app.py", '), ('tool = "create_ticket"', 'tool = "release"'))


def test_only_picks_checks_and_actions_and_revocations_go_last(checked):
    early = LOCAL[LOCAL.index("[actions.remote") :].replace("remote-record", "Early")

    titles = checked(
        ("[actions.local-file]", early + "[actions.local-file]"), only=["revoke:early", "Key", "shared-file"]
    )

    assert titles == ["reset:shared-file", "key:Early", "key:remote-record", "revoke:Early"]


def test_only_refuses_a_name_that_would_check_nothing(checked):
    with pytest.raises(UsageError, match="'key:local-file' matches nothing"):
        checked(only=["key:local-file"])


def test_a_plan_as_people_type_it(tmp_path):
    typed = LOCAL.replace("expect.revoked_within = 1", 'expect.Revoked-Within = "1"').replace('"gone"', '"Gone"')
    typed = typed.replace('key = "honoured"', 'key = "honored"').replace("\n", "\r\n")
    (tmp_path / "plan.toml").write_bytes(typed.encode("utf-8-sig"))

    assert plan.read(tmp_path / "plan.toml") == plan.read(runner.LOCAL_PLAN)


@pytest.mark.parametrize("bound", [0.01, 0.3, 1, 7, 3600])
def test_one_try_falls_on_the_bound_itself(bound):
    times = service_checks.schedule(bound)

    assert bound in times
    assert times == sorted(times)
    assert times[-1] >= 3 * bound and len(times) < 60


@pytest.mark.slow
def test_the_local_plan_passes_and_leaves_only_its_evidence(rig, closed_port):
    (temporary := rig.root / "temporary").mkdir()
    elsewhere = {"DEADRECKON_NATS_URL": f"nats://127.0.0.1:{closed_port}", "DEADRECKON_STORE": str(rig.root / "store")}

    command = rig.cli("rehearse", "--json", env=elsewhere | {"TMPDIR": str(temporary)})

    report = command.json
    assert [each["observed"] for each in report["results"][:3]] == ["gone", "remains", "remains"]
    crashes = [each["measured"] for each in report["results"] if each["check"] == "crash"]
    assert [(each["records_at_kill"], each["records"], each["attempts"]) for each in crashes] == [
        (0, 1, 1),
        (0, 1, 2),
        (1, 1, 1),
        (1, 1, 1),
    ]
    assert command.err.index("REVOKE ITS ACCESS") < command.err.index("\nok ")
    (file,) = [path for path in rig.home.rglob("*") if path.is_file()]
    evidence = json.loads(file.read_text())
    assert [each["status"] for each in evidence.pop("commands")].count(-signal.SIGKILL) == 5
    assert (evidence, evidence["version"], evidence["ok"]) == (report, 1, True)
    eventually(lambda: not rig.processes(), "the end of the rehearsal's processes")
    assert not list(temporary.iterdir()) and not (rig.root / "store").exists()


@pytest.mark.slow
def test_a_reset_that_leaves_what_the_plan_expects_gone_differs(rig):
    path = log_plan(rig, "expect.reset = 'gone'\n", contract="approval=True")
    blind = "[actions.blind]\nexpect.reset = 'gone'\ntool = 'note'\nargs.text = '{mark}'\ninspect.file = 'typo.log'"
    (rig.root / path).write_text((rig.root / path).read_text() + blind)

    seen, unseen = results(rig, path)

    assert (seen["status"], seen["observed"], unseen["status"]) == ("differs", "remains", "inconclusive")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("contract", "expected", "status", "records"),
    [("key_ttl=3600", "once", "differs", 2), ("", "asks", "as_expected", 1)],
)
def test_a_crash_against_a_service_with_no_keys(rig, contract, expected, status, records):
    path = log_plan(rig, f"expect.crash.after_effect = '{expected}'", contract)

    (crash,) = results(rig, path, status=int(status == "differs"))

    assert (crash["status"], crash["measured"]["records"]) == (status, records)
    assert (rig.root / "service.log").read_text().split() == crash["marks"] * records


@pytest.mark.slow
def test_a_call_that_acts_is_not_refused_whatever_its_tool_says(rig):
    lying = "open('service.log', 'a').write(text + '\\n'); raise Rejected('403')"

    (revoke,) = results(rig, log_plan(rig, "expect.revoked_within = 0.1", when_revoked=lying))

    assert (revoke["status"], revoke["measured"]["at_most"]) == ("differs", None)


@pytest.mark.slow
def test_check_calls_nothing_and_evidence_is_masked_and_never_replaced(rig):
    path = log_plan(rig, "expect.key = 'ignored'")
    (rig.root / path).write_text((rig.root / path).read_text().replace('"{mark}"', '"{mark} {env.PASSWORD}"'))
    secret = {"PASSWORD": "correct-horse", "DEADRECKON_SECRETS": "PASSWORD"}

    assert "PASSWORD is not set" in rig.cli("rehearse", path, status=2).err
    assert "call note twice" in rig.cli("rehearse", path, "--check", env=secret).out
    assert ((rig.root / "service.log").read_text(), rig.home.exists()) == ("", False)

    rig.cli("rehearse", path, "--evidence", "kept", env=secret)
    evidence = (rig.root / "kept" / "evidence.json").read_text()
    assert "[secret PASSWORD]" in evidence and "correct-horse" not in evidence
    assert "another rehearsal" in rig.cli("rehearse", path, "--evidence", "kept", env=secret, status=2).err
    assert (rig.root / "service.log").read_text().count("correct-horse") == 2


@pytest.mark.slow
def test_an_interrupted_rehearsal_keeps_its_marks_and_ends_its_processes(rig):
    path = log_plan(
        rig, "expect.reset = 'remains'", when_revoked="open('service.log', 'w').write(text); os.read(os.pipe()[0], 1)"
    )
    (rig.root / "revoked").touch()
    command = rig.start("rehearse", path, "--evidence", "kept")
    mark = eventually((rig.root / "service.log").read_text)

    command.process.terminate()

    command.wait(130)
    evidence = json.loads((rig.root / "kept" / "evidence.json").read_text())
    assert (evidence["ok"], evidence["results"][0]["marks"]) == (False, [mark])
    eventually(lambda: not rig.processes(), "the end of the rehearsal's processes")


@pytest.mark.parametrize(("match", "found"), [("subject", 1), ({"subject": "Re: {arguments.subject}"}, 0)])
def test_a_lookup_by_content_is_rehearsed_by_its_match(tmp_path, match, found):
    office = Awkward(tmp_path / "mail").set()
    office.add("ann", "hello", age=86_400)

    @tool(settle_within=1)
    def send(subject: str):
        return office.send("ann", subject=subject)

    send.lookup(match=match)(lambda subject: office.search("ann"))
    call = places.MarkedCall(places.Place("mail", SimpleNamespace(args={"subject": "hello"}), send, None), tmp_path)
    assert (call.look_up(), call.send().kind, len(call.look_up())) == ([], "receipt", found)
