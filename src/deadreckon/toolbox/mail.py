"""Mail over SMTP. It has no key and no lookup, and cannot be taken back."""

import smtplib
import ssl
from collections.abc import Sequence
from contextlib import closing
from email.errors import MessageError
from email.headerregistry import Address
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate, parseaddr
from fnmatch import fnmatchcase
from typing import Any, Literal

from deadreckon.errors import ToolError
from deadreckon.tools.definition import Call, Rejected, Tool, tool

_TIMEOUT_SECONDS = 60
_KEY_HEADER = "X-Deadreckon-Key"


def _refusal(code: int, text: bytes | str) -> Rejected:
    words = text.decode(errors="replace") if isinstance(text, bytes) else text
    return Rejected(f"the mail server refused it: {code} {words}", retry_after=0 if 400 <= code < 500 else None)


def _compose(
    call: Call, sender: str, allow_recipients: Sequence[str], to: list[str], subject: str, body: str
) -> EmailMessage:
    message = EmailMessage(SMTP.clone(cte_type="7bit"))
    try:
        addresses = [Address(addr_spec=recipient) for recipient in to]
        message["From"], message["To"], message["Subject"] = sender, addresses, subject
    except (ValueError, LookupError, MessageError) as error:
        raise Rejected(f"a recipient or the subject is not valid: {error}") from error
    allowed = [any(fnmatchcase(r.lower(), pattern.lower()) for pattern in allow_recipients) for r in to]
    if not to or not all(allowed) or [address.addr_spec for address in addresses] != to or not "".join(to).isascii():
        raise Rejected(f"name one or more plain addresses that match: {', '.join(allow_recipients)}")
    message["Date"] = formatdate()
    message["Message-ID"] = f"<{call.key}@{parseaddr(sender)[1].rpartition('@')[2]}>"
    message[_KEY_HEADER] = call.key  # for a person to search by; Amazon SES replaces the Message-ID
    message.set_content(body)
    return message


def send_mail(
    host: str,
    sender: str,
    allow_recipients: Sequence[str],
    *,
    port: int = 587,
    security: Literal["starttls", "tls", "none"] = "starttls",
    login: tuple[str, str] | None = None,
    approval: bool = False,
    name: str = "send_mail",
) -> Tool[..., Any]:
    """`allow_recipients` holds globs, such as "*@example.com"."""
    if isinstance(allow_recipients, str) or security not in ("starttls", "tls", "none"):
        raise ToolError(f'{name}: allow_recipients must be a list, and security "starttls", "tls" or "none"')
    sender_address = parseaddr(sender)[1]

    def connect() -> smtplib.SMTP:
        if security == "tls":
            return smtplib.SMTP_SSL(host, port, timeout=_TIMEOUT_SECONDS, context=ssl.create_default_context())
        return smtplib.SMTP(host, port, timeout=_TIMEOUT_SECONDS)

    def greet(server: smtplib.SMTP, to: list[str]) -> None:
        if security == "starttls":
            server.starttls(context=ssl.create_default_context())
        server.ehlo_or_helo_if_needed()
        if login is not None:
            server.login(*login)
        # All or none: a mail that reached only some could be called neither sent nor failed.
        for code, text in (server.mail(sender_address), *map(server.rcpt, to)):
            if code not in (250, 251):
                raise _refusal(code, text)

    @tool(effect="external", approval=approval, name=name, description="Send a plain-text mail. It cannot be undone.")
    def send(call: Call, to: list[str], subject: str, body: str) -> dict[str, str]:
        message, sending = _compose(call, sender, allow_recipients, to, subject, body), False
        try:
            with closing(connect()) as server:
                greet(server, to)
                content = message.as_bytes()
                sending = True  # the doubt lies between the final dot and the server's 250
                code, text = server.data(content)
        except (OSError, UnicodeError) as error:  # SMTP takes only ASCII for the sender and the login
            if sending and not isinstance(error, smtplib.SMTPDataError):
                raise
            if isinstance(error, smtplib.SMTPResponseException):
                raise _refusal(error.smtp_code, error.smtp_error) from error
            passing = not isinstance(error, ssl.SSLError | smtplib.SMTPNotSupportedError | UnicodeError)
            raise Rejected(f"nothing was sent through {host}: {error}", retry_after=0 if passing else None) from error
        if 400 <= code < 600:
            raise _refusal(code, text)
        if code != 250:
            raise smtplib.SMTPResponseException(code, text)
        return {"message_id": message["Message-ID"], "server": text.decode(errors="replace")}

    return send.declare(
        resource=f"smtp://{host}:{port}",
        permits=f"send mail as {sender_address} to {', '.join(allow_recipients)}",
        revoked_by=f"the administrator of {host}" + (f", by disabling the login {login[0]}" if login else ""),
        activity_log=f"the log of {host}, where each Message-ID holds the operation's key",
        reversible=False,
    )
