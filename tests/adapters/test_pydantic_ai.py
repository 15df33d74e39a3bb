"""The pydantic-ai adapter, on a real stack. To run a program again is to enter its task again."""

import asyncio
import json
import subprocess
import sys
import uuid
from typing import Annotated

import httpx2
import pytest
from fastmcp import FastMCP
from pydantic import BaseModel, Field
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelResponse,
    ModelRetry,
    RequestUsage,
    RunContext,
    TextPart,
    Tool,
    ToolApproved,
    ToolCallPart,
    ToolReturn,
)
from pydantic_ai.capabilities import Capability, LocalWorkspace, ModelFallback
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

import deadreckon
from deadreckon import ApprovalNeeded, OutcomeUnknown, Rejected, UsageError, tool
from deadreckon.adapters.pydantic_ai import Durability, current_call
from support import kill_and_wipe
from support.docs import python_blocks
from support.trees import wipe

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


class Script:
    """A model that makes each list of (tool, arguments) in a turn, then answers. Call ids are random, as real ones."""

    def __init__(self, *turns):
        self.turns, self.asked, self.offered = turns, 0, {}
        self.model = FunctionModel(self.respond, stream_function=self.stream)

    async def respond(self, messages, info):
        self.asked += 1
        self.offered = {each.name: each.parameters_json_schema for each in info.function_tools}
        turn = sum(isinstance(message, ModelResponse) for message in messages)
        calls = [ToolCallPart(name, json.dumps(args)) for name, args in (*self.turns, [])[turn]]
        return ModelResponse(calls or [TextPart("done")], usage=RequestUsage(input_tokens=7, output_tokens=2))

    async def stream(self, messages, info):
        for index, part in enumerate((await self.respond(messages, info)).parts):
            yield part.content if isinstance(part, TextPart) else {index: DeltaToolCall(part.tool_name, part.args)}


def agent_for(script, *tools, toolsets=(), ours=(), output_type=str, **options):
    capabilities = [Durability(tools=ours, **options)]
    return Agent(script.model, tools=tools, toolsets=toolsets, output_type=output_type, capabilities=capabilities)


def told(result):
    parts = [part for message in result.all_messages() for part in message.parts]
    return [part.content for part in parts if part.part_kind in ("tool-return", "retry-prompt")]


@pytest.fixture
def run(client, task_id):
    async def run(agent, prompt="go"):
        async with client.task(task_id):
            return await agent.run(prompt)

    return run


@pytest.fixture
def states(client, task_id):
    async def states():
        return [op.state for op in (await client.get(task_id).show()).operations]

    return states


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    def send(text: str):
        sent.append(text)
        return {"id": len(sent)}

    return send


def test_the_example_survives_a_kill_and_a_wipe(rig, service, model):
    kill_and_wipe.check(rig, service, model, "pydantic_ai_agent.py")


def test_the_docs_run(stack, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    [block] = [block for block in python_blocks("adapters.md") if "adapters.pydantic_ai" in block]
    for _ in range(2):
        exec(block, {})
    first, second = capsys.readouterr().out.splitlines()
    assert first == second and "key" in first


def test_without_the_extra_the_error_says_what_to_install():
    code = "import sys; sys.modules['pydantic_ai'] = None; import deadreckon.adapters.pydantic_ai"
    assert (
        "deadreckon[pydantic-ai]" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr.decode()
    )


async def test_the_ledger_has_the_users_names_and_show_counts_turns(client, task_id, run):
    keys = []

    def charge(cents: int, nonce: Annotated[str, Field(default_factory=lambda: uuid.uuid4().hex)]):
        keys.append(current_call().key)
        return {"paid": cents}

    script = Script([("shop_charge", {"cents": 5})])
    agent = agent_for(script, toolsets=[FunctionToolset([charge]).prefixed("shop")])
    first, second = await run(agent), await run(agent)
    assert told(first) == told(second) == [{"paid": 5}]
    assert (first.run_id, first.usage, script.asked) == (second.run_id, second.usage, 2)
    shown = await client.get(task_id).show()
    assert [(op.tool, op.args, op.receipt, [op.key]) for op in shown.operations] == [
        ("shop_charge", {"cents": 5}, {"paid": 5}, keys)
    ]
    assert (shown.turns, shown.tokens["input"], shown.tokens["output"]) == (2, 14, 4)


async def test_parallel_calls_and_several_runs_keep_their_results(client, task_id, send, sent):
    script = Script([("send", {"text": "a"}), ("send", {"text": "b"})])
    agent = agent_for(script, send, contracts={"send": {"repeatable": True}})

    async def program(order):
        async with client.task(task_id):
            results = [await agent.run("go"), await agent.run("go")]
            side_by_side = await asyncio.gather(*(agent.run(name, run_id=name) for name in order))
        return [told(each) for each in results], {each.run_id: told(each) for each in side_by_side}

    assert await program("xy") == await program("yx")
    assert (len(sent), script.asked) == (8, 8)


async def test_a_streamed_run_is_replayed_with_or_without_streaming(client, task_id, run, send, sent):
    script = Script([("send", {"text": "a"})])
    agent = agent_for(script, send)
    for _ in range(2):
        async with client.task(task_id), agent.run_stream("go") as stream:
            assert [text async for text in stream.stream_text()][-1] == "done"
    assert (await run(agent)).output == "done"
    shown = await client.get(task_id).show()
    assert (sent, script.asked, shown.turns) == (["a"], 2, 2) and shown.tokens["output"] > 0


async def test_an_event_handler_hears_nothing_twice(run, send):
    heard = []

    async def handler(ctx, events):
        heard.extend([event.event_kind async for event in events])

    script = Script([("send", {"text": "a"}), ("send", {"text": "b"})])
    agent = agent_for(script, send, event_stream_handler=handler)
    await run(agent)
    first = list(heard)
    await run(agent)
    assert heard == first and heard.count("function_tool_result") == 2


async def test_a_fallbacks_answer_is_not_asked_for_again(run):
    tried, script = [], Script()

    def broken(messages, info):
        tried.append(1)
        raise ModelHTTPError(500, "first")

    capabilities = [ModelFallback(script.model), Durability(models={"second": script.model})]
    agent = Agent(FunctionModel(broken), capabilities=capabilities)
    assert [(await run(agent)).output for _ in range(2)] == ["done", "done"]
    assert (len(tried), script.asked) == (1, 1)


async def test_another_prompt_is_refused(run):
    agent = agent_for(Script())
    await run(agent)
    with pytest.raises(UsageError, match="another prompt"):
        await run(agent, "stop")


async def test_a_repeat_needs_repeat_of(run, states, send, sent):
    again = {"text": "a", "repeat_of": "op-1"}
    script = Script([("send", {"text": "a"})], [("send", {"text": "a"})], [("send", again)])
    result = await run(agent_for(script, send))
    assert 'repeat_of="op-1"' in told(result)[1] and "repeat_of" in script.offered["send"]["properties"]
    assert (sent, await states()) == (["a", "a"], ["confirmed", "cancelled", "confirmed"])


class Reply(BaseModel):
    id: int


async def raises():
    raise ConnectionError


async def hangs():
    await asyncio.Event().wait()


async def asks_for_a_retry_after_an_error():
    try:
        raise httpx2.ReadTimeout("slow")
    except httpx2.HTTPError:
        raise ModelRetry("that failed") from None


async def misreads_the_reply():
    Reply.model_validate({})


@pytest.mark.parametrize("body", [raises, hangs, asks_for_a_retry_after_an_error, misreads_the_reply])
async def test_an_outside_tool_in_doubt_stops_the_run_until_it_is_resolved(client, task_id, run, states, sent, body):
    async def pay():
        sent.append("pay")
        await body()

    script = Script([("pay", {})])
    agent = agent_for(script, Tool(pay, timeout=0.05 if body is hangs else None))
    for _ in range(2):
        with pytest.raises(OutcomeUnknown):
            await run(agent)
    assert (await states(), script.asked) == (["unknown"], 1)
    await client.get(task_id).resolve("op-1", "happened", "seen", receipt={"id": 9})
    assert (told(await run(agent)), sent) == ([{"id": 9}], ["pay"])


async def test_an_unknown_among_parallel_calls_is_raised_as_itself(run, send):
    with pytest.raises(OutcomeUnknown):
        await run(agent_for(Script([("raises", {}), ("send", {"text": "a"})]), raises, send))


async def test_an_mcp_servers_error_is_unknown(run, states):
    server = FastMCP()
    server.tool(raises)
    with pytest.raises(OutcomeUnknown):
        await run(agent_for(Script([("raises", {})]), toolsets=[MCPToolset(server)]))
    assert await states() == ["unknown"]


async def test_an_accepted_doubt_is_not_shown_as_a_failure(run):
    result = await run(agent_for(Script([("raises", {})]), raises, contracts={"raises": {"on_unknown": "continue"}}))
    [part] = result.all_messages()[2].parts
    assert "outcome unknown" in part.content and part.outcome == "success"


async def test_refusals_reach_the_model_and_do_not_count_as_done(run, states, sent):
    def picky():
        sent.append("picky")
        if len(sent) == 1:
            raise ModelRetry("not yet")
        raise Rejected("closed")

    script = Script([("picky", {})], [("picky", {})], [("hangs", {})])
    agent = agent_for(script, picky, Tool(hangs, timeout=0.01), contracts={"hangs": {"effect": "none"}})
    first, second = await run(agent), await run(agent)
    assert told(first) == told(second) == ["not yet", "Error: closed", "Timed out after 0.01 seconds."]
    assert (len(sent), await states()) == (2, ["failed"] * 3)


async def test_approval_and_deferral_are_control_flow(client, task_id, states, sent):
    def deploy(ctx: RunContext):
        if not ctx.tool_call_approved:
            raise ApprovalRequired({"why": "production"})
        sent.append("deploy")
        raise CallDeferred({"job": 4})

    agent = agent_for(Script([("deploy", {})]), deploy, output_type=[str, DeferredToolRequests])
    for _ in range(2):
        async with client.task(task_id):
            result = await agent.run("go")
            call = result.output.approvals[0].tool_call_id
            for metadata, answer in [
                ({"why": "production"}, {"approvals": {call: True}}),
                ({"job": 4}, {"calls": {call: 1}}),
            ]:
                assert result.output.metadata == {call: metadata}
                answers = DeferredToolResults(**answer)
                result = await agent.run(message_history=result.all_messages(), deferred_tool_results=answers)
            assert result.output == "done"
    assert (sent, await states()) == (["deploy"], ["failed", "confirmed"])


async def test_a_tool_of_ours_keeps_its_contract_and_checks_its_arguments(client, task_id, run, sent):
    @tool(approval=True)
    def pay(cents: int):
        sent.append(cents)

    agent = agent_for(Script([("pay", {"cents": "many"})], [("pay", {"cents": 5})]), ours=[pay])
    with pytest.raises(ApprovalNeeded):
        await run(agent)
    await client.get(task_id).approve("op-1")
    assert "not valid" in told(await run(agent))[0] and sent == [5]
    with pytest.raises(UsageError, match=r"client\.task"):
        await agent.run("go")


async def test_rich_results_come_back(run):
    image = BinaryContent(b"\xff\x00", media_type="image/png")

    def plain():
        return image

    def rich():
        return ToolReturn("shot", content=[image], metadata={"n": 1})

    agent = agent_for(Script([("plain", {}), ("rich", {})]), plain, rich)
    for _ in range(2):
        parts = (await run(agent)).all_messages()[2].parts
        assert (parts[0].content.data, parts[1].content, parts[1].metadata) == (image.data, "shot", {"n": 1})


@pytest.mark.parametrize(("durable", "ledger"), [(None, ["delegate"]), (False, ["send"])])
async def test_an_agent_inside_a_tool(client, task_id, run, send, sent, durable, ledger):
    inner_script = Script([("send", {"text": "a"})])
    inner = agent_for(inner_script, send)

    async def delegate():
        return (await inner.run("help")).output

    agent = agent_for(Script([("delegate", {})]), Tool(delegate, durable=durable))
    assert told(await run(agent)) == told(await run(agent)) == ["done"]
    assert [op.tool for op in (await client.get(task_id).show()).operations] == ledger
    assert (sent, inner_script.asked) == (["a"], 2)


async def test_tools_that_are_added_to_a_run_are_ledgered_and_nothing_is_outside_a_task(client, task_id, send, sent):
    script = Script([("send", {"text": "a"})])
    agent = agent_for(script)
    for _ in range(2):
        async with client.task(task_id):
            await agent.run("go", toolsets=[FunctionToolset([send])])
    await agent.run("go", toolsets=[FunctionToolset([send])])
    assert sent == ["a", "a"] and "repeat_of" not in script.offered["send"]["properties"]


def test_a_bad_contract_is_refused_at_once():
    with pytest.raises(deadreckon.DeadreckonError, match="no option ttl"):
        Durability(contracts={"send": {"ttl": 1}})


def test_a_blocking_task_refuses_a_step_from_inside_a_tool(stack, task_id):
    def nested():
        return task.step("inner", int)

    agent = agent_for(Script([("nested", {})]), nested, contracts={"nested": {"effect": "none"}})
    with deadreckon.connect() as client, client.task(task_id) as task:
        assert "cannot make a step" in told(agent.run_sync("go"))[0]


async def test_the_frameworks_workspace_is_checkpointed(client, task_id, tmp_path):
    async def write(ctx: RunContext):
        await ctx.workspace.write_text("a", current_call().key)
        return current_call().key

    folder, script = tmp_path / "work", Script([("write", {})])
    folder.mkdir()
    agent = Agent(script.model, tools=[write], capabilities=[LocalWorkspace(folder), Durability()])
    for _ in range(2):
        async with client.task(task_id, workspace=folder):
            assert told(await agent.run("go")) == [(folder / "a").read_text()]
        wipe(folder)
    assert script.asked == 2


async def test_a_capability_that_is_loaded_on_demand(client, task_id, run, send, sent):
    mail = Capability(id="mail", description="Mail", tools=[send], defer_loading=True)
    script = Script([("load_capability", {"id": "mail"})], [("send", {"text": "a"})])
    agent = Agent(script.model, capabilities=[mail, Durability()])
    assert told(await run(agent))[-1] == told(await run(agent))[-1] == {"id": 1}
    assert [op.tool for op in (await client.get(task_id).show()).operations] == ["send"]


async def test_the_ledger_has_the_arguments_that_an_approver_changed(client, task_id, send, sent):
    tool = Tool(send, requires_approval=True)
    agent = agent_for(Script([("send", {"text": "a"})]), tool, output_type=[str, DeferredToolRequests])
    async with client.task(task_id):
        result = await agent.run("go")
        approvals = {result.output.approvals[0].tool_call_id: ToolApproved(override_args={"text": "b"})}
        answers = DeferredToolResults(approvals=approvals)
        await agent.run(message_history=result.all_messages(), deferred_tool_results=answers)
    assert ([op.args for op in (await client.get(task_id).show()).operations], sent) == ([{"text": "b"}], ["b"])
