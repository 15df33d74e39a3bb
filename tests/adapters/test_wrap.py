"""`wrap` with commands that start anew."""

import json
import os
import pty
import re
import signal
import subprocess
import sys

import httpx2
import pytest

from support.console import start_console
from support.rig import eventually
from support.web_service import WebService
from support.wrapping import answer, killed_at, requests, wrap

slow = pytest.mark.slow

SHELL = """
set -e
echo started >> starts
curl -sSi $URL/tickets -d '{"title": "one"}' | grep -i 'receipt\\|^HTTP\\|^server'
echo "its draft" > draft.txt
curl -sS $URL/tickets -d '{"title": "two"}'
curl -sS $URL/comments -d closing
"""
NODE = """
const fs = require("fs"), http = require("http"), proxy = new URL(process.env.http_proxy);
const post = (path, body) => new Promise((done, fail) =>
  http.request({ host: proxy.hostname, port: proxy.port, path: process.env.URL + path, method: "POST" },
    (reply) => reply.toArray().then((parts) => done(parts.join("")))).on("error", fail).end(body));
// Only since Node 24 does it find a proxy by itself.
const send = parseInt(process.versions.node) < 24 ? post :
  async (path, body) => (await fetch(process.env.URL + path, { method: "POST", body })).text();
(async () => {
  fs.appendFileSync("starts", "started\\n");
  console.log(await send("/tickets", '{"title": "one"}'));
  fs.writeFileSync("draft.txt", "its draft\\n");
  process.stdout.write(await send("/tickets", '{"title": "two"}'));
  process.stdout.write(await send("/comments", "closing"));
})();
"""


@pytest.fixture
def web(rig):
    with WebService() as service:
        rig.env["URL"] = service.url
        yield service


def script(rig, text):
    (rig.workspace / "job.sh").write_text(text)
    return wrap(rig, "sh", "job.sh")


def bodies(web):
    return [each.body.decode() for each in web.writes]


@pytest.mark.parametrize("program", ["sh", pytest.param("node", marks=slow)])
def test_killed_in_a_post_and_wiped_it_repeats_no_write(rig, web, program):
    (rig.workspace / "job").write_text(SHELL if program == "sh" else NODE)
    run, web.next_mishaps = wrap(rig, program, "job"), ["", "held"]
    killed_at(web.gate, rig, run, wipe=[rig.workspace])

    held = rig.cli(*run, status=3)
    assert "receipt 1" in held.out
    assert "deadreckon:" not in held.out
    assert (rig.workspace / "draft.txt").read_text() == "its draft\n"
    answer(rig, "resolve", "--as", "happened", "--receipt", '{"id": 2}')

    assert rig.cli(*run).out.endswith('receipt 1\n{"id": 2}receipt 3')
    assert "already finished" in rig.cli(*run).err
    assert bodies(web) == ['{"title": "one"}', '{"title": "two"}', "closing"]
    assert (rig.workspace / "starts").read_text() == "started\n" * 3
    assert rig.show()["status"] == "completed"


@slow
def test_such_a_task_is_like_any_other_and_no_view_has_a_reply(rig, web):
    run = script(rig, SHELL + "test -e ready")
    first = rig.cli(*run, status=1).out
    assert (rig.show()["status"], rig.show()["reason"]) == ("failed", "its command exited with 1")
    (rig.workspace / "ready").touch()
    assert rig.cli(*run).out == first  # with its status and its headers
    assert len(web.writes) == 3

    bundle = rig.root / "t.audit"
    rig.cli("audit", "export", "t", "-o", bundle)
    commands = ("show", "t"), ("events", "t"), ("report", "t"), ("inventory", "t"), ("audit", "verify", bundle)
    shown = [rig.cli(*each).out for each in commands]
    assert all("/tickets" in text or "localhost" in text for text in shown)
    assert "answered from the ledger" in shown[1]
    assert "receipt 1" not in "".join(shown) + bundle.read_text(errors="replace")
    assert "added   draft.txt" in rig.cli("diff", "t").out
    assert rig.sql("SELECT count(*) AS n FROM operations WHERE tool = 'http.write'") == [{"n": 3}]
    rig.cli("replay", "t")
    assert "program's own" in rig.cli("rewind", "t", "--to", "3", status=1).err


@slow
def test_the_console_shows_such_a_task_and_settles_its_write(rig, web):
    run, web.next_mishaps = script(rig, SHELL), ["", "held"]
    killed_at(web.gate, rig, run)
    rig.cli(*run, status=3)
    origin, _, token = start_console(rig)[1].partition("#token=")
    with httpx2.Client(base_url=f"{origin}api", headers={"authorization": f"Bearer {token}"}, timeout=None) as console:

        def page(path):
            return console.get(path).raise_for_status()

        assert "job.sh" in page("tasks/t").text
        assert all("/tickets" in page(f"tasks/t/{part}").text for part in ("timeline", "ledger", "report"))
        assert "receipt 1" not in "".join(page(f"tasks/t/{part}").text for part in ("transcript", "ledger", "files"))
        (question,) = [each for each in page("inbox").json()["rows"] if each["op"]]
        decision = {"op": question["op"], "verdict": "happened", "note": "checked"}
        console.post("tasks/t/resolve", json=decision).raise_for_status()
    rig.cli(*run)
    assert bodies(web) == ['{"title": "one"}', '{"title": "two"}', "closing"]


@slow
@pytest.mark.parametrize(("verdict", "effects"), [("deny", 3), ("approve", 5)])
def test_a_body_that_differs_is_put_to_a_person_once(rig, web, verdict, effects):
    posts = "for n in 1 2; do curl -sS $URL/log -d $n-$$; done"
    run = script(rig, f"{posts}; test -e ready && curl -sS $URL/log -d 3-$$")
    rig.cli(*run, status=1)
    (rig.workspace / "ready").touch()
    assert "differs from op-2" in rig.cli(*run, status=3).err
    assert "starts anew" not in rig.cli(*run, status=3).err
    assert len(web.writes) == 2

    answer(rig, verdict)
    assert rig.cli(*run).out == "".join(f"receipt {n}" for n in range(effects - 2, effects + 1))
    assert (len(web.writes), rig.show()["inbox"]) == (effects, [])


@slow
def test_a_write_that_needs_approval_ends_the_command_until_it_has_it(rig, web):
    (rig.root / "deadreckon.toml").write_text('[hosts.localhost]\napproval = ["POST /comments"]\n')
    run = script(rig, SHELL + "touch after")
    rig.cli(*run, status=3)
    assert not (rig.workspace / "after").exists()
    answer(rig, "approve")
    rig.cli(*run)
    assert len(web.writes) == 3


@slow
def test_the_retry_of_a_client_that_gave_up_gets_the_reply(rig, web):
    web.next_mishaps = ["held"]
    job = rig.start(*script(rig, "curl -m 0.5 $URL/tickets -d one; echo gave-up; curl -sS $URL/tickets -d one"))
    job.says("gave-up")
    web.gate.open()
    assert (job.wait().out, bodies(web)) == ("gave-up\nreceipt 1", ["one"])


@slow
def test_a_reply_that_could_not_be_kept_is_not_made_up(rig, web):
    run = script(rig, "curl -sS $URL/large?mb=2 -d one -o large.bin && test -e ready")
    rig.cli(*run, status=1)
    assert "could not be kept whole" in rig.cli(*run, status=3).err
    answer(rig, "deny")
    assert "transfer closed" in rig.cli(*run, status=18).err
    assert len(web.writes) == 1


@slow
def test_requests_to_a_model_and_for_a_token_are_reads(rig, web):
    prompt = """curl -sS $URL/v1/messages --json '{"model": "m", "messages": []}'"""
    text = """curl -sS $URL/v1/messages --json '{"to": "+41", "text": "hi"}'"""
    run = script(rig, f"curl -sS $URL/oauth/token -d grant_type=client_credentials; {prompt}; {text}; test -e ready")
    rig.cli(*run, status=1)
    (rig.workspace / "ready").touch()
    assert rig.cli(*run).out == "receipt 4receipt 5receipt 3"
    assert requests(rig) == [("op-2", "confirmed")]


@slow
@pytest.mark.parametrize(("verdict", "effects"), [("happened", 1), ("not-happened", 2)])
def test_a_cut_off_run_that_had_a_plain_connection_is_not_started_again_unasked(rig, web, verdict, effects):
    run, web.next_mishaps = script(rig, "curl -sS --noproxy '*' $URL/tickets -d one"), ["held"]
    killed_at(web.gate, rig, run)
    assert "starts from its top" in rig.cli(*run, status=3).err
    answer(rig, "resolve", "--as", verdict)
    rig.cli(*run)
    assert (len(web.writes), rig.show()["status"]) == (effects, "completed")


@slow
def test_what_a_dead_wrap_had_started_is_ended(rig, web):
    run = script(rig, "test -e once && exit; touch once; setsid sleep 601 & env -i sleep 602 & echo up; wait")
    first = rig.start(*run).says("up")
    eventually(lambda: rig.running("sleep", "601"))
    first.kill()
    eventually(lambda: subprocess.run(["pgrep", "-fx", "sleep 60[12]"], capture_output=True).returncode == 1)
    rig.cli(*run)


@slow
def test_signals_and_the_exit_status_pass_through(rig):
    run = script(rig, "trap 'echo usr1' USR1; trap 'exit 7' TERM; echo up; while :; do sleep 0.05; done")
    job = rig.start(*run).says("up")
    job.process.send_signal(signal.SIGUSR1)
    job.says("usr1").process.terminate()
    job.wait(7)

    job = rig.start(*wrap(rig, "sh", "-c", "echo up; exec sleep 600", id="u")).says("up")
    job.process.terminate()
    job.wait(128 + signal.SIGTERM)
    assert rig.show("u")["status"] == "waiting"


# With a handler, Python misses a signal that comes just before it begins to read.
TAKES_SIGNALS = """
import sys
from signal import *
pthread_sigmask(SIG_BLOCK, {SIGINT, SIGUSR1})
print("tty", sys.stdout.isatty())
for _ in range(3):
    print(sigwait({SIGINT, SIGUSR1}).name)
print(input()[::-1])
"""


@slow
def test_it_has_the_terminal_and_gets_one_ctrl_c(rig):
    command = [sys.executable, "-m", "deadreckon", *map(str, wrap(rig, sys.executable, "-c", TAKES_SIGNALS))]
    process_id, terminal = pty.fork()
    if process_id == 0:
        os.execve(sys.executable, command, rig.env)

    def read_until(pattern):
        screen = b""
        while not (found := re.search(pattern, screen)):
            screen += os.read(terminal, 1024)
        return found[0]

    read_until(rb"tty True\r\n")
    os.kill(process_id, signal.SIGSTOP)  # or a second Ctrl-C could merge with the first
    os.write(terminal, b"\x03")
    assert read_until(rb"SIG\w+\r") == b"SIGINT\r"
    os.kill(process_id, signal.SIGCONT)
    for _ in range(2):  # the first may overtake a Ctrl-C that is passed on
        os.kill(process_id, signal.SIGUSR1)
        assert read_until(rb"SIG\w+\r") == b"SIGUSR1\r"
    os.write(terminal, b"olleh\n")
    read_until(rb"(?s)hello.*t: completed")
    assert os.waitpid(process_id, 0)[1] == 0
    os.close(terminal)


@slow
def test_a_stop_ends_the_command_and_a_message_lets_it_go_on(rig):
    run = script(rig, "test -e once && exit; touch once; echo up; sleep 600")
    job = rig.start(*run).says("up")
    rig.cli("stop", "t")
    job.wait(1)
    assert "deadreckon send t TEXT" in rig.cli(*run, status=1).err
    rig.cli("send", "t", "go on")
    rig.cli(*run)


@slow
def test_what_cannot_work_is_refused_before_a_task_is_made(rig):
    for command, words in (
        (["./missing.sh"], "no such program in the workspace"),
        (["no-such-program"], "on PATH"),
        (["pi"], "pi -p"),
        (["pi", "-p", "go", "--no-session"], "Drop --no-session"),
        (["codex", "exec", "--cd=/", "go"], "Drop --cd"),
        (["codex", "exec", "-c", "hooks.PreToolUse=[]", "go"], "Put yours in its config.toml"),
    ):
        assert words in rig.cli(*wrap(rig, *command), status=2).err
    assert rig.cli("list", "--json").json == []

    rig.env["OPENAI_API_KEY"] = key = "sk-the-commands-own-key"
    done = rig.cli("wrap", "--json", *wrap(rig, "sh", "-c", "echo $OPENAI_API_KEY", "--token=hunter2hunter2")[1:])
    assert (done.json["status"], key in done.err) == ("completed", True)
    assert "hunter2" not in str(rig.events())
    assert "was started otherwise" in rig.cli(*wrap(rig, "true"), status=2).err


@pytest.mark.matrix
def test_a_form_is_the_same_whatever_its_boundary(rig, web):
    run = script(rig, "curl -sS -F file=@sent.txt $URL/upload; exit 1")
    (rig.workspace / "sent.txt").write_text("one")
    assert rig.cli(*run, status=1).out == rig.cli(*run, status=1).out == "receipt 1"
    (rig.workspace / "sent.txt").write_text("two")
    assert "differs from op-2" in rig.cli(*run, status=3).err
    assert len(web.writes) == 1


@pytest.mark.matrix
def test_a_filter_of_its_output_may_finish(rig):
    rig.cli(*wrap(rig, "bash", "-c", "exec > >(cat >kept; sleep 0.2; mv kept log); echo last words"))
    assert (rig.workspace / "log").read_text() == "last words\n"


@pytest.mark.matrix
def test_a_variable_whose_name_no_shell_takes_reaches_it(rig):
    assert rig.cli(*wrap(rig, "printenv", "INPUT_DRY-RUN"), env={"INPUT_DRY-RUN": "true"}).out == "true\n"


@pytest.mark.matrix
def test_one_that_catches_the_signal_is_cut_off_all_the_same(rig, web):
    run = script(rig, "trap 'exit 1' TERM; curl -sS --noproxy '*' $URL/held -d one & wait")
    job = rig.start(*run)
    web.gate.reached()
    job.process.terminate()
    job.wait(1)
    web.gate.open()
    rig.cli(*run, status=3)
    assert len(web.writes) == 1


@pytest.mark.matrix
def test_the_hint_for_a_scratch_host_works_as_it_is_given(rig, web):
    run, web.next_mishaps = script(rig, "curl -fsS $URL/rows -d one"), ["500"]
    rig.cli(*run, status=22)
    assert "Then run its command again." in rig.cli(*run, status=3).err
    (rig.root / "deadreckon.toml").write_text(f'[hosts."localhost:{web.port}"]\nscratch = true\n')
    assert rig.cli(*run).out == "receipt 2"


@pytest.mark.matrix
def test_a_run_whose_success_is_recorded_is_not_started_again(rig, web):
    run = script(rig, "curl -sS --noproxy '*' $URL/tickets -d one")
    rig.crash("after:operation_confirmed:1", *run)
    rig.cli(*run)
    assert (len(web.writes), rig.show()["status"]) == (1, "completed")
    rig.cli("send", "t", "once more")
    rig.cli(*run)
    assert len(web.writes) == 2


class Listing(WebService):
    def answer(self, call, is_read):
        entries = [json.loads(each.body) | {"id": n} for n, each in enumerate(self.writes, 1)]
        return 200, json.dumps(entries if is_read else entries[-1]).encode(), {"Content-Type": "application/json"}

    def _send_dropped(self, call, body):
        self.received.pop()
        self.gate.hold()


@pytest.mark.matrix
@pytest.mark.parametrize("mishap", ["held", "dropped"])
def test_a_lookup_settles_a_cut_off_write_and_the_same_start_goes_on(rig, mishap):
    with Listing() as web:
        lookup = f'settle_within = 3\nlookup.url = "{web.url}/tickets"\nlookup.match = ["title"]\n'
        (rig.root / "deadreckon.toml").write_text(f'[hosts.localhost.routes."POST /tickets"]\n{lookup}')
        posts = (f"""curl -sS {web.url}/tickets --json '{{"title": "{title}"}}'; echo\n""" for title in "ab")
        run, web.next_mishaps = script(rig, "".join(posts)), [mishap]
        killed_at(web.gate, rig, run, wipe=[rig.workspace])
        eventually(lambda: requests(rig) == [("op-2", "unknown")])
        assert "deadreckon resume" not in rig.cli("report", "t").out
        assert [json.loads(line)["id"] for line in rig.cli(*run).out.splitlines()] == [1, 2]
        assert bodies(web) == ['{"title": "a"}', '{"title": "b"}']


@pytest.mark.matrix
@pytest.mark.parametrize(("then", "status"), [("true", 0), ("curl -sS $URL/other -d {}", 4)])
def test_a_lookup_settles_a_write_whose_reply_was_lost_while_it_ran(rig, then, status):
    with Listing() as web:
        lookup = f'lookup.url = "{web.url}/tickets"\nlookup.match = ["title"]\n'
        (rig.root / "deadreckon.toml").write_text(f'[hosts.localhost.routes."POST /tickets"]\n{lookup}')
        rig.env["URL"], web.next_mishaps = web.url, ["lost"]
        run = script(rig, f"""curl -sS $URL/tickets --json '{{"title": "a"}}'; {then}""")
        rig.cli(*run, status=status)
        assert requests(rig)[0] == ("op-2", "confirmed")
        rig.cli(*run)
        assert bodies(web).count('{"title": "a"}') == 1
