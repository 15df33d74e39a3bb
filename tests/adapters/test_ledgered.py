"""What the adapters share."""

import json
import math
from datetime import date

import pytest

from deadreckon import Call, UsageError, tool
from deadreckon.adapters import ledgered
from deadreckon.adapters.ledgered import VERSION, checked_version
from deadreckon.errors import Refused


def test_names_that_must_change_stay_apart():
    names = ["a_b", "a.b", "a b", "", "ü", "x" * 64 + "1", "x" * 64 + "2", "\ud800"]
    taken = [ledgered.tool_for(name, print).name for name in names]
    assert (taken[0], len(set(taken))) == ("a_b", len(names))


@pytest.mark.parametrize(
    ("terms", "offered"),
    [({}, True), ({"key_ttl": 9}, True), ({"effect": "none"}, False), ({"repeatable": True}, False)],
)
def test_only_guarded_tools_offer_repeat_of(terms, offered):
    schema = ledgered.schema_for(ledgered.tool_for("t", print, {"t": terms}), {"properties": {"a": {}}})
    assert list(schema["properties"]) == ["a", "repeat_of"][: 1 + offered]


def test_misuse_says_what_to_write():
    with pytest.raises(UsageError, match="key_ttl"):
        ledgered.tool_for("t", print, {"t": "external"})
    with pytest.raises(UsageError, match="reserved"):
        ledgered.schema_for(ledgered.tool_for("t", print), {"properties": {"repeat_of": {}}})
    with pytest.raises(UsageError, match="inside a tool"):
        ledgered.current_call()
    with pytest.raises(ImportError, match=r"deadreckon\[extra\]"), ledgered.needs_extra("extra"):
        __import__("no_such_framework")


def test_a_borrowed_lookup_gets_arguments_as_its_own_tool_would():
    @tool
    def book(day: date, seats: int = 2):
        pass

    @book.lookup
    def find(day: date, seats: int, note: str = ""):
        return [day, seats, note]

    lookup = ledgered.tool_for("t", print, {"t": book}).lookup_signature
    assert lookup.bind(Call("k"), {"day": "2026-01-02", "note": "n"})() == [date(2026, 1, 2), 2, "n"]
    with pytest.raises(ValueError, match="date"):
        lookup.bind(Call("k"), {"day": "soon"})()


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_model_is_told_of_arguments_that_cannot_be_stored(client, task_id):
    async with client.task(task_id) as task:
        for value in (math.nan, "\ud83d", json.loads("[" * 100 + "]" * 100)):
            outcome = await ledgered.perform(task, "call", ledgered.tool_for("t", print), {"a": value})
            assert outcome.failed and outcome.text.startswith("Not run")


def test_a_record_of_a_later_format_is_refused():
    assert checked_version("run", {"version": VERSION, "x": 1})["x"] == 1
    with pytest.raises(Refused, match=r"'run' has format 2.*Upgrade"):
        checked_version("run", {"version": 2})
