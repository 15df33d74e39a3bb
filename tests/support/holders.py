"""The three kinds of lease holder, each making the same planned calls. `run` returns when it can get no further."""

from contextlib import suppress

import anyio
import msgspec
from msgspec.structs import replace

from deadreckon import Call, Rejected, Uncertain
from deadreckon.client.control import ControlClient
from deadreckon.client.engine import Engine
from deadreckon.client.program.calls import NamedCall
from deadreckon.client.program.entering import RunOptions
from deadreckon.client.program.run import running
from deadreckon.concurrency.groups import background_tasks
from deadreckon.errors import CallFailed, DeadreckonError, NeedsDecision, OutcomeUnknown
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.values import Setup, Usage
from deadreckon.services.executor.program import Offer
from deadreckon.tools.arguments import canonical_json
from support.nats_worker import hire

KILLS = {
    "before the claim": ("before", "attempt_started"),
    "after the claim": ("after", "attempt_started"),
    "after the effect": ("before", "operation_confirmed"),
    "after the commit": ("after", "operation_confirmed"),
}


class Holder:
    """`plan` is a list of turns, each a list of pairs of a tool's name and its arguments."""

    def __init__(self, bench, remote, tools, plan):
        self.bench, self.remote, self.tools, self.plan = bench, remote, tools, plan

    async def submit(self, **setup):
        await self.bench.command("submit", prompt="do it", setup=Setup("program", **setup))


class Agent(Holder):
    async def submit(self, **setup):
        script = [{"calls": [{"tool": tool, "args": args} for tool, args in turn]} for turn in self.plan]
        await self.bench.submit([*script, *[{"text": "done"}] * 3], *self.tools.values(), **setup)

    async def run(self, kill):
        bench = self.bench
        bench.deploy(*self.tools.values())
        if bench.worker is None or not bench.worker.connection.up:
            if bench.worker is not None:
                await bench.command("resume")
            await bench.start_worker()
        if kill:
            bench.kill_at(*KILLS[kill])
        await (bench.death() if kill else bench.rest())


class Program(Holder):
    async def run(self, kill):
        bench, ended = self.bench, anyio.Event()

        async def host(context, *, task_status):
            task_status.started()
            try:
                await anyio.sleep(0.01)  # until the kill is armed
                async with background_tasks() as group:
                    with suppress(DeadreckonError, NeedsDecision):
                        await self._block(Engine(ControlClient(context), group))
            finally:
                ended.set()

        settings = replace(bench.settings, wait=3600, config=bench.config if bench.config.exists() else None)
        bench.worker = await bench.world.start(settings, lambda c: lambda **k: host(c, **k), follows=False)
        if kill:
            bench.kill_at(*KILLS[kill])
        await ended.wait()
        bench.worker.kill()

    async def _block(self, engine):
        async with running(engine, RunOptions("t", None, "do it", [Offer(t) for t in self.tools.values()])) as run:
            try:
                for n, turn in enumerate([*self.plan, []]):
                    if not (await run.steps.recall(f"turn {n}", "turn"))[0]:
                        await run.steps.record(f"turn {n}", "turn", "", Usage(), None)
                    for i, (tool, args) in enumerate(turn):
                        await self._call(run, f"call {n}.{i}", tool, dict(args))
            except (DeadreckonError, NeedsDecision) as error:
                await run.end(error, "")
            else:
                await run.end(None, "done")

    async def _call(self, run, name, tool, args):
        run.path.reach(name)
        repeat_of = args.pop("repeat_of", None)
        try:
            await run.calls.call(
                NamedCall(name, Offer(self.tools[tool]), args, digest(canonical_json(args))[:32], True, repeat_of)
            )
        except CallFailed:
            pass
        except OutcomeUnknown as error:
            if error.for_model is None:
                raise


class Over(Exception):
    """The worker dies, or can get no further."""


class Worker(Holder):
    _worker = None

    async def run(self, kill):
        self._worker, self._kill = self._worker or await hire(self.bench, "tester"), kill
        worker = self._worker
        async with worker.alive():
            with suppress(Over):
                for n, turn in enumerate([*self.plan, []]):
                    if (await self._ask("recall", name=f"turn {n}", kind="turn"))["do"] == "run":
                        await self._ask("record", name=f"turn {n}", kind="turn", value="")
                    for i, (tool, args) in enumerate(turn):
                        self._die_if("before the claim")
                        args, contract = dict(args), msgspec.to_builtins(self.tools[tool].contract) | {"undo": False}
                        terms = {"repeat_of": args.pop("repeat_of", None), "guarded": True, "contract": contract}
                        await self._follow("claim", name=f"call {n}.{i}", tool=tool, args=args, **terms)
                await self._follow("finish", answer="done")
            if not kill:
                await worker.ask("leave")

    def _die_if(self, moment):
        if self._kill == moment:
            raise Over

    async def _ask(self, command, **fields):
        while (reply := await self._worker.ask(command, **fields))["ok"] and reply["next"]["do"] == "wait":
            await anyio.sleep(reply["next"]["retry_after"])
        if not reply["ok"] or reply["next"]["do"] == "ask_person":
            raise Over
        return reply["next"]

    async def _follow(self, command, **fields):
        while (step := await self._ask(command, offers=list(self.tools), **fields))["do"] in ("perform", "look_up"):
            call = Call(step["key"], step.get("attempt", 0), None, "t", step["op"], 0.0, None)
            if step["do"] == "look_up":
                await self._worker.ask("found", op=step["op"], started=step["started"], **await self._find(call))
                continue
            self._die_if("after the claim")
            outcome = await self._perform(call, step)
            self._die_if("after the effect")
            await self._worker.report(step, **outcome)
            self._die_if("after the commit")

    async def _find(self, call):
        try:
            return {"receipts": await self.remote.find(call)}
        except ConnectionError as error:
            return {"error": str(error)}

    async def _perform(self, call, step):
        try:
            with anyio.fail_after(step["timeout"]):
                return {"receipt": await self.tools[step["tool"]].function(call, **step["args"])}
        except TimeoutError:
            return {"outcome": "timeout"}
        except (Rejected, Uncertain) as error:
            wait = {"retry_after": max(error.retry_after, 0.001)} if error.retry_after is not None else {}
            return {"outcome": "refusal" if isinstance(error, Rejected) else "error", "reason": str(error)} | wait
