"""`wrap` with the real Pi and Codex. Run them with real_agents.sh."""

import base64
import shutil

import pytest

from support.real_agents import AgentsModel, Codex, Pi
from support.web_service import WebService
from support.wrapping import answer, killed_at, requests, wrap

pytestmark = pytest.mark.agents

DONE = {"text": "All done."}
PIS_OTHER_APIS = (
    "anthropic-messages",
    "azure-openai-responses",
    "bedrock-converse-stream",
    "google-generative-ai",
    "google-vertex",
    "mistral-conversations",
    "openai-codex-responses",
    "pi-messages",
)
CHATGPT_CLAIMS = b'{"https://api.openai.com/auth": {"chatgpt_account_id": "dummy"}}'


@pytest.fixture
def web():
    with WebService() as service:
        yield service


@pytest.fixture(params=[Pi, Codex])
def agent(request, rig):
    with AgentsModel() as model:
        yield request.param(rig, model)


def plays(agent, *replies):
    """Each request takes the next, whatever its conversation holds."""
    remaining = list(replies)
    agent.model.play = lambda _: remaining.pop(0)


def test_killed_in_a_post_and_wiped_it_goes_on_and_the_service_has_one_effect(rig, agent, web):
    run, web.next_mishaps = wrap(rig, *agent.command("File the ticket.")), ["held"]
    reworded = agent.shell(f'cat draft.txt; curl -sS {web.url}/tickets --json \'{{"title": "Disk is full"}}\'')
    first = agent.shell("echo my-draft > draft.txt; echo wrote-it"), agent.shell(f"curl {web.url}/tickets -d disk")
    plays(agent, *first, reworded, reworded, DONE)
    killed_at(web.gate, rig, run, wipe=[rig.workspace, agent.home])
    agent.set_up()

    assert "may have happened" in rig.cli(*run, status=3).err
    assert all(text in agent.model.heard() for text in ("wrote-it", "You were interrupted", "outcome unknown"))
    assert agent.model.heard().count("File the ticket.") == 1
    assert (rig.workspace / "draft.txt").read_text() == "my-draft\n"
    answer(rig, "resolve", "--as", "happened")

    assert "All done." in rig.cli(*run).out
    assert all(text in agent.model.results()[-1] for text in ("my-draft", "HAPPENED"))
    assert [each.body for each in web.writes] == [b"disk"]
    task = rig.show()
    assert (task["status"], task["answer"], requests(rig)) == ("completed", "All done.", [("op-2", "confirmed")])
    assert agent.settings.read_text() == agent.settings_text()
    assert (rig.cli(*run).out, len(agent.model.requests)) == ("All done.\n", 5)


def test_a_reply_that_the_model_missed_is_told_and_a_further_write_names_it(rig, agent, web):
    run, post = wrap(rig, *agent.command("File two tickets.")), f"curl -sS {web.url}/tickets -d"
    again = [agent.shell(f"{post} uno"), agent.shell(f'repeat_of="op-2"; {post} two'), agent.shell(f"{post} three")]
    plays(agent, agent.shell(f"{post} one && curl {web.url}/held"), *again, DONE)
    killed_at(web.gate, rig, run)

    rig.cli(*run)
    assert "receipt 1" in agent.model.heard(1)
    assert [each.body for each in web.writes] == [b"one", b"two", b"three"]
    assert len(agent.conversations()) == 1


def test_a_result_survives_a_kill_while_the_model_thinks(rig, agent):
    run, gate = wrap(rig, *agent.command("Count.")), agent.model.hold(2)
    plays(agent, agent.shell("echo 1 >> count; echo counted-$((6*7))", "echo beside-$((6*8))"), DONE, DONE)
    killed_at(gate, rig, run, wipe=[rig.workspace, agent.home])
    agent.set_up()

    rig.cli(*run)
    assert all(text in agent.model.heard() for text in ("counted-42", "beside-48"))
    assert (rig.workspace / "count").read_text() == "1\n"


def test_a_second_message_continues_the_conversation(rig, agent):
    run = wrap(rig, *agent.command("Say hello."))
    plays(agent, {"text": "Hello."}, {"text": "Grüezi."})
    rig.cli(*run)
    rig.cli("send", "t", "Now in Zürich's words.")

    rig.cli(*run)
    assert all(text in agent.model.heard() for text in ("Hello.", "Now in Zürich's words."))
    assert "interrupted" not in agent.model.heard().rpartition("Hello.")[2]
    assert rig.show()["answer"] == "Grüezi."


def test_no_login_is_stored_though_the_workspace_holds_the_agents_home(rig, agent):
    rig.workspace, rig.env["OPENAI_API_KEY"] = agent.home, "sk-a-key-that-the-model-prints"
    (agent.settings.parent / "auth.json").write_text("{}")
    run = wrap(rig, *agent.command("Look around."))
    plays(agent, agent.shell("echo note > note.txt; echo sk-a-key-that-the-model-prints"), DONE, DONE)
    rig.cli(*run)
    rig.cli("restore", "t", "--to", rig.root / "restored")
    assert [each.name for each in (rig.root / "restored").rglob("*") if each.is_file()] == ["note.txt"]

    shutil.rmtree(agent.settings.parent / "sessions")
    rig.cli("send", "t", "Go on.")
    rig.cli(*run)
    assert "sk-a-key" not in agent.conversations()[0].read_text()


def without_hooks(rig, agent):
    name, *rest = agent.command("Go.")
    real, stand_in = shutil.which(name), rig.root / name
    # It drops our flags. Codex still lists the hooks when it is asked.
    lists = f'case "$*" in *app-server|*--help) exec {real} "$@";; esac'
    stand_in.write_text(f"#!/bin/sh\n{lists}\nexec {real} {' '.join(rest)}\n")
    stand_in.chmod(0o755)
    return wrap(rig, stand_in, *rest)


def test_an_agent_whose_hooks_do_not_run_is_stopped_before_it_asks_its_model(rig, agent):
    assert "did not run" in rig.cli(*without_hooks(rig, agent), status=1).err
    assert (agent.model.requests, rig.show()["status"]) == ([], "failed")


@pytest.mark.parametrize("agent", [Pi], indirect=True)
@pytest.mark.parametrize("api", PIS_OTHER_APIS)
def test_a_request_to_the_model_is_known_in_each_of_pis_apis(rig, agent, web, api):
    agent.api, agent.model.url = api, web.url
    agent.key = f"a.{base64.b64encode(CHATGPT_CLAIMS).decode()}.b" if api == "openai-codex-responses" else agent.key
    agent.set_up()
    assert "did not run" in rig.cli(*without_hooks(rig, agent), status=1).err
    assert web.received == []


def test_its_model_and_its_service_may_speak_tls(rig, agent):
    rig.env["SSL_CERT_FILE"] = str(roots := rig.root / "roots.pem")
    agent.model.speak_tls(roots)
    agent.set_up()
    with WebService(roots) as web:
        fetch = f"""node -e 'fetch("{web.url}/tickets", {{method: "POST", body: "one"}}).then(() => {{}})'"""
        run = wrap(rig, *agent.command("File the ticket."))
        plays(agent, agent.shell(f"{fetch}; curl {web.url}/held"), agent.shell(f"curl {web.url}/tickets -d uno"), DONE)
        killed_at(web.gate, rig, run, wipe=[rig.workspace])
        assert "All done." in rig.cli(*run).out
    assert ([each.body for each in web.writes], requests(rig)) == ([b"one"], [("op-2", "confirmed")])
    assert [each["reached"]["connections"] for each in rig.show()["operations"] if each["tool"] == "shell"] == [[], []]


@pytest.mark.parametrize("reply", [{"refusal": "I cannot help."}, {}, {"text": "Half", "cut": True}], ids=str)
def test_a_reply_that_is_no_answer_completes_no_task(rig, agent, reply):
    run = wrap(rig, *agent.command("Go."))
    plays(agent, {"text": "I will look.", **agent.shell("true")}, reply, DONE)
    rig.cli(*run, status=1)
    assert rig.show()["status"] == "failed"
    rig.cli(*run)
    assert rig.show()["answer"] == "All done."


@pytest.mark.parametrize("agent", [Codex], indirect=True)
def test_codex_with_its_hooks_off_is_not_started(rig, agent):
    agent.settings.write_text("features.hooks = false\n" + agent.settings_text())
    assert "did not load our hooks" in rig.cli(*wrap(rig, *agent.command("Go.")), status=1).err
    assert agent.model.requests == []


@pytest.mark.parametrize("agent", [Codex], indirect=True)
def test_codex_in_its_own_sandbox_with_settings_and_a_websocket(rig, agent, web):
    agent.settings.write_text(agent.settings_text() + "supports_websockets = true\n")
    flags = "--sandbox", "workspace-write", "-c", "sandbox_workspace_write.network_access=true"
    plays(agent, agent.shell(f"echo a > a.txt; curl -sS {web.url}/tickets -d one"), DONE)
    rig.cli(*wrap(rig, *agent.command("Go.", *flags)))
    assert "receipt 1" in agent.model.heard()
    assert requests(rig) == [("op-2", "confirmed")]
    assert rig.show()["operations"][0]["reached"]["connections"] == []


def test_one_that_is_told_to_end_in_a_call_repeats_no_write(rig, agent, web):
    run, post = wrap(rig, *agent.command("File the ticket.")), f"curl -sS {web.url}/tickets -d"
    plays(agent, agent.shell(f"{post} one >/dev/null; curl {web.url}/held"), agent.shell(f"{post} uno"), DONE)
    job = rig.start(*run)
    web.gate.reached()
    job.process.terminate()
    job.wait(143 if isinstance(agent, Pi) else 1)
    assert rig.show()["status"] == "waiting"
    rig.cli(*run)
    assert [each.body for each in web.writes] == [b"one"]


def test_repeat_of_excuses_no_other_call(rig, agent, web):
    run, post = wrap(rig, *agent.command("File the ticket.")), f"curl -sS {web.url}/tickets -d"
    beside = agent.shell(f"until test -e begun; do sleep 0.05; done; {post} uno", 'repeat_of="op-2"; touch begun')
    mentioned = agent.shell(f"echo 'no repeat_of=op-2 is meant'; {post} eins")
    plays(agent, agent.shell(f"{post} one; curl {web.url}/held"), beside, mentioned, DONE)
    killed_at(web.gate, rig, run)
    rig.cli(*run)
    assert [each.body for each in web.writes] == [b"one"]


def test_an_error_of_its_model_fails_the_task_and_it_goes_on(rig, agent, web):
    run = wrap(rig, *agent.command("Go.", *(["--mode", "json"] if isinstance(agent, Pi) else ["--json"])))
    post, agent.model.faults = f"curl -sS {web.url}/tickets -d", [None, (400, "no credit")]
    plays(agent, agent.shell(f"{post} one"), agent.shell(f"{post} uno"), DONE)
    rig.cli(*run, status=1)
    assert rig.show()["status"] == "failed"
    rig.cli(*run)
    assert (rig.show()["answer"], len(web.writes)) == ("All done.", 1)


def test_a_prompt_on_stdin_need_not_come_again(rig, agent):
    run = wrap(rig, *agent.command("")[:-1])
    plays(agent, DONE, DONE)
    rig.cli(*run, prefix=["sh", "-c", 'echo Piped words. | "$@"', "sh"])
    rig.cli("send", "t", "More words.")
    rig.cli(*run)
    assert [agent.model.heard().count(text) for text in ("Piped words.", "More words.")] == [1, 1]


@pytest.mark.parametrize("agent", [Pi], indirect=True)
def test_each_of_several_prompts_is_given_once(rig, agent):
    run = wrap(rig, *agent.command("First words."), "Second words.", "Third words.")
    plays(agent, *[DONE] * 4)
    killed_at(agent.model.hold(2), rig, run)
    rig.cli(*run)
    said = "First words.", "Second words.", "Third words.", "[deadreckon]"
    assert [agent.model.heard().count(text) for text in said] == [1, 1, 1, 1]


def test_a_call_that_is_cut_off_after_its_write_is_not_made_again(rig, agent, web):
    post = f"curl -sS {web.url}/tickets -d"
    slow = agent.shell(f"{post} one && timeout 0.1 sleep 9")
    if isinstance(agent, Pi):
        slow = {"calls": [{"tool": "bash", "args": {"command": f"{post} one && sleep 600", "timeout": 5}}]}
    plays(agent, slow, agent.shell(f"{post} uno"), DONE)
    rig.cli(*wrap(rig, *agent.command("File the ticket.")))
    assert [each.body for each in web.writes] == [b"one"]


def test_a_call_that_only_fails_may_be_followed_by_another_write(rig, agent, web):
    post = f"curl -sS {web.url}/tickets -d"
    plays(agent, agent.shell(f"{post} one; echo timed out; exit 1"), agent.shell(f"{post} two"), DONE)
    rig.cli(*wrap(rig, *agent.command("File two tickets.")))
    assert [each.body for each in web.writes] == [b"one", b"two"]


def test_a_secrets_mask_is_not_written_over_it(rig, agent):
    rig.env["OPENAI_API_KEY"] = key = "sk-a-key-that-lies-in-a-file"
    (rig.workspace / ".env").write_text(key)
    plays(agent, agent.shell("echo '[secret OPENAI_API_KEY]' > .env"), DONE)
    rig.cli(*wrap(rig, *agent.command("Tidy up.")))
    assert ((rig.workspace / ".env").read_text(), "only stands for a secret" in agent.model.heard()) == (key, True)


def test_a_write_goes_once_it_is_approved(rig, agent, web):
    (rig.root / "deadreckon.toml").write_text('[hosts.localhost]\napproval = ["POST /charges"]\n')
    run, charge = wrap(rig, *agent.command("Charge it.")), agent.shell(f"curl -sS {web.url}/charges -d 5")
    plays(agent, charge, charge, DONE)
    rig.cli(*run, status=3)
    assert web.writes == []
    answer(rig, "approve")
    rig.cli(*run)
    assert ("is approved" in agent.model.heard(), len(web.writes)) == (True, 1)


def test_an_agent_that_begins_anew_in_place_of_its_conversation_is_stopped(rig, agent):
    name, *rest = agent.command("Go.")
    real, stand_in = shutil.which(name), rig.root / name
    # It drops the words that name the conversation.
    forgets = (
        'for w; do shift; case $w in --session|*.jsonl|resume|????????-*-*-*-*) ;; *) set -- "$@" "$w";; esac; done'
    )
    stand_in.write_text(f'#!/bin/sh\n{forgets}\nexec {real} "$@"\n')
    stand_in.chmod(0o755)
    plays(agent, DONE)
    rig.cli(*(run := wrap(rig, stand_in, *rest)))
    rig.cli("send", "t", "And more.")
    assert "began a new conversation" in rig.cli(*run, status=1).err
    assert len(agent.model.requests) == 1
