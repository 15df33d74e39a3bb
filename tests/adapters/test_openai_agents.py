"""The OpenAI Agents SDK's own runner, on a real embedded stack. The SDK is imported late, since that takes seconds."""

import asyncio
import itertools
import json
import sys
from types import SimpleNamespace

import pytest

from deadreckon import ApprovalNeeded, Call, OutcomeUnknown, Rejected, Stopped, UsageError, tool
from support import kill_and_wipe
from support.docs import python_blocks
from support.scripts import DONE, call, turn, use

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def sdk():
    import agents

    agents.set_tracing_disabled(True)
    return agents


@pytest.fixture
def adapter(sdk):
    from deadreckon.adapters import openai_agents

    return openai_agents


@pytest.fixture
def scripted(sdk):
    """A model that gives each reply once, and raises if it is asked for more."""
    from agents.testing import ScriptedModel, assistant_message, function_call

    ids = itertools.count()

    def items(reply):
        if isinstance(reply, list):
            return reply
        calls = [
            function_call(each["tool"], each["args"], call_id=f"call-{next(ids)}") for each in reply.get("calls", ())
        ]
        return calls or [assistant_message(reply["text"])]

    return lambda *replies: ScriptedModel([items(reply) for reply in replies])


@pytest.fixture
def run(sdk, adapter, client, task_id):
    """The whole program, from its first line."""

    async def run(agent, prompt="go", *, streamed=False, session=False, config=None, **options):
        async with client.task(task_id) as task:
            more = {"session": adapter.TaskSession(task) if session else None, "run_config": config}
            with adapter.durable(task, **options):
                if streamed:
                    result = sdk.Runner.run_streamed(agent, prompt, **more)
                    events = [event async for event in result.stream_events()]
                else:
                    result, events = await sdk.Runner.run(agent, prompt, **more), []
            raw = [event.data for event in events if event.type == "raw_response_event"]
            return SimpleNamespace(
                answer=result.final_output,
                items=result.to_input_list(),
                told=[item["output"] for item in result.to_input_list() if item.get("type") == "function_call_output"],
                text="".join(event.delta for event in raw if event.type == "response.output_text.delta"),
                tokens=result.context_wrapper.usage.total_tokens,
                history=await adapter.TaskSession(task).get_items(),
            )

    return run


@pytest.fixture
def ledger(client, task_id):
    async def ledger():
        return [(op.tool, op.state) for op in (await client.get(task_id).show()).operations]

    return ledger


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sdk, sent):
    @sdk.function_tool
    def send(text: str) -> dict:
        sent.append(text)
        if text == "lost":
            raise TimeoutError("no reply")
        if text == "refused":
            raise Rejected("no such address")
        return {"sent": text}

    return send


def test_the_example_survives_a_kill_and_a_wipe(rig, service, model):
    kill_and_wipe.check(rig, service, model, "openai_agents.py")


def test_the_manual(rig, model):
    (source,) = [block for block in python_blocks("adapters.md") if "adapters.openai_agents" in block]
    model.script = [use("refund", order="7"), {"text": "Refunded."}]
    (path := rig.root / "block.py").write_text(source)
    first, second = (rig.launch([sys.executable, path]).wait().out for _ in range(2))
    assert ("refunding 7" in first, second, model.answered) == (True, "Refunded.\n", [1, 2])


@both_ways
async def test_a_second_run_over_http_asks_and_does_nothing(sdk, run, model, send, sent, client, task_id, streamed):
    model.script = [turn(call("send", text="a"), call("send", text="b")), use("send", text="c"), {"text": "All sent."}]
    provider = sdk.OpenAIProvider(base_url=f"{model.url}/v1", api_key="key", use_responses=False)
    agent = sdk.Agent("mailer", model="local", tools=[send], model_settings=sdk.ModelSettings(include_usage=True))
    config = sdk.RunConfig(model_provider=provider)
    first = await run(agent, streamed=streamed, session=True, config=config)
    assert await run(agent, streamed=streamed, session=True, config=config) == first
    assert (sorted(sent), model.answered, first.answer) == (["a", "b", "c"], [1, 2, 3], "All sent.")
    assert (first.history, first.text) == (first.items, "All sent." * streamed)
    shown = await client.get(task_id).show()
    assert (shown.turns, shown.tokens["input"]) == (3, 300)
    offered = model.requests[0]["tools"][0]["function"]["parameters"]
    assert (offered["required"], send.params_json_schema["required"]) == (["text", "repeat_of"], ["text"])


@both_ways
async def test_an_exception_is_unknown_until_a_person_says(
    sdk, run, scripted, send, sent, ledger, client, task_id, streamed
):
    agent = sdk.Agent("a", model=scripted(use("send", text="lost"), DONE), tools=[send])
    for _ in range(2):
        with pytest.raises(OutcomeUnknown, match="no reply"):
            await run(agent, streamed=streamed, session=True)
    assert (await ledger(), len(agent.model.calls)) == ([("send", "unknown")], 1)
    await client.get(task_id).resolve("op-1", "happened", note="it is in the outbox")
    result = await run(agent, streamed=streamed, session=True)
    assert (result.answer, sent, result.history) == ("done", ["lost"], result.items)


async def test_the_sdks_timeout_and_a_wrapped_tools_error_are_unknown(sdk, run, scripted, send, ledger):
    @sdk.function_tool(timeout=0.05)
    async def slow() -> str:
        await asyncio.Event().wait()

    wrapper = sdk.FunctionTool("wrapper", "", send.params_json_schema, lambda c, text: send.on_invoke_tool(c, text))
    agent = sdk.Agent("a", model=scripted(use("wrapper", text="lost"), use("slow"), DONE), tools=[slow, wrapper])
    with pytest.raises(OutcomeUnknown):
        await run(agent, contracts={"wrapper": {"on_unknown": "continue"}})
    assert await ledger() == [("wrapper", "unknown"), ("slow", "unknown")]
    told = agent.model.calls[1].input[-1]["output"]
    assert "outcome unknown" in told and "error" not in told.lower()


async def test_refusals_bad_arguments_and_repeats_reach_the_model(sdk, run, scripted, send, sent):
    script = [use("send", text="a", repeat_of=None), use("send", text="a"), use("send", text="a", repeat_of="op-1")]
    script += [use("send", text="refused"), use("send", wrong=1), {"calls": [{"tool": "send", "args": "{"}]}, DONE]
    agent = sdk.Agent("a", model=scripted(*script), tools=[send])
    told = (await run(agent)).told
    assert sent == ["a", "a", "refused"] and told[0] == told[2] == "{'sent': 'a'}"
    assert 'repeat_of="op-1"' in told[1] and "no such address" in told[3]
    assert [text[:8] for text in told[4:]] == ["Not run:"] * 2
    assert (await run(agent)).told == told


async def test_contracts_keys_and_our_own_tools(sdk, adapter, run, scripted, client, task_id):
    keys = []

    @sdk.function_tool
    async def charge(context: sdk.RunContextWrapper, cents: int) -> str:
        keys.append(adapter.current_call().key)
        if len(keys) == 1:
            raise ConnectionError
        return "charged"

    @tool(approval=True)
    def mail(call: Call, to: str):
        keys.append(call.key)
        return "mailed"

    script = use("charge", cents=1), use("mail", to=3), use("mail", to="x"), DONE
    agent = sdk.Agent("a", model=scripted(*script), tools=[charge, adapter.as_function_tool(mail), sdk.WebSearchTool()])
    with pytest.raises(ApprovalNeeded):
        await run(agent, contracts={"charge": {"key_ttl": 600}})
    await client.get(task_id).approve("op-2")
    charged, invalid, mailed = (await run(agent, contracts={"charge": {"key_ttl": 600}})).told
    assert (charged, mailed, invalid[:8]) == ("charged", "mailed", "Not run:")
    assert len(keys) == 3 and keys[0] == keys[1] != keys[2]


@both_ways
async def test_handoffs_and_agents_as_tools_go_on_where_they_stopped(
    sdk, run, scripted, send, sent, ledger, client, task_id, streamed
):
    left = sdk.Agent("left", model=scripted(use("send", text="l"), use("send", text="lost"), DONE), tools=[send])
    right = sdk.Agent("right", model=scripted(use("send", text="r"), {"text": "R"}), tools=[send])
    helpers = [left.as_tool("left", ""), right.as_tool("right", "", run_config=sdk.RunConfig())]
    script = use("right", input="1"), use("left", wrong=1), use("left", input="2"), use("transfer_to_front")
    back = sdk.Agent("back", model=scripted(*script), tools=helpers)
    front = sdk.Agent("front", model=scripted(use("transfer_to_back"), use("send", text="f"), DONE), tools=[send])
    front.handoffs, back.handoffs = [sdk.handoff(back)], [front]
    with pytest.raises(OutcomeUnknown):
        await run(front, streamed=streamed)
    await client.get(task_id).resolve("op-3", "happened", note="seen")
    assert await run(front, streamed=streamed) == await run(front, streamed=streamed)
    assert (sent, await ledger()) == (["r", "l", "lost", "f"], [("send", "confirmed")] * 4)
    assert (await client.get(task_id).show()).turns == 12


async def test_runs_side_by_side_and_inside_a_tool_keep_their_names(sdk, adapter, scripted, client, task_id):
    inner = sdk.Agent("inner", model=scripted({"text": "inside"}))

    @sdk.function_tool
    async def consult() -> str:
        return (await sdk.Runner.run(inner, "?")).final_output

    one = sdk.Agent("one", model=scripted(use("consult"), {"text": "1"}, {"text": "again"}), tools=[consult])
    two = sdk.Agent("two", model=scripted({"text": "2"}))
    for order in ((one, two), (two, one)):
        async with client.task(task_id) as task:
            with adapter.durable(task):
                results = await asyncio.gather(*(sdk.Runner.run(agent, "go") for agent in order))
            with adapter.durable(task):
                again = await sdk.Runner.run(results[order.index(one)].last_agent, "more")
        assert {r.last_agent.name: r.final_output for r in results} == {"one": "1", "two": "2"}
        assert again.final_output == "again"


@both_ways
async def test_a_conversation_goes_on_in_named_runs(sdk, run, scripted, streamed):
    from agents.testing import assistant_message
    from openai.types.responses import ResponseReasoningItem

    thought = {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "signed", "novel": [1]}
    model = scripted([ResponseReasoningItem(**thought), assistant_message("one")], {"text": "two"})
    agent, options = sdk.Agent("a", model=model), {"session": True, "streamed": streamed}
    first = await run(agent, "hello", **options)
    with pytest.raises(UsageError, match="another input"):
        await run(agent, "and then?", **options)
    second = await run(agent, "and then?", name="message 2", **options)
    assert model.calls[1].input == [*first.items, {"role": "user", "content": "and then?"}]
    assert thought in model.calls[1].input
    again = await run(agent, "hello", **options)
    assert (again.items, again.history) == (first.items, second.history)


async def test_nested_agents_side_by_side_a_guardrails_agent_and_rich_results(sdk, run, scripted, send, sent):
    import pydantic

    class Verdict(pydantic.BaseModel):
        safe: bool

    judge = sdk.Agent("judge", model=scripted({"text": '{"safe": true}'}), output_type=Verdict)

    @sdk.input_guardrail
    async def screen(context, agent, prompt):
        return sdk.GuardrailFunctionOutput(None, not (await sdk.Runner.run(judge, prompt)).final_output.safe)

    @sdk.function_tool
    def picture() -> sdk.ToolOutputImage:
        return sdk.ToolOutputImage(image_url="data:image/png;base64,AA==")

    twins = [
        sdk.Agent("twin", model=scripted(use("send", text=side), {"text": side}), tools=[send]).as_tool(side, "")
        for side in "lr"
    ]
    model = scripted(turn(call("l", input="?"), call("r", input="?"), call("picture")), DONE)
    agent = sdk.Agent("a", tools=[*twins, picture], model=model, input_guardrails=[screen])
    for streamed in (False, True):
        told = (await run(agent, streamed=streamed)).told
        assert told == ["l", "r", [{"type": "input_image", "image_url": "data:image/png;base64,AA=="}]]
    assert sorted(sent) == ["l", "r"]


async def test_a_session_by_itself(adapter, client, task_id):
    a, b, c = ({"role": "user", "content": text} for text in "abc")
    for _ in range(2):
        async with client.task(task_id) as task:
            session = adapter.TaskSession(task, "a/b")
            with adapter.durable(task):
                assert await session.pop_item() is None
                await session.add_items([a, b, c])
                assert [await session.get_items(n) for n in (0, 2, 9)] == [[], [b, c], [a, b, c]]
                assert (await session.pop_item(), await session.get_items()) == (c, [a, b])
                await session.clear_session()
                await session.add_items([c])
            assert (await session.get_items(), await adapter.TaskSession(task, "a").get_items()) == ([c], [])


async def test_an_mcp_servers_error_is_no_receipt(sdk, run, scripted, ledger, tmp_path):
    from agents.mcp import MCPServerStdio

    (path := tmp_path / "server.py").write_text(
        "from mcp.server.mcpserver import MCPServer\n"
        "server = MCPServer('s')\n"
        "@server.tool(name='math.invert')\n"
        "def invert(n: int) -> str: return str(1 / n)\n"
        "server.run()\n"
    )
    async with MCPServerStdio({"command": sys.executable, "args": [str(path)]}, client_session_timeout_seconds=60) as s:
        agent = sdk.Agent("a", model=scripted(use("math.invert", n=2), use("math.invert", n=0)), mcp_servers=[s])
        with pytest.raises(OutcomeUnknown):
            await run(agent)
        assert (await s.call_tool("math.invert", {"n": 0})).is_error
    assert [state for _, state in await ledger()] == ["confirmed", "unknown"]
    assert "0.5" in json.dumps(agent.model.calls[1].input)


async def test_a_stop_is_raised_as_ours(sdk, run, scripted, send, sent, client, task_id):
    class StopFirst(sdk.AgentHooks):
        async def on_tool_start(self, *_):
            await client.get(task_id).stop()

    with pytest.raises(Stopped):
        await run(sdk.Agent("a", model=scripted(use("send", text="a")), tools=[send], hooks=StopFirst()))
    assert sent == []


async def test_what_cannot_be_made_safe_is_refused_before_a_turn(sdk, adapter, scripted, client, task_id):
    model = scripted(DONE)
    asks = sdk.function_tool(lambda: "", name_override="asks", needs_approval=True)
    plain = sdk.Agent("a", model=model)
    async with client.task(task_id) as task:
        with adapter.durable(task):
            for agent, options, remedy in (
                (plain.clone(tools=[asks]), {}, '"approval": True'),
                (plain.clone(tools=[sdk.LocalShellTool(lambda _: "")]), {}, "as a function tool"),
                (plain, {"session": sdk.SQLiteSession("s")}, "TaskSession"),
            ):
                with pytest.raises(UsageError, match=remedy):
                    await sdk.Runner.run(agent, "go", **options)
            with pytest.raises(UsageError, match=r"await Runner\.run"):
                sdk.Runner.run_sync(plain, "go")
        assert not model.calls
        result = await sdk.Runner.run(plain, "go")
        assert result.last_agent is plain and await task.names() == []
        with pytest.raises(UsageError, match="RunState"), adapter.durable(task):
            await sdk.Runner.run(plain, result.to_state())
    with pytest.raises(UsageError, match="async task"), adapter.durable(client):
        pass
