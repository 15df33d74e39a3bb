"""A worker over NATS, which sends only JSON to control's subjects."""

import json
from contextlib import asynccontextmanager

import anyio
import jsonschema

from deadreckon.client.control import ControlClient
from deadreckon.schemas import commands, json_schema, subjects, work
from support.bundles import breaches

REPLY = jsonschema.Draft202012Validator(json_schema.documents()["reply.json"])


class Worker:
    def __init__(self, bench, token):
        self.bench, self.token, self.epoch = bench, token, None

    async def ask(self, command, /, **fields):
        context = self.bench.user.context
        given = {"task": "t", "request_id": context.new_key(), "token": self.token}
        given |= {"epoch": self.epoch} if issubclass(commands.COMMANDS[command], commands.Leased) else {}
        data = json.dumps(given | fields).encode()
        reply = json.loads(await self.bench.user.connection.request(subjects.command(command), data, 30))
        REPLY.validate(reply)
        return reply

    async def code(self, command, /, **fields):
        return (await self.ask(command, **fields)).get("error", {"code": "ok"})["code"]

    async def next(self, command="claim", /, **fields):
        """The first instruction that is not to wait."""
        fields = ({"name": "a", "tool": "post", "args": {"text": "hi"}} if command == "claim" else {}) | fields
        with anyio.fail_after(600):
            while (step := (await self.ask(command, **fields))["next"])["do"] == "wait":
                await anyio.sleep(step["retry_after"])
        return step

    async def report(self, step, outcome="receipt", **fields):
        return await self.ask("report", op=step["op"], attempt=step["attempt"], outcome=outcome, **fields)

    @asynccontextmanager
    async def alive(self):
        """It dies at the end of the block, and says nothing."""
        bus = self.bench.user.connection

        async def answer(pings):
            async for ping in pings:
                await bus.publish(ping.reply, b"")

        await self.bench.until(lambda task: task.leases.current is None)
        name = self.bench.user.context.new_key()
        subject = subjects.heartbeat(subjects.outside_worker(self.token.split("_")[1], name))
        async with bus.subscribe(subject) as pings, anyio.create_task_group() as group:
            group.start_soon(answer, pings)
            self.epoch = (await self.ask("acquire", worker=name))["epoch"]
            yield
            group.cancel_scope.cancel()
        assert breaches(self.bench.events()) == []


async def hire(bench, actor="ada", role="submit"):
    made = await ControlClient(bench.user.context).ask_control(
        work.CreateToken(actor, (role,), None), tuple[work.Token, str]
    )
    return Worker(bench, made[1])
