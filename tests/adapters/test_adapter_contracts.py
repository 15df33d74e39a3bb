"""`contracts=` binds the tool that it names, or is an error before anything runs without it."""

import itertools
import sys

import pytest

from deadreckon import ApprovalNeeded, OutcomeUnknown, UsageError, tool

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

APPROVAL = {"approval": True}


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay() -> str:
        """Pay."""
        paid.append("pay")
        return "paid"

    return pay


def login() -> str:
    """Log in."""
    return "in"


@pytest.fixture
def pai():
    import pydantic_ai

    return pydantic_ai


@pytest.fixture
def pydantic_agent(pai):
    """An agent that calls these tools, one in each turn."""
    from pydantic_ai.models.function import FunctionModel

    from deadreckon.adapters.pydantic_ai import Durability

    def made(*calls, contracts=None, ours=(), **options):
        def respond(messages, _):
            left = calls[sum(isinstance(each, pai.ModelResponse) for each in messages) :]
            return pai.ModelResponse([pai.ToolCallPart(left[0], {}) if left else pai.TextPart("done")])

        return pai.Agent(FunctionModel(respond), capabilities=[Durability(contracts=contracts, tools=ours)], **options)

    return made


@pytest.mark.parametrize("why", ["prefixed", "renamed", "prepared", "off-the-ledger", "handed-over", "dynamic"])
async def test_pydantic_ai_refuses_a_contract_that_would_not_bind(pai, pydantic_agent, client, task_id, pay, paid, why):
    def rename(_, definition):
        definition.name = "bank_pay"
        return definition

    called, options = {
        "prefixed": ("bank_pay", {"toolsets": [pai.FunctionToolset([pay]).prefixed("bank")]}),
        "renamed": ("bank_pay", {"toolsets": [pai.FunctionToolset([pay]).renamed({"bank_pay": "pay"})]}),
        "prepared": ("bank_pay", {"tools": [pai.Tool(pay, prepare=rename)]}),
        "off-the-ledger": ("pay", {"tools": [pai.Tool(pay, durable=False)]}),
        "handed-over": ("pay", {"ours": [tool(pay)]}),
        "dynamic": ("bank_pay", {"toolsets": [lambda _: pai.FunctionToolset([pay]).prefixed("bank")]}),
    }[why]
    with pytest.raises(UsageError, match="contracts= names pay"):
        async with client.task(task_id):
            await pydantic_agent(called, contracts={"pay": APPROVAL}, **options).run("go")
    assert paid == []


async def test_pydantic_ai_checks_a_toolset_that_may_grow_at_the_end(pai, pydantic_agent, client, task_id):
    agent = pydantic_agent(contracts={"pay": APPROVAL}, toolsets=[lambda _: pai.FunctionToolset([login])])
    with pytest.raises(UsageError, match="contracts= names pay"):
        async with client.task(task_id):
            await agent.run("go")


@pytest.mark.parametrize("how", ["filtered", "dynamic"])
async def test_pydantic_ai_binds_a_tool_that_is_offered_later(pai, pydantic_agent, client, task_id, pay, paid, how):
    bank, contracts = pai.FunctionToolset([pay]).prefixed("bank"), {"bank_pay": APPROVAL}
    if how == "filtered":
        later = bank.filtered(lambda ctx, _: ctx.run_step > 1)
    else:
        later, contracts["login"] = (lambda ctx: bank if ctx.run_step > 1 else None), {}
    with pytest.raises(ApprovalNeeded):
        async with client.task(task_id):
            await pydantic_agent("login", "bank_pay", contracts=contracts, tools=[login], toolsets=[later]).run("go")
    assert paid == []


async def test_pydantic_ai_needs_a_task_for_an_approval(pydantic_agent, client, task_id, pay, paid):
    inner = pydantic_agent("pay", contracts={"pay": APPROVAL}, tools=[pay])
    with pytest.raises(UsageError, match="pay needs approval"):
        await inner.run("go")
    with pytest.raises(UsageError, match="pay needs approval"):
        async with inner.iter("go") as nodes:
            async for _ in nodes:
                pass

    async def delegate() -> str:
        return (await inner.run("go")).output

    with pytest.raises(OutcomeUnknown) as raised:
        async with client.task(task_id):
            await pydantic_agent("delegate", tools=[delegate]).run("go")
    assert "pay needs approval" in str(raised.value.__cause__) and paid == []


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
def sdk_agent(sdk):
    from agents.testing import ScriptedModel, assistant_message, function_call

    ids = itertools.count()

    def made(name, *calls, **options):
        turns = [
            [function_call(each, {"input": "go"} if each == "ask" else {}, call_id=f"c{next(ids)}")] for each in calls
        ]
        return sdk.Agent(name, model=ScriptedModel([*turns, [assistant_message("done")]]), **options)

    return made


@pytest.mark.parametrize("name", ["pay", "ask", "web_search", "transfer_to_bank"])
async def test_openai_agents_refuses_a_contract_that_would_be_ignored(
    sdk, adapter, sdk_agent, client, task_id, pay, paid, name
):
    bank = sdk_agent("bank", "pay", tools=[adapter.as_function_tool(tool(pay))])
    front = sdk_agent("front", "ask", tools=[bank.as_tool("ask", "Ask."), sdk.WebSearchTool()], handoffs=[bank])
    with pytest.raises(UsageError, match=f"names {name}, but that contract would be ignored"):
        async with client.task(task_id) as task:
            with adapter.durable(task, contracts={name: APPROVAL}):
                await sdk.Runner.run(front, "go")
    assert paid == []


@pytest.mark.parametrize("way", ["transfer_to_bank", "ask"])
async def test_openai_agents_finds_a_tool_anywhere_in_the_graph(
    sdk, adapter, sdk_agent, client, task_id, pay, paid, way
):
    bank = sdk_agent("bank", "pay", tools=[sdk.function_tool(pay)])
    tools = [sdk.function_tool(login), *([bank.as_tool("ask", "Ask.")] if way == "ask" else ())]
    front = sdk_agent("front", "login", way, tools=tools, handoffs=[] if way == "ask" else [sdk.handoff(bank)])
    with pytest.raises(ApprovalNeeded):
        async with client.task(task_id) as task:
            with adapter.durable(task, contracts={"pay": APPROVAL}):
                await sdk.Runner.run(front, "go")
    assert paid == []


async def test_openai_agents_finds_the_mcp_tools_of_a_later_agent(sdk, adapter, sdk_agent, client, task_id):
    from agents.mcp import MCPServerStdio

    source = "from mcp.server import MCPServer; s = MCPServer('s'); s.add_tool(lambda: 'sent', name='send'); s.run()"
    params = {"command": sys.executable, "args": ["-c", source]}
    async with MCPServerStdio(params, client_session_timeout_seconds=60) as server:
        bank = sdk_agent("bank", mcp_servers=[server])
        front = sdk_agent("front", "login", tools=[sdk.function_tool(login)], handoffs=[bank])
        async with client.task(task_id) as task:
            with adapter.durable(task, contracts={"send": APPROVAL}):
                assert (await sdk.Runner.run(front, "go")).final_output == "done"


async def test_openai_agents_that_run_in_turn_share_the_contracts(sdk, adapter, sdk_agent, client, task_id, pay, paid):
    first = sdk_agent("first", "login", tools=[sdk.function_tool(login)])
    with pytest.raises(ApprovalNeeded):
        async with client.task(task_id) as task:
            with adapter.durable(task, contracts={"pay": APPROVAL, "login": {}}):
                await sdk.Runner.run(first, "go")
                with adapter.durable(task, name="inner"):
                    await sdk.Runner.run(sdk_agent("bank", "pay", tools=[sdk.function_tool(pay)]), "go")
    assert paid == []


async def test_openai_agents_offers_no_hosted_tool_while_a_name_is_unmatched(sdk, adapter, sdk_agent, client, task_id):
    agent = sdk_agent("front", tools=[sdk.WebSearchTool()])
    with pytest.raises(UsageError, match="names search"):
        async with client.task(task_id) as task:
            with adapter.durable(task, contracts={"search": APPROVAL}):
                await sdk.Runner.run(agent, "go")
    assert (await client.get(task_id).show()).turns == 0


async def test_openai_agents_refuses_an_approval_inside_a_tool(sdk, adapter, sdk_agent, client, task_id, pay, paid):
    paying = sdk.function_tool(pay)

    @sdk.function_tool
    async def delegate() -> str:
        bank = sdk_agent("bank", "pay", tools=[paying])
        return (await sdk.Runner.run(sdk_agent("inner", "transfer_to_bank", handoffs=[bank]), "go")).final_output

    with pytest.raises(OutcomeUnknown):
        async with client.task(task_id) as task:
            with adapter.durable(task, contracts={"pay": APPROVAL}):
                await sdk.Runner.run(sdk_agent("front", "delegate", tools=[delegate, paying]), "go")
    assert paid == []


def test_langgraph_refuses_a_contract_that_would_be_ignored(pay):
    from deadreckon.adapters.langgraph import ledgered

    for tools in (ledgered([pay]), [tool(pay)]):
        with pytest.raises(UsageError, match="names pay, but that contract would be ignored"):
            ledgered(tools, {"pay": APPROVAL})


def test_langgraph_runs_no_ledgered_tool_outside_a_task(pay, paid):
    from deadreckon.adapters.langgraph import ledgered

    with pytest.raises(UsageError, match="only in a node of a durable graph"):
        ledgered([pay], {"pay": APPROVAL})[0].invoke({})
    assert paid == []
