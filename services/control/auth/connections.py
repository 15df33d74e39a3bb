"""Lets outside clients connect to NATS with their tokens, and cuts them off when those lapse.

The server asks by its auth callout, and takes a signed JWT for an answer.
"""

import base64
from collections.abc import AsyncIterator, Callable
from typing import Any

import anyio
import msgspec
from anyio.abc import TaskStatus

from deadreckon.bus.ports import Message
from deadreckon.concurrency.groups import task_group
from deadreckon.errors import Refused, Unauthenticated, Unavailable
from deadreckon.host import nats_accounts
from deadreckon.runtime.context import Context
from deadreckon.schemas import subjects
from deadreckon.services.control.auth.admission import sees_all
from deadreckon.services.control.auth.own_tasks import OwnTasks
from deadreckon.services.control.auth.tokens import Tokens

_REPORT_SECONDS = 0.3
_ROUND_SECONDS = 30.0


def _base64(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")


class ConnectionAuth:
    def __init__(self, context: Context, tokens: Tokens, is_ours: Callable[[str], bool]) -> None:
        self._own_tasks = OwnTasks(context, tokens, is_ours)
        self._context, self._tokens = context, tokens
        self._issuer = context.home.keys / nats_accounts.ISSUER_FILE
        self.turned_away = 0

    async def keep(self, *, task_status: TaskStatus[None]) -> None:
        if not self._issuer.exists():  # the server is not set up to ask us
            return task_status.started()
        async with self._context.bus.subscribe(subjects.AUTH_CALLOUT, "control") as requests, task_group() as group:
            await group.start(self._own_tasks.serve)
            group.start_soon(self._answer, requests)
            task_status.started()
            while True:
                await anyio.sleep(_ROUND_SECONDS)
                await self.cut_off_lapsed()

    async def _answer(self, requests: AsyncIterator[Message]) -> None:
        async for request in requests:
            if not request.reply.startswith(subjects.AUTH_REPLY_PREFIX):
                continue
            asked = msgspec.json.decode(base64.urlsafe_b64decode(request.data.split(b".")[1] + b"=="))["nats"]
            user, verdict = asked["user_nkey"], {"type": "authorization_response"}
            try:
                token = self._tokens.check(asked["connect_opts"].get("auth_token", ""), self._context.machine.now())
                account = nats_accounts.CLIENTS if sees_all(token.roles) else nats_accounts.OWNERS
                publish, subscribe = nats_accounts.permissions(token.id, nats_accounts.client_rights(token.id, account))
                self._own_tasks.forget_tokens()
                rights = {"type": "user", "pub": publish, "sub": subscribe, "subs": -1, "data": -1, "payload": -1}
                rights["resp"] = {"max": 1}  # it may answer a heartbeat
                verdict["jwt"] = self._signed(user, account, rights, name=token.id).decode()
            except (Unauthenticated, Refused, OSError, msgspec.DecodeError) as error:
                verdict["error"], self.turned_away = str(error), self.turned_away + 1
            await self._context.bus.publish(request.reply, self._signed(user, asked["server_id"]["id"], verdict))

    def _signed(self, subject: str, audience: str, details: dict[str, Any], **more: str) -> bytes:
        import nkeys

        seed = self._issuer.read_bytes().strip()
        claims = {"iss": nats_accounts.public_key(seed), "sub": subject, "aud": audience, **more}
        parts = {"typ": "JWT", "alg": "ed25519-nkey"}, claims | {"nats": details | {"version": 2}}
        signed = b".".join(_base64(msgspec.json.encode(part)) for part in parts)
        return signed + b"." + _base64(nkeys.from_seed(seed).sign(signed))

    async def cut_off_lapsed(self) -> None:
        """Commands are refused from the moment that a token lapses. This ends its subscriptions."""
        ids = self._tokens.lapsed_ids(self._context.machine.now())
        self._own_tasks.forget_tokens()
        if ids and self._issuer.exists():
            for account in (nats_accounts.CLIENTS, nats_accounts.OWNERS):
                await self._cut_off(account, ids)

    async def _cut_off(self, account: str, ids: set[str]) -> None:
        bus, question = self._context.bus, msgspec.json.encode({"auth": True, "acc": account, "limit": 2000})
        try:
            for reply in await bus.poll(subjects.CONNECTION_REPORT, question, _REPORT_SECONDS):
                report = msgspec.json.decode(reply.data)
                for connection in (report.get("data") or {}).get("connections") or ():
                    if connection.get("authorized_user") in ids:
                        order = msgspec.json.encode({"cid": connection["cid"]})
                        await bus.request(subjects.kick(report["server"]["id"]), order, 2)
        except Unavailable:
            return  # the next round does it
