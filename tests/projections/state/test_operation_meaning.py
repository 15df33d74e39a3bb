"""What the caller stated identifies an operation, and every attempt gets just what the first one got."""

import contextlib
import dataclasses
import uuid
from datetime import UTC, datetime

import anyio
import pytest
from pydantic import BaseModel, Field, SecretStr, field_validator

from deadreckon import Call, UsageError, tool
from support.bench import simulated
from support.scripts import DONE, use


def paying(got, default, *, lost=False):
    @dataclasses.dataclass
    class Terms:
        currency: str = "EUR" if default == 10 else "USD"
        reference: str = dataclasses.field(default_factory=lambda: str(uuid.uuid4()))

    @tool(key_ttl=3600, timeout=5)
    async def pay(to: str, terms: Terms, amount: int = default, api_key: str = f"key-{default}"):
        got.append(("pay", amount, *dataclasses.astuple(terms), api_key))
        if lost:
            await anyio.sleep_forever()

    @pay.lookup
    def find(terms, amount, api_key):
        got.append(("find", amount, *dataclasses.astuple(terms), api_key))
        return []

    @pay.undo
    def undo(terms, amount, api_key):
        got.append(("undo", amount, *dataclasses.astuple(terms), api_key))

    return pay


@simulated
async def test_a_default_that_changes_reaches_no_later_attempt_lookup_or_undo(bench):
    got = []
    await bench.submit([use("pay", to="ada", terms={}), DONE], paying(got, 10, lost=True))
    await bench.start_worker()
    await bench.until(lambda _: any(each[0] == "pay" for each in got))
    bench.deploy(paying(got, 500))

    assert await bench.restart() == "completed"
    await bench.command("undo", op="op-1")
    await bench.rest()

    assert {each[0] for each in got} == {"pay", "find", "undo"}
    assert {each[1:4] for each in got} == {got[0][1:4]}
    assert [each[4] for each in got if each[0] == "pay"] == ["key-10", "key-500"], "a credential is today's"
    assert not [e for e in bench.events() if b"key-10" in e.data and e.envelope.type != "tools_loaded"]


def simple(got, default):
    @tool(key_ttl=3600)
    def pay(to: str, amount: int = default):
        got.append(amount)

    return pay


@pytest.mark.parametrize(("first", "second"), [({}, {}), ({}, {"amount": 10}), ({"amount": 10}, {"amount": 10})])
@simulated
async def test_the_repeat_guard_sees_through_a_changed_default(bench, first, second):
    await bench.run([use("pay", to="a", **first), DONE, use("pay", to="a", **second), DONE], simple(got := [], 10))
    bench.worker.kill()
    bench.deploy(simple(got, 500))
    await bench.command("send", text="again")

    assert (await bench.restart(), got) == ("completed", [10])


@simulated
async def test_a_resend_does_not_get_what_the_tool_did_to_its_arguments(bench):
    got = []

    @tool(key_ttl=3600)
    def post(call: Call, body: dict):
        got.append(body["rows"].pop())
        if call.attempt == 1:
            raise TimeoutError

    await bench.run([use("post", body={"rows": [1, 2]}), DONE], post)
    assert got == [2, 2]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("first", "second", "same"),
    [({"amount": 10}, {"amount": 10}, True), ({}, {"amount": 10}, True), ({}, {"amount": 500}, False)],
)
async def test_a_name_stands_for_what_was_stated_and_sent(client, task_id, first, second, same):
    got = []
    async with client.task(task_id) as task:
        await task.call("pay", simple(got, 10), to="a", **first)
    with contextlib.nullcontext() if same else pytest.raises(UsageError, match="stands for op-1"):
        async with client.task(task_id) as task:
            await task.call("pay", simple(got, 500), to="a", **second)
    assert got == [10]


class Options(BaseModel):
    dry_run: bool = Field(False, alias="dryRun")
    when: datetime | None = None


class Login(BaseModel):
    password: SecretStr


class Wider(Options):
    force: bool = False


class Cents(BaseModel):
    amount: int

    @field_validator("amount")
    @classmethod
    def in_cents(cls, value):
        return 100 * value


class Hidden(BaseModel):
    limit: int = Field(1, exclude=True)


def taking(kind, got):
    def act(value):
        got.append(value)

    act.__annotations__ = {"value": kind} if kind else {}
    return tool(act)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Options, Options(dryRun=True, when=datetime(2026, 1, 1, tzinfo=UTC))),
        (list[Options], [Options(dryRun=True)]),
        (bytes, b"\xff"),
        (set[int], {1, 2}),
    ],
)
async def test_a_tool_gets_what_was_given(client, task_id, kind, value):
    async with client.task(task_id) as task:
        await task.call("a", taking(kind, got := []), value=value)
    assert got == [value]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Login, Login(password="hunter2")),
        (None, {"logins": [Login(password="hunter2")]}),
        (Options, {"dry_run": True}),
        (Options, Wider(force=True)),
        (Cents, Cents(amount=1)),
        (Hidden, Hidden(limit=9)),
        (None, b"\xff"),
    ],
)
async def test_what_would_arrive_as_something_else_is_refused(client, task_id, kind, value):
    async with client.task(task_id) as task:
        with pytest.raises(UsageError, match="the arguments of 'a'"):
            await task.call("a", taking(kind, got := []), value=value)
    assert got == []


@simulated
async def test_a_model_is_told_of_a_field_that_would_be_passed_over(bench):
    await bench.run(
        [use("act", value={"dry_run": True}), use("act", value={"dryRun": True}), DONE], taking(Options, got := [])
    )

    assert ("has no `dry_run`" in bench.results()[0], got) == (True, [Options(dryRun=True)])


@pytest.mark.parametrize(("tip", "resent"), [(None, True), (50, False)])
@simulated
async def test_a_resend_has_no_value_that_the_first_attempt_lacked(bench, tip, resent):
    got = []

    @tool(key_ttl=3600, timeout=5, name="pay")
    async def before(token: str = "USDC", author_name: str = "somebody"):
        got.append((token, author_name))
        await anyio.sleep_forever()

    @tool(key_ttl=3600, timeout=5, name="pay")
    async def after(token: str = "ETH", author_name: str = "another", tip: int | None = tip):
        got.append((token, author_name))

    await bench.submit([use("pay"), DONE], before)
    await bench.start_worker()
    await bench.until(lambda _: got)
    bench.deploy(after)

    assert await bench.restart() == ("completed" if resent else "completed_with_doubts")
    assert got == [("USDC", "somebody")] * (1 + resent)


@pytest.mark.anyio
async def test_a_private_attribute_is_refused_and_a_strict_model_arrives(client, task_id):
    class Order(BaseModel, strict=True):
        due: datetime
        _dry: bool = False

    @tool(key_ttl=60)
    def place(order: Order):
        return order.due.year

    order = Order(due=datetime(2030, 1, 1, tzinfo=UTC))
    async with client.task(task_id) as task:
        assert await task.call("a", place, order=order) == 2030
        order._dry = True
        with pytest.raises(UsageError, match="would not reach place as they are"):
            await task.call("b", place, order=order)
