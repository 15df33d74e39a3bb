"""Commands for the bench that start no process, and tell the real bookkeeper what a watch and a gateway would."""

import anyio

from deadreckon.schemas.gateway import Address, Answered, Reaching, Ref, Sending
from deadreckon.services.executor.builtin.commands import Commands

API, FORGE, INDEX, DATABASE = "api.test:443", "forge.test:443", "index.test:443", "localhost:5432"
REPLY = b'{"token": "s3cr3t-\xff-token"}\n'
MAIN = Ref("refs/heads/main", "a" * 40, "b" * 40)


async def _step(take, verb, subject="", answer="201"):
    if verb == "hang":
        await anyio.sleep_forever()
    if verb in ("read", "connect"):
        return await take(Reaching(Address(subject), "read" if verb == "read" else "connection"))
    if verb == "push":
        passage = await take(Sending(Address(FORGE), "https", "POST", "/r.git/git-receive-pack", "", 300, refs=(MAIN,)))
    else:
        passage = await take(Sending(Address(API), "https", "POST", subject, subject, 12))
    if passage.refusal is None and answer == "unsent":
        await take(Answered(passage.op, passage.attempt, problem="no connection", sent=False))
    elif passage.refusal is None and answer != "open":
        status = 201 if answer == "missed" else int(answer)
        await take(Answered(passage.op, passage.attempt, status, REPLY, missed=answer == "missed"))
    return passage


def install(monkeypatch):
    """A command is steps between semicolons: `read ADDRESS`, `connect [ADDRESS]`, `push`, `hang`, or
    `post PATH [STATUS|missed|open|unsent]`. A connection with no address stands for an unwatched command.
    """

    async def shell(self, call, text, timeout):
        for step in text.split(";"):
            passage = await _step(lambda report: self._books.take(call.op, report), *step.split())
            if passage.refusal is not None:
                return passage.refusal.encode()
        return b"ok"

    monkeypatch.setattr(Commands, "_shell", shell)


async def cut_off(bench, script, until):
    """Kills the worker in the first command, once that has come so far, and goes on with another."""
    await bench.submit(script, workspace=True)
    await bench.start_worker()
    await bench.until(lambda task: until in bench.types())
    await anyio.sleep(1)
    return await bench.restart()
