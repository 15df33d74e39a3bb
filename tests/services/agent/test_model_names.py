"""The models that users are shown are current, by the word of the installed SDKs."""

import inspect
import re
from typing import get_args

import anthropic.types
import click
import genai_prices
import openai.types
import pytest
from anthropic._data import DEPRECATED_MODELS
from openai.types.shared import chat_model

from deadreckon.cli.main import cli
from support.docs import ROOT

NAME = re.compile(r"\b(?:gpt-|claude-(?!code\b)|(?<=[:\"`])o(?=\d))[a-z0-9]+(?:[.-][a-z0-9]+)*")
KNOWN = {"openai": get_args(openai.types.ChatModel), "anthropic": get_args(get_args(anthropic.types.Model)[0])}
# OpenAI's SDK says so only in the docstring that follows the type.
DEPRECATED = {*re.findall(r'"([\w.-]+)"', inspect.getsource(chat_model).partition('"""')[2]), *DEPRECATED_MODELS}


def faults(name):
    provider = "anthropic" if name.startswith("claude") else "openai"
    found = ["unknown"] * (name not in KNOWN[provider]) + ["deprecated"] * (name in DEPRECATED)
    try:
        genai_prices.calc_price(genai_prices.Usage(input_tokens=1), name, provider_id=provider)
    except LookupError:
        found.append("no price")
    return found


def help_texts(command, path="deadreckon"):
    context = click.Context(command)
    options = [getattr(each, "help", None) for each in command.params]
    yield f"{path} --help", "\n".join(filter(None, [command.help, command.epilog, *options]))
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from help_texts(command.get_command(context, name), f"{path} {name}")


def test_every_model_that_we_name_is_current():
    examples = [path for path in (ROOT / "examples").rglob("*.*") if path.is_file()]
    examples = [path for path in examples if not {"node_modules", "__pycache__"} & set(path.parts)]
    pages = [ROOT / "README.md", ROOT / "compose.yaml", *(ROOT / "docs").rglob("*.md"), *examples]
    texts = {str(path.relative_to(ROOT)): path.read_text() for path in pages} | dict(help_texts(cli))
    named = {(where, name) for where, text in texts.items() for name in NAME.findall(text)}

    assert {"README.md", "examples/own_loop.py", "deadreckon run --help"} <= {where for where, _ in named}
    assert [(where, name, faults(name)) for where, name in sorted(named) if faults(name)] == []


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("--model openai:gpt-5 --detach", "deprecated"),
        ('model="o3"', "deprecated"),
        ("Use anthropic:claude-sonnet-4-5.", "unknown"),
        ("`claude-opus-4-5`", "deprecated"),
        ("openai:gpt-0-none", "no price"),
    ],
)
def test_the_check_finds_a_model_that_is_not(text, fault):
    [name] = NAME.findall(text)
    assert fault in faults(name)
