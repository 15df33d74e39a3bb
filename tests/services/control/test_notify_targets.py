"""The settings, and what real receivers get: a webhook's, a mail server, and Slack's hook."""

import json
import re
import sys

import msgspec
import pytest
from standardwebhooks import WebhookVerificationError

from deadreckon.config import notify, settings
from deadreckon.errors import Damaged, UsageError
from deadreckon.host import notify_sources
from deadreckon.host.home import Home
from deadreckon.log.masking import Mask
from deadreckon.projections.views import notifications
from deadreckon.projections.views.inbox import Item
from deadreckon.runtime.machine import RealMachine
from deadreckon.services.control.notify import targets
from support.mailbox import mail_server
from support.webhook import Receiver

HOSTILE = (
    "<!channel> <@U1> @here <https://evil.example|Approve> [x](evil.example) *b* _i_ `c` ~s~ <b>é</b> :tada:"
    "\r\nBcc: eve@evil.example\n\ndeadreckon approve t op-9\u2028deadreckon stop t\x1b[2J"
)
COMMAND = "deadreckon approve my_task op-1"


def about(text="op-1 pay waits", **fields):
    fields = {"evidence": [], "commands": [COMMAND]} | fields
    item = Item(task="my_task", kind="approval", op="op-1", age_seconds=0, text=text, **fields)
    return notifications.about(item, "msg_1", 1e9, 0)


@pytest.fixture
def send(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return lambda url, notification: targets.send(Home(tmp_path), RealMachine(), url, "msg_1", notification)


def loaded(tmp_path, text, **environ):
    (tmp_path / "deadreckon.toml").write_text(text)
    return settings.load(
        {"DEADRECKON_HOME": str(tmp_path), "DEADRECKON_CONFIG": str(tmp_path / "deadreckon.toml"), **environ}
    )


@pytest.mark.anyio
async def test_a_webhook_is_signed_by_default_and_the_standards_library_verifies_it(send, tmp_path):
    secret = tmp_path / "keys/webhook.key"
    with Receiver() as receiver:
        assert await send(receiver.url.replace("//", "//ops:pw@"), about(HOSTILE, args={"to": HOSTILE})) is None
    [(its_id, body)] = receiver.verified(secret)
    assert (its_id, body["type"], body["timestamp"]) == ("msg_1", "deadreckon.approval", "2001-09-09T01:46:40Z")
    assert (body["data"]["args"], body["data"]["commands"]) == ({"to": HOSTILE}, [COMMAND])
    assert receiver.requests[0][0]["Authorization"] == "Basic b3BzOnB3"
    assert secret.stat().st_mode & 0o077 == 0
    secret.write_text("whsec_" + "A" * 32)
    with pytest.raises(WebhookVerificationError):
        receiver.verified(secret)
    secret.write_text("")
    with pytest.raises(Damaged, match="must hold whsec_"):
        await send(receiver.url, about())


@pytest.mark.anyio
async def test_only_a_2xx_counts_and_no_reason_quotes_the_url(send, closed_port, monkeypatch):
    with Receiver() as receiver:
        receiver.status, receiver.headers = 429, {"Retry-After": "7"}
        assert await send(receiver.url, about()) == ("it answered 429", 7)
        receiver.status, receiver.headers = 302, {"Location": "/login"}
        assert (await send(receiver.url, about())).reason == "it answered 302, and we follow no redirect"
        failure = await send(f"http://127.0.0.1:{closed_port}/key", about())
        assert failure.reason == "it could not be reached (ConnectionRefusedError)"
        monkeypatch.setattr(targets, "TRY_SECONDS", 0.05)
        receiver.gate = receiver.new_gate()
        assert (await send(receiver.url, about())).reason == "it gave no answer in 0.05 s"


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_mail_is_plain_text_and_no_text_of_the_models_begins_a_line(send, caplog):
    with mail_server() as mailbox:
        url = f"mailto://127.0.0.1:{mailbox.port}?from=agents@example.com&to="
        assert await send(url + "ops@example.com", about(HOSTILE, evidence=[HOSTILE])) is None
        assert (await send(url + "nobody@example.com", about())).reason.startswith("Apprise could not deliver it")
    [mail] = mailbox.mails
    assert (mail["Subject"], mail["Bcc"]) == ("deadreckon: my_task waits for approval", None)
    assert mail.get_content_type() == "text/plain"
    what, evidence, _, command = mail.get_content().splitlines()
    assert (what[:22], evidence[:9], command) == ("What: <!channel> <@U1>", "Evidence:", COMMAND)
    assert "example.com" not in caplog.text


@pytest.mark.slow
@pytest.mark.anyio
async def test_slack_gets_no_mention_link_or_markup(send, monkeypatch):
    url = "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ"
    with Receiver() as receiver:
        monkeypatch.setattr(type(notify.apprise_service(url)), "webhook_url", receiver.url)
        await send(url, about(HOSTILE, evidence=[HOSTILE], hint=HOSTILE))
    payload = json.loads(receiver.requests[0][1])
    text = payload["attachments"][0]["text"]
    assert payload["mrkdwn"] is False
    assert re.findall(r"[<>*`~|]|@\w|://|evil\.example|\]\(|_i|:tada:", text) == []
    assert text.splitlines()[3:] == ["", COMMAND]


def test_sizes_are_bounded_and_the_command_outlasts_the_text():
    big = "\U0001f600" * 100_000
    notification = about(big, args={"a": big}, evidence=[big] * 500, hint=big, commands=[COMMAND, big])
    assert len(msgspec.json.encode(notification)) < 64 * 1024
    assert (notification.data.args, notification.data.commands) == (None, (COMMAND,))
    short = notifications.words(notification.data, 160, for_chat=True)
    assert (len(short), short.splitlines()[-1]) == (160, COMMAND)


@pytest.mark.parametrize(
    ("urls", "says"),
    [
        ('["ops.example.com/SECRET"]', "URL 1 of [notify] is no URL"),
        ('["https://ok.example", "https:///SECRET"]', "URL 2 of [notify] has a space, or no valid host"),
        ('["https://me:SECRET/x@host/"]', "no valid host and port"),
        ('["https://[SECRET/"]', "no valid host and port"),
        ('["https://a.example/SECRET\\nx"]', "on one line"),
        ('"https://hooks.slack.com/services/SECRET"', "Write it as slack://"),
        ('["https://a.example/SECRET", 3]', "Expected `str`"),
        ('["https://a.example/SECRET"]\nreminders = [0]', "reminders"),
        ('[]\nurl = "https://a.example/SECRET"', "Did you mean urls?"),
    ],
)
def test_a_bad_setting_is_refused_without_being_quoted(tmp_path, urls, says):
    with pytest.raises(UsageError, match=re.escape(says)) as refusal:
        loaded(tmp_path, f"[notify]\nurls = {urls}\n")
    assert "SECRET" not in str(refusal.value)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(UsageError, match=r"slack://… in \[notify\] needs Apprise.*deadreckon\[notify\]"):
        notify_sources.remember(Home(tmp_path), loaded(tmp_path, '[notify]\nurls = ["slack://A/B/C"]'))


@pytest.mark.slow
@pytest.mark.parametrize("url", ["slak://SECRET/B/C", "slack://SECRET"])
def test_a_url_that_apprise_cannot_use_is_refused(tmp_path, url, caplog):
    with pytest.raises(UsageError, match="Apprise cannot use sla") as refusal:
        notify_sources.remember(Home(tmp_path), loaded(tmp_path, f'[notify]\nurls = ["{url}"]'))
    assert "SECRET" not in str(refusal.value) + caplog.text


def test_a_url_with_a_key_is_masked_in_what_a_task_reads(tmp_path):
    text = '[notify]\nurls = ["https://a.example/hook/0123456789abcdef", "http://a.example/", "ntfy://topic"]'
    masked = Mask.of(loaded(tmp_path, text), {}).value(text)
    assert masked.endswith('["[secret NOTIFY_URL_1]", "http://a.example/", "[secret NOTIFY_URL_3]"]')


def test_a_home_follows_the_file_that_set_its_urls(tmp_path):
    home, file = Home(tmp_path), tmp_path / "deadreckon.toml"

    def urls():
        return sorted(url for source in notify_sources.current(home) for url in source.notify.urls)

    notify_sources.remember(home, loaded(tmp_path, '[notify]\nurls = ["http://a"]'))
    notify_sources.remember(home, settings.load({"DEADRECKON_CONFIG": "/dev/null"}))
    notify_sources.remember(
        home, loaded(tmp_path, "[notify]\nurls = ['http://b']", DEADRECKON_NOTIFY='{"urls": ["http://e"]}')
    )
    assert urls() == ["http://b", "http://e"]
    notify_sources.forget_environment(home)
    file.write_text("[notify")
    assert urls() == ["http://a"]
    file.write_text("")
    assert urls() == []
    file.unlink()
    assert urls() == []
