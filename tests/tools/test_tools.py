"""`@tool`: schemas, validation, and contracts that make no sense."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest

from deadreckon import Call, tool
from deadreckon.errors import ToolError
from deadreckon.tools.definition import InvalidArguments


@dataclass
class Line:
    sku: str
    count: int = 1


class Address(pydantic.BaseModel):
    city: str


@tool(key_ttl=60)
def order(
    call: Call, lines: list[Line], to: Address, speed: Literal["slow", "fast"] = "slow", label: Path | None = None
):
    """Place an order."""
    return call.key


ORDER = {"lines": [{"sku": "a"}], "to": {"city": "Oslo"}}


def test_the_schema_comes_from_the_signature_and_hides_the_call():
    definition = order.definition
    assert (definition.name, definition.description) == ("order", "Place an order.")
    assert list(definition.parameters["properties"]) == ["lines", "to", "speed", "label", "repeat_of"]
    assert definition.parameters["required"] == ["lines", "to"]
    jsonschema.validate(ORDER, definition.parameters)


def test_arguments_arrive_as_their_annotations_say():
    arguments, _ = order.validate(ORDER | {"label": "a/b"})
    assert arguments == {"lines": [Line("a")], "to": Address(city="Oslo"), "speed": "slow", "label": Path("a/b")}


def test_calls_that_mean_the_same_compare_equal():
    spelt_out = {"speed": "slow", "to": {"city": "Oslo"}, "lines": [{"count": 1, "sku": "a"}]}
    assert order.validate(ORDER)[1] == order.validate(spelt_out)[1] != order.validate(ORDER | {"speed": "fast"})[1]


@pytest.mark.parametrize("wrong", [{"speed": "warp"}, {"lines": [{"sku": 1}]}, {"to": {}}, {"call": "x"}, {"extra": 1}])
def test_arguments_that_do_not_fit_are_refused(wrong):
    with pytest.raises(InvalidArguments, match=next(iter(wrong))):
        order.validate(ORDER | wrong)


def test_a_parameters_type_may_have_any_name_and_a_partial_needs_one():
    @dataclass
    class Arguments:
        count: int

    def act(given: Arguments):
        pass

    jsonschema.validate({"given": {"count": 1}}, tool(act).definition.parameters)
    with pytest.raises(ToolError, match="Pass name="):
        tool(partial(act))


def test_a_tool_is_still_a_function():
    assert order(Call("k"), [], Address(city="x")) == "k"


@pytest.mark.parametrize(
    ("terms", "reason"),
    [
        ({"settle_within": 5}, "no lookup"),
        ({"effect": "none", "key_ttl": 5}, "key_ttl means nothing"),
        ({"effect": "workspace", "on_unknown": "continue"}, "on_unknown means nothing"),
        ({"max_pause": 5}, "extends settle_within"),
        ({"effect": "read"}, "effect"),
        ({"key_ttl": 0}, "key_ttl"),
        ({"timeout": float("nan")}, "timeout"),
        ({"keyttl": 5}, "no option keyttl"),
        ({"name": "a b"}, "cannot name"),
    ],
)
def test_a_contract_that_makes_no_sense_is_refused_with_the_reason(terms, reason):
    def act():
        pass

    with pytest.raises(ToolError, match=reason):
        _ = tool(**terms)(act).contract


def test_functions_that_cannot_be_tools_or_their_companions():
    def generator():
        yield

    def opaque(thing: Exception):
        pass

    for function in (generator, opaque, lambda *values: None, lambda repeat_of: None):
        with pytest.raises(ToolError):
            tool(name="f")(function)
    with pytest.raises(ToolError, match="only an external tool has a lookup"):
        tool(effect="none", name="f")(lambda: None).lookup(list)
    with pytest.raises(ToolError, match="asks for \\['other'\\]"):
        tool(name="f")(lambda one: None).lookup(lambda other: [])
