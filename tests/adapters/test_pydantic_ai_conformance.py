"""pydantic-ai's own suite for durable engines, on a real stack. Nothing is skipped, and every cell is `supported`."""

import secrets

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from deadreckon import DynamicTool
from deadreckon.adapters.pydantic_ai import Durability

pytestmark = pytest.mark.conformance


class Engine:
    name = "deadreckon"

    def __init__(self, client):
        self.client, self.started = client, {}

    def durability(self):
        return Durability()

    async def run(self, agent, prompt):
        task_id = f"t-{secrets.token_hex(4)}"
        self.started[task_id] = agent, prompt
        return await self.enter(task_id, agent, prompt)

    async def enter(self, task_id, agent, prompt):
        try:
            async with self.client.task(task_id):
                output = (await agent.run(prompt)).output
        except Exception as error:
            output = error
        units, calls = [], {op.id: op for op in (await self.client.get(task_id).show()).operations}
        for event in await self.events(task_id):
            if event.type == "step_recorded":
                units.append(event.body["name"])
            elif event.type == "operation_confirmed":
                units.append(calls[event.body["op"]].name)
        assert {op.name for op in calls.values() if op.state == "confirmed"} <= set(units)
        return EngineRun(task_id, output, units, failed=[op.name for op in calls.values() if op.state != "confirmed"])

    async def events(self, task_id):
        return [event async for event in self.client.get(task_id).events()]

    async def recover(self, run, *, after=None):
        agent, prompt = self.started[run.id]
        if after is None:
            return await self.enter(run.id, agent, prompt)
        # A log cannot be cut, so the first units are copied to a new task.
        fork, kept = f"{run.id}-cut", run.units[:after]
        async with self.client.task(fork) as task:
            for event in await self.events(run.id):
                await self.copy(task, event, kept, run.id)
        return await self.enter(fork, agent, prompt)

    async def copy(self, task, event, kept, source):
        body = event.body
        if body.get("name") not in kept:
            return
        if event.type == "step_recorded":
            async with self.client.task(source) as original:
                value = await original.recall(body["name"])
            await task.record(body["name"], value, kind=body["kind"])
        else:
            [op] = [op for op in (await self.client.get(source).show()).operations if op.name == body["name"]]
            await task.perform(op.name, DynamicTool(op.tool, lambda *_: op.receipt), op.args)


class TestDeadreckon(DurableEngineSuite):
    @pytest.fixture
    def engine(self, client, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        return Engine(client)
