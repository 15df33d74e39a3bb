"""What the adapters share."""

import pytest

from deadreckon import UsageError
from deadreckon.adapters import ledgered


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
