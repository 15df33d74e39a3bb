"""The LangGraph adapter, on a real stack. The framework is imported by a fixture, to keep collection quick."""

import asyncio
import dataclasses
import datetime
import itertools
import json
import math
import operator
import random
import sys
import threading
from types import SimpleNamespace
from typing import Annotated, TypedDict

import pytest

import deadreckon
from deadreckon import OutcomeUnknown, Rejected, UsageError, tool
from deadreckon.adapters.ledgered import current_call
from deadreckon.errors import Refused
from support import kill_and_wipe
from support.docs import python_blocks
from support.scripts import DONE, call, turn, use

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

GO = {"messages": "go"}


@pytest.fixture
def lg(model, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import Command, interrupt

    from deadreckon.adapters.langgraph import Checkpointer, durable, ledgered, recorded

    chat = recorded(ChatOpenAI(model="m", base_url=f"{model.url}/v1", api_key="k", max_retries=0, stream_usage=True))

    def agent(*tools, **contracts):
        return create_agent(chat, ledgered(tools, contracts))

    def graph(node, state=MessagesState):
        return StateGraph(state).add_node("node", node).add_edge(START, "node").compile()

    named = [agent, graph, Checkpointer, durable, ledgered, recorded, Command, interrupt, MessagesState, StateGraph]
    return SimpleNamespace(chat=chat, START=START, **{each.__name__: each for each in named})


@pytest.fixture
def run(stack, task_id):
    """One run of a program, with the blocking client."""
    with deadreckon.connect() as client:

        def run(program, task=task_id):
            with client.task(task) as entered:
                return program(entered)

        run.show, run.client = lambda: client.get(task_id).show(), client
        yield run


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    def send(text: str) -> str:
        """Send it."""
        sent.append(text)
        return f"sent {text}"

    return send


class Crash(BaseException):
    pass


def texts(state):
    return [message.text for message in state["messages"]]


def states(summary):
    return [op.state for op in summary.operations]


def test_the_example_survives_a_kill_and_a_wipe(rig, service, model):
    kill_and_wipe.check(rig, service, model, "langgraph_agent.py")


def test_a_finished_program_repeats_nothing_and_gets_the_same_results(lg, run, model, send, sent):
    model.script = [turn(call("send", text="a"), call("send", text="b")), DONE, use("send", text="c"), DONE]

    def program(task):
        agent = lg.durable(lg.agent(send), task)
        first = agent.invoke(GO)
        agent.update_state({"configurable": {"thread_id": task.id}}, {"messages": "aside"})
        return first, agent.invoke(GO, version="v2"), agent.get_state({"configurable": {"thread_id": task.id}}).values

    first = run(program)
    assert run(program) == first
    assert texts(first[0]) == ["go", "", "sent a", "sent b", "done"]
    assert texts(first[2])[5:] == ["aside", "go", "", "sent c", "done"]
    assert (sorted(sent), model.answered) == (["a", "b", "c"], [1, 2, 3, 4])
    used = [message.usage_metadata for message in first[2]["messages"] if message.type == "ai"]
    assert run.show().turns == 4
    assert run.show().tokens["input"] == sum(usage["input_tokens"] for usage in used) > 0


async def test_an_async_stream_is_recorded_and_its_tools_get_their_key(lg, client, task_id, model):
    model.script, keys = [use("pay", cents=1), DONE], []

    async def pay(cents: int) -> dict:
        """Pay."""
        keys.append((current_call().key, asyncio.get_running_loop()))
        if len(keys) == 1:
            raise TimeoutError
        return {"paid": cents}

    async def program():
        async with client.task(task_id) as task:
            agent = lg.durable(lg.agent(pay, pay={"key_ttl": 600}), task)
            return [chunk async for chunk in agent.astream(GO, stream_mode=["messages", "values"])]

    first = await program()
    assert sum(mode == "messages" for mode, _ in first) > 4
    assert texts(first[-1][1]) == ["go", "", '{"paid": 1}', "done"]
    assert await program() == first[-1:]
    assert keys == [(keys[0][0], asyncio.get_running_loop())] * 2
    assert (model.answered, (await client.get(task_id).show()).turns) == ([1, 2], 2)


@pytest.mark.parametrize("nested", [False, True])
def test_a_node_that_starts_over_repeats_no_turn_and_no_call(lg, run, model, send, sent, nested):
    model.script, crashes = [DONE, DONE], [Crash()]
    [ledgered] = lg.ledgered([send])

    def node(state):
        asked = [*state["messages"], lg.chat.invoke(state["messages"])]
        samples = [lg.chat.invoke(asked), *lg.chat.stream(asked)]
        receipt = ledgered.invoke({"text": "a"})
        if crashes:
            raise crashes.pop()
        return {"messages": [samples[0], receipt]}

    graph = lg.graph(lg.graph(node) if nested else node)
    with pytest.raises(Crash):
        run(lambda task: lg.durable(graph, task).invoke(GO))
    assert texts(run(lambda task: lg.durable(graph, task).invoke(GO))) == ["go", "a summary", "sent a"]
    assert (len(model.requests), sent) == (3, ["a"])


def test_an_interrupt_in_a_tool_is_no_unknown_and_each_answer_reaches_its_own_question(lg, run, sent):
    def ask(text: str) -> str:
        """Send, if a person agrees."""
        sent.append((text, lg.interrupt(text)))
        return "asked"

    [ledgered] = lg.ledgered([ask])
    graph = lg.graph(lambda _: {"messages": [ledgered.invoke({"text": text}) for text in "ab"]})
    inputs = [GO, lg.Command(resume="yes"), lg.Command(resume="no")]

    for count in (1, 2, 3, 3):
        results = run(lambda task, count=count: [*map(lg.durable(graph, task).invoke, inputs[:count])])
        assert [result["__interrupt__"][0].value for result in results[:2]] == ["a", "b"][:count]
    assert (texts(results[2]), sent) == (["go", "asked", "asked"], [("a", "yes"), ("b", "no")])
    assert states(run.show()) == ["failed", "confirmed"] * 2


@pytest.mark.parametrize("is_stored_late", [False, True])
def test_an_answer_is_not_given_twice_after_a_crash(lg, run, monkeypatch, is_stored_late):
    from langgraph._internal._constants import NULL_TASK_ID, RESUME

    from deadreckon.adapters.langgraph.checkpointer import Checkpointer

    put_writes, first_is_stored = Checkpointer.put_writes, threading.Event()

    def in_order(saver, config, writes, task_id, task_path=""):
        """The person's answer, and the node's note that it has taken it."""
        is_answer = any(channel == RESUME for channel, _ in writes)
        assert not (is_answer and (task_id == NULL_TASK_ID) == is_stored_late) or first_is_stored.wait(30)
        put_writes(saver, config, writes, task_id, task_path)
        if is_answer:
            first_is_stored.set()

    monkeypatch.setattr(Checkpointer, "put_writes", in_order)
    graph = lg.graph(lambda _: {"messages": [lg.interrupt("first"), lg.interrupt("second")]})

    def program(task, crash=False):
        durable = lg.durable(graph, task)
        durable.invoke(GO)
        with monkeypatch.context() as patch:
            if crash:  # the second question is stored, and the invocation's end is not
                patch.setattr("deadreckon.adapters.langgraph.graph._Stream.end", lambda *_, **__: sys.exit())
            return durable.invoke(lg.Command(resume="yes"))

    with pytest.raises(SystemExit):
        run(lambda task: program(task, crash=True))
    assert run(program)["__interrupt__"][0].value == "second"


def test_commands_artifacts_and_injected_arguments_pass_through(lg, run, model):
    from langchain.tools import ToolRuntime
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import tool as native

    @native(response_format="content_and_artifact")
    def draw() -> tuple:
        """Draw."""
        return "drawn", b"\xff"

    def count(runtime: ToolRuntime):
        """Count."""
        reply = ToolMessage(str(len(runtime.state["messages"])), tool_call_id=runtime.tool_call_id)
        return lg.Command(update={"messages": [reply]})

    model.script = [use("draw"), use("count"), DONE]
    state = run(lambda task: lg.durable(lg.agent(draw, count), task).invoke(GO))
    assert (texts(state), state["messages"][2].artifact) == (["go", "", "drawn", "", "4", "done"], b"\xff")
    assert [[*each["function"]["parameters"]["properties"]] for each in model.requests[0]["tools"]] == [
        ["repeat_of"]
    ] * 2


@pytest.mark.parametrize("form", ["invoke", "ainvoke"])
async def test_an_exception_is_unknown_even_if_langchain_would_make_it_text(lg, client, task_id, model, sent, form):
    from langchain_core.tools import StructuredTool, ToolException
    from langgraph.prebuilt import ToolNode, tools_condition

    def send(text: str) -> str:
        """Send."""
        sent.append(text)
        raise ToolException("timed out")

    tools = lg.ledgered([StructuredTool.from_function(send, handle_tool_error=True)])
    builder = lg.StateGraph(lg.MessagesState).add_node("tools", ToolNode(tools, handle_tool_errors=True))
    builder.add_node("ask", lambda state: {"messages": lg.chat.bind_tools(tools).invoke(state["messages"])})
    builder.add_edge(lg.START, "ask").add_conditional_edges("ask", tools_condition).add_edge("tools", "ask")
    model.script = [use("send", text="a"), DONE]

    async def program():
        async with client.task(task_id) as task:
            graph = lg.durable(builder.compile(), task)
            return await (graph.ainvoke(GO) if form == "ainvoke" else asyncio.to_thread(graph.invoke, GO))

    for _ in range(2):
        with pytest.raises(OutcomeUnknown):
            await program()
    assert (sent, model.answered, states(await client.get(task_id).show())) == (["a"], [1], ["unknown"])
    await client.get(task_id).resolve("op-1", "happened", note="seen")
    assert (texts(await program())[-1], sent) == ("done", ["a"])


def test_the_model_hears_of_bad_arguments_rejections_and_repeats(lg, run, model, send, sent):
    @tool
    def refuse(text: str):
        """Refuse."""
        raise Rejected("no room")

    again = [use("send", text="a"), use("send", text="a"), use("send", text="a", repeat_of="op-1")]
    model.script = [*again, use("send", txt="b"), use("refuse", text="c"), use("refuse", text=1), DONE]
    state = run(lambda task: lg.durable(lg.agent(send, refuse), task).invoke(GO))
    results = [message for message in state["messages"] if message.type == "tool"]
    assert [result.status for result in results] == ["success", "error", "success", "error", "error", "error"]
    assert "repeat_of" in results[1].text and "no room" in results[4].text
    assert sent == ["a", "a"]


def test_a_stream_that_was_left_at_an_interrupt_replays(lg, run):
    graph = lg.graph(lambda _: {"messages": lg.interrupt("?")})

    def program(task):
        durable = lg.durable(graph, task)
        asked = next(chunk for chunk in durable.stream(GO) if "__interrupt__" in chunk)
        return asked, durable.invoke(lg.Command(resume="yes"))

    assert run(program) == run(program)


def test_the_same_input_in_a_later_run_is_new_if_it_has_a_name(lg, run):
    graph = lg.graph(lambda _: {"messages": "ok"})
    for name, length in [("monday", 2), ("monday", 2), ("tuesday", 4)]:
        config = {"configurable": {"invocation": name}}
        assert len(texts(run(lambda task, config=config: lg.durable(graph, task).invoke(GO, config)))) == length


def test_misuse_says_what_to_write(lg, run, send):
    def program(task):
        graph = lg.graph(lambda state: {"messages": str(1 / (len(state["messages"]) - 1))})
        durable = lg.durable(graph, task)
        with pytest.raises(ZeroDivisionError):
            durable.invoke(GO)
        durable.invoke({"messages": "other"})
        with pytest.raises(Refused, match="moved on"):
            durable.invoke(GO)
        for mistake, remedy in [
            (lambda: durable.invoke(GO, durability="async"), "Leave durability= out"),
            (lambda: lg.agent(send).invoke(GO), r"Write durable\(graph, task\)"),
            (lambda: lg.durable(graph.builder, task), "compile"),
            (lambda: lg.durable(graph, run.client), "client.task"),
            (lambda: lg.ledgered([send], {"sned": {}}), "sned"),
            (lambda: lg.recorded(lg.chat.bind_tools([send])), "bind tools to the result"),
        ]:
            with pytest.raises(UsageError, match=remedy):
                mistake()

    run(program)


@dataclasses.dataclass
class Named:
    count: int


@dataclasses.dataclass
class Stranger:
    count: int


class Holder(TypedDict):
    named: Named
    anything: Annotated[list, operator.add]


def test_values_come_back_as_they_were_and_only_named_types_are_built(lg, run, task_id):
    odd = [{"$": "part", "v": "x"}, {1: b"\0", (1, 2): math.inf}, {3}, datetime.date(2020, 1, 2), 2**63, -0.0, "\0é"]
    odd += [dict.fromkeys(map(str, range(40)), "x" * 200), [[None] * 200] * 2, 1.0]
    graph = lg.graph(lambda _: {"named": Named(1), "anything": [*odd, Stranger(2)]}, Holder)
    run(lambda task: lg.durable(graph, task).invoke({"anything": []}))

    def read(task, **options):
        return lg.durable(graph, task, **options).get_state({"configurable": {"thread_id": task_id}}).values

    assert repr(run(read)) == repr({"named": Named(1), "anything": [*odd, {"count": 2}]})
    assert run(lambda task: read(task, allow=[Stranger]))["anything"][-1] == Stranger(2)
    with pytest.raises(TypeError, match="not msgpack serializable"):
        run(lambda task: lg.durable(graph, task).invoke({"anything": [object()]}))


def test_a_result_keeps_its_schema_and_a_pruned_thread_its_delta_channel(lg, run, task_id):
    from langgraph.channels import DeltaChannel

    class Deltas(TypedDict):
        seen: Annotated[list, DeltaChannel(lambda seen, writes: [*(seen or ()), *itertools.chain(*writes)])]

    def program(task):
        named = lg.durable(lg.graph(lambda _: {"count": 2}, Named), task)
        deltas, config = lg.durable(lg.graph(lambda _: {"seen": [1]}, Deltas), task), {"configurable": {"thread_id": 7}}
        deltas.invoke({"seen": [0]}, config)
        deltas.checkpointer.prune([7])
        return named.invoke(Named(1), version="v2").value, deltas.get_state(config).values

    assert run(program) == run(program) == (Named(2), {"seen": [0, 1]})


def test_the_manual_s_example_runs_twice_and_sends_once(rig, model):
    [block] = [block for block in python_blocks("adapters.md") if "adapters.langgraph" in block]
    model.script = [use("send_mail", to="ops"), DONE]
    command = [sys.executable, "-c", block]
    first, second = (rig.launch(command, {"LANGSMITH_TRACING": "false"}).wait().out for _ in range(2))
    assert ("to ops" in first, first.split()[-1], second.split(), model.answered) == (True, "done", ["done"], [1, 2])


def test_a_deleted_thread_is_gone_for_langgraph_and_stays_in_the_log(lg, run, task_id):
    graph, config = lg.graph(lambda _: {"messages": "a private word"}), {"configurable": {"thread_id": task_id}}
    run(lambda task: lg.durable(graph, task).invoke(GO))
    run(lambda task: lg.Checkpointer(task).delete_thread(task_id))
    assert run(lambda task: lg.Checkpointer(task).get_tuple(config)) is None
    assert any("a private word" in json.dumps(event.body) for event in run.client.get(task_id).events())


def test_a_secret_in_the_state_is_masked(lg, rig, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", secret := "sk-" + "q7" * 20)
    graph = lg.graph(lambda _: {"messages": f"the key is {secret}" + "." * 200})
    with deadreckon.connect(home=rig.env["DEADRECKON_HOME"]) as client:
        for _ in range(2):
            with client.task("t") as task:
                state = lg.durable(graph, task).invoke(GO)
    assert texts(state)[1].startswith("the key is [secret OPENAI_API_KEY]...")


def test_the_log_grows_with_the_new_messages_and_not_with_the_history(lg, rig, model):
    words, home, sizes = random.Random(1), rig.root / "home", []

    def fetch(page: int) -> str:
        """Fetch."""
        if page % 15 == 0:  # the stream's files, and any blobs of large payloads
            files = [path for path in home.rglob("*") if path.is_file() and "projections" not in path.parts]
            sizes.append(sum(path.stat().st_size for path in files))
        return words.randbytes(1000).hex()

    model.script = [*(use("fetch", page=page) for page in range(61)), DONE]
    with deadreckon.connect(home=home) as client, client.task("t") as task:
        state = lg.durable(lg.agent(fetch, fetch={"effect": "none"}), task).invoke(GO)
    growth = [later - earlier for earlier, later in itertools.pairwise(sizes)]
    print(growth)
    assert len(state["messages"]) == 124
    assert 15 * 2000 < growth[-1] < growth[0] * 1.1  # a copy of the history in each step would multiply it


def test_reading_a_long_list_visits_each_part_once(lg):
    from msgspec import msgpack

    from deadreckon.adapters.langgraph.parts import Packer, unpack

    class Counting(dict):
        reads = 0

        def __getitem__(self, name):
            self.reads += 1
            return super().__getitem__(name)

    parts, items = Counting(), []
    for number in range(1050):  # deeper than Python's stack
        items.append(f"{number:0200}")
        packed = (packer := Packer(parts)).pack(msgpack.encode(items))
        parts |= packer.new
    parts.reads = 0
    assert msgpack.decode(unpack(packed, parts)) == items
    assert parts.reads == 2 * len(items)


def test_a_node_that_is_retried_keeps_its_receipts_and_tries_a_refused_call_anew(lg, run, sent):
    from langgraph.types import RetryPolicy

    refusals, blips = [Rejected("not yet")], [ConnectionError()]

    def send(text: str) -> str:
        """Send it."""
        if text == "b" and refusals:
            raise refusals.pop()
        sent.append(text)
        return f"sent {len(sent)}"

    (ledgered,) = lg.ledgered([send], {"send": {"repeatable": True}})

    def node(_):
        receipts = [ledgered.invoke({"text": text}) for text in "aab"]
        if blips:
            raise blips.pop()
        return {"messages": receipts}

    retry = RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)
    builder = lg.StateGraph(lg.MessagesState).add_node("node", node, retry_policy=retry)
    graph = builder.add_edge(lg.START, "node").compile()

    assert texts(run(lambda task: lg.durable(graph, task).invoke(GO))) == ["go", "sent 1", "sent 2", "sent 3"]
    assert (sent, states(run.show())) == (["a", "a", "b"], ["confirmed", "confirmed", "failed", "confirmed"])


def test_a_nodes_own_call_may_have_numbers_as_keys(lg, run):
    def total(counts: dict[int, int]) -> str:
        """Add them."""
        return str(sum(key * count for key, count in counts.items()))

    graph = lg.graph(lambda _: {"messages": lg.ledgered([total])[0].invoke({"counts": {2: 3}})})
    assert texts(run(lambda task: lg.durable(graph, task).invoke(GO))) == ["go", "6"]


def test_a_borrowed_undo_gets_what_the_tool_returned(lg, run, model, sent, task_id):
    @tool(name="send")
    def contract(text: str):
        pass

    @contract.undo
    def retract(receipt: dict):
        sent.append(receipt)

    def send(text: str) -> dict:
        """Send it."""
        return {"text": text, "id": 1}

    def program(task):
        own = lg.graph(lambda _: {"messages": lg.ledgered([send], {"send": contract})[0].invoke({"text": "b"})["text"]})
        told = texts(lg.durable(lg.agent(send, send=contract), task).invoke(GO))[2]
        lg.durable(own, task).invoke(GO, {"configurable": {"thread_id": "own"}})
        return told

    model.script = [use("send", text="é"), DONE]
    assert run(program) == run(program) == '{"text": "é", "id": 1}'
    for op in ("op-1", "op-2"):
        run.client.get(task_id).undo(op)
    with run.client.task(task_id, tools=[contract]):
        pass
    assert sent == [{"text": "é", "id": 1}, {"text": "b", "id": 1}]
