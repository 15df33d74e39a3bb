"""What every adapter must do in the same way. To run a program again is to enter its task again."""

import itertools

import pytest
from pydantic import BaseModel, Field

import deadreckon
from deadreckon import ApprovalNeeded, Rejected, UsageError
from support import frameworks
from support.scripts import DONE, use

pytestmark = [pytest.mark.slow, pytest.mark.anyio]
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])

LEGAL = "nul \0 line \u2028 end \x85 pair \U0001f600 marks \ufdd0\ufdefi10"
ODD = LEGAL + " half \ud83d."
SPELLED_OUT = LEGAL + " half \\ud83d."


@pytest.fixture(params=frameworks.ALL)
def run(request, client, task_id, model, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")

    async def run(*functions, contracts=None, prompt="go", streamed=False, client=client):
        async with client.task(task_id) as task:
            return await request.param(task, f"{model.url}/v1", functions, contracts, prompt, streamed)

    return run


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    def send(text: str, count: int = 1) -> str:
        """Send it."""
        sent.append((text, count))
        return "sent"

    return send


@both_ways
async def test_a_contract_under_a_wrong_name_is_an_error(run, model, send, sent, client, task_id, streamed):
    model.script = [use("send", text="a"), DONE]
    with pytest.raises(UsageError, match=r"names sned.*send"):
        await run(send, contracts={"sned": {"approval": True}}, streamed=streamed)
    with pytest.raises(ApprovalNeeded):
        await run(send, contracts={"send": {"approval": True}}, streamed=streamed)
    assert sent == []
    await client.get(task_id).approve("op-1")
    await run(send, contracts={"send": {"approval": True}}, streamed=streamed)
    assert sent == [("a", 1)]


async def test_a_wrong_name_is_an_error_though_no_tool_is_called(run, model, send):
    model.script = [DONE]
    with pytest.raises(UsageError, match="names sned"):
        await run(send, contracts={"sned": {"approval": True}})


@both_ways
async def test_odd_text_in_a_prompt_and_a_reply(run, model, send, streamed):
    model.script = [use("send", text="a") | ({} if streamed else {"text": ODD}), {"text": ODD}]  # text ends a stream
    first = await run(send, prompt=ODD, streamed=streamed)
    assert await run(send, prompt=ODD, streamed=streamed) == first
    assert first[-1] in (ODD, SPELLED_OUT) and model.answered == [1, 2]
    said = [message["content"] for message in model.requests[-1]["messages"][: 1 if streamed else 2]]
    assert set(said) == {SPELLED_OUT}


@both_ways
async def test_odd_arguments_reach_the_tool_exactly_or_not_at_all(run, model, send, sent, streamed):
    model.script = [use("send", text=ODD), use("send", text=LEGAL, count=10**30), DONE]
    first = await run(send, streamed=streamed)
    assert await run(send, streamed=streamed) == first
    assert (sent, model.answered) == ([(LEGAL, 10**30)], [1, 2, 3])


@both_ways
async def test_an_odd_call_id(run, model, send, sent, streamed):
    model.script = [{"calls": [{"tool": "send", "args": {"text": "a"}, "extra": {"id": "a\0 \u2028/*>\ud83d"}}]}, DONE]
    first = await run(send, streamed=streamed)
    assert (await run(send, streamed=streamed), sent, model.answered) == (first, [("a", 1)], [1, 2])


@pytest.mark.parametrize("result", [ODD, {ODD: [ODD, 10**30]}, Rejected(ODD)], ids=["text", "nested", "error"])
async def test_an_odd_result(run, model, sent, client, task_id, result):
    def act():
        """Act."""
        sent.append("act")
        if isinstance(result, Exception):
            raise result
        return result

    model.script = [use("act"), DONE]
    first = await run(act)
    assert (await run(act), sent) == (first, ["act"])
    assert "\\ud83d" in model.results()[0] and (str(10**30) in model.results()[0]) == isinstance(result, dict)
    [op] = (await client.get(task_id).show()).operations
    assert op.state == ("failed" if isinstance(result, Exception) else "confirmed")


@pytest.mark.parametrize("first", [10, None])
async def test_a_resend_has_the_defaults_of_the_first_attempt(run, model, sent, client, task_id, first):
    from deadreckon.adapters.ledgered import current_call

    def paying(default):
        def pay(to: str, amount: int | None = default) -> str:
            """Pay."""
            sent.append((current_call().key, to, amount))
            if default == first:
                raise TimeoutError("no reply")
            return "paid"

        return pay

    model.script = [use("pay", to="ann"), DONE]
    with pytest.raises(deadreckon.OutcomeUnknown):
        await run(paying(first))
    await client.get(task_id).resolve("op-1", "not-happened", "not in the books", retry=True)
    await run(paying(500))
    assert sent == [(sent[0][0], "ann", first)] * 2


async def test_a_resend_has_the_first_defaults_inside_an_argument(run, model, sent, client, task_id):
    def paying(default):
        class Order(BaseModel):
            to: str
            amount: int = default

        def pay(order: Order, note: str) -> str:
            """Pay."""
            sent.append(order.amount)
            if len(sent) == 1:
                raise TimeoutError("no reply")
            return "paid"

        return pay

    model.script = [use("pay", order={"to": "ann"}, note="rent"), DONE]
    with pytest.raises(deadreckon.OutcomeUnknown):
        await run(paying(10))
    await client.get(task_id).resolve("op-1", "not-happened", "not in the books", retry=True)
    await run(paying(500))
    assert sent == [10, 10]


async def test_a_resend_has_the_default_that_a_factory_made_first(run, model, sent, client, task_id):
    numbers = itertools.count()

    def pay(to: str, invoice: int = Field(default_factory=lambda: next(numbers))) -> str:
        """Pay."""
        sent.append(invoice)
        if len(sent) == 1:
            raise TimeoutError("no reply")
        return "paid"

    model.script, terms = [use("pay", to="ann"), DONE], {"key_ttl": 600, "approval": True}
    with pytest.raises(ApprovalNeeded):
        await run(pay, contracts={"pay": terms})
    await client.get(task_id).approve("op-1")
    await run(pay, contracts={"pay": terms})
    assert sent == [sent[0]] * 2


@both_ways
async def test_the_limit_on_turns_holds(run, model, send, sent, streamed):
    model.script = [use("send", text="a"), use("send", text="b"), DONE]
    for _ in range(2):
        async with deadreckon.connect(max_turns=1) as limited:
            with pytest.raises(deadreckon.DeadreckonError, match=r"max.turns"):
                await run(send, client=limited, streamed=streamed)
        assert model.answered == [1]
    async with deadreckon.connect(max_turns=3) as raised:
        await run(send, client=raised, streamed=streamed)
    assert (sent, model.answered) == ([("a", 1), ("b", 1)], [1, 2, 3])


async def test_langgraph_keeps_odd_values_of_its_state(client, task_id):
    from typing import Any, TypedDict

    from langgraph.graph import START, StateGraph
    from langgraph.types import Send

    from deadreckon.adapters.langgraph import durable

    class State(TypedDict, total=False):
        given: Any
        made: Any

    odd = {ODD: [ODD, "?", -(10**30), {ODD}]}
    builder = StateGraph(State).add_node("node", lambda state: {"made": state["given"]})
    graph = builder.add_conditional_edges(START, lambda state: Send("node", state)).compile()
    for _ in range(2):
        async with client.task(task_id) as task:
            kept = durable(graph, task)
            assert await kept.ainvoke({"given": odd}) == {"given": odd, "made": odd}
            history = [each async for each in kept.aget_state_history({"configurable": {"thread_id": task_id}})]
            assert history[0].values["made"] == odd
