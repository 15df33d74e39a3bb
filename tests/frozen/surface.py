"""What the manual shows, one fact a line. `python tests/frozen/surface.py` adds what is new to surface.txt.

A line that ends in a list of what something `requires` may come to require less. Any other must stay as it is.
"""

import ast
import dataclasses
import inspect
import re
import subprocess
import sys
import tempfile
import textwrap
import typing
from functools import cache
from importlib import import_module
from pathlib import Path

import click
import msgspec
from msgspec import inspect as types

from deadreckon import errors
from deadreckon.cli.main import cli
from deadreckon.client import endings
from deadreckon.client.handle import Event
from deadreckon.config import settings
from deadreckon.projections.audit.verification import Verdict
from deadreckon.projections.views.inventory import Inventory
from deadreckon.projections.views.report.assembly import Report
from deadreckon.projections.views.summary import Summary
from deadreckon.schemas import json_schema, subjects
from deadreckon.schemas.commands import COMMANDS, Reply
from deadreckon.schemas.envelope import Envelope
from deadreckon.schemas.events import BODIES
from deadreckon.schemas.signals import Live, Notice
from deadreckon.services.agent.replay import Replay
from deadreckon.services.executor.loading import BUILT_IN
from deadreckon.services.projector import segments, shipped

PINNED = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[2]
MANUAL = tuple(ROOT.glob("docs/**/*.md"))
PYTHON_PAGES = tuple(
    page for page in MANUAL if page.stem in ("python", "programs", "contracts", "adapters", "toolbox", "reports")
)
SHOWN_IN = {"adapter": PYTHON_PAGES, "python": PYTHON_PAGES, "output": MANUAL, "sql": MANUAL}
# A program gets these objects without naming their classes.
_HANDED_OUT = re.compile("(Blocking)?(Client|Task|TaskHandle|Child)|Event|Tool|Program")
UPDATE = "uv run python tests/frozen/surface.py"
_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__aiter__", "__await__")
_REQUIRES = " requires: "


def _requires(what, names):
    return f"{what}{_REQUIRES}{' '.join(names) or '-'}"


def _default(value):
    """Only plain values, whose spelling does not depend on Python's version."""
    is_plain = isinstance(value, str | int | float | bool | None) or value == ()
    return f" = {value!r}" if is_plain else ""


def _is_ours(thing):
    return thing.__module__.startswith("deadreckon")


def _choices(what, annotation):
    if typing.get_origin(annotation) is typing.Literal:
        yield from (f"{what} may be {choice!r}" for choice in typing.get_args(annotation))
    elif typing.get_origin(annotation) is typing.Union:
        for member in typing.get_args(annotation):
            yield from _choices(what, member)


def _function(name, function, skip=0):
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield _requires(f"{name}(){' is async and' if is_async else ''}", required)
    for form in (function, *typing.get_overloads(function)):
        for place, each in enumerate(list(inspect.signature(form).parameters.values())[skip:], 1):
            if typing.get_origin(each.annotation) is typing.Unpack:
                for key, annotation in typing.get_args(each.annotation)[0].__annotations__.items():
                    yield f"{name}({key}) by name"
                    yield from _choices(f"{name}({key})", annotation)
            elif each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                yield f"{name}({'*' if each.kind is each.VAR_POSITIONAL else '**'})"
            else:
                what = f"{name}({each.name})"
                yield from _choices(what, each.annotation)
                ways = {each.KEYWORD_ONLY: "by name", each.POSITIONAL_ONLY: f"at {place}"}
                yield f"{what} {ways.get(each.kind, f'by name or at {place}')}{_default(each.default)}"


@cache
def _attributes(kind):
    """Those that the class declares, and those that its methods set."""
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind))))
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return [*inspect.get_annotations(kind), *(node.attr for node in stored if ast.unparse(node.value) == "self")]


def _class(name, kind):
    yield name
    ours = [base for base in kind.__mro__ if _is_ours(base)]
    if issubclass(kind, BaseException):
        public = (base for base in kind.__mro__[1:-1] if not base.__name__.startswith("_"))
        yield from (f"{name} is a {base.__name__}" for base in public)
        yield f"{name} is {'' if issubclass(kind, Exception) else 'not '}caught by except Exception"
        yield from [f"{name}.code = {kind.code!r}"] if hasattr(kind, "code") else []
    if not _HANDED_OUT.fullmatch(kind.__name__) and any("__init__" in vars(base) for base in ours):
        yield from _function(name, kind.__init__, skip=1)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in {*fields, *(each for base in ours for each in (*vars(base), *_attributes(base)))}:
        if member in _PROTOCOLS:
            yield f"{name}.{member}"
        elif not member.startswith("_") and not member.endswith("signature"):  # a tool's signatures serve the executor
            value = inspect.getattr_static(kind, member, None)
            yield from _function(f"{name}.{member}", value, 1) if inspect.isfunction(value) else [f"{name}.{member}"]


def _module(name, names=None):
    module = import_module(name)
    for member in names or module.__all__:
        value = getattr(module, member)
        value = getattr(value, "function", value)  # a tool takes its function's arguments
        yield from (_class if inspect.isclass(value) else _function)(f"{name}.{member}", value)


def python():
    yield from _module("deadreckon")
    yield from _module("deadreckon.toolbox")
    yield from _module("deadreckon.errors", [name for name, value in vars(errors).items() if _is_error(value)])


def _is_error(value):
    return inspect.isclass(value) and issubclass(value, BaseException)


def adapter():
    yield from _module("deadreckon.adapters.ledgered", ["current_call"])
    for framework in ("langgraph", "openai_agents", "pydantic_ai"):
        yield from _module(f"deadreckon.adapters.{framework}")


def command(node=cli, name="deadreckon"):
    arguments = [each for each in node.params if isinstance(each, click.Argument)]
    labels = {each: f"<{place}>" for place, each in enumerate(arguments, 1)}
    yield _requires(name, [labels.get(each) or max(each.opts, key=len) for each in node.params if each.required])
    for each in node.params:
        for spelling in [labels[each]] if each in labels else (*each.opts, *each.secondary_opts):
            is_flag, is_choice = getattr(each, "is_flag", False), isinstance(each.type, click.Choice)
            takes = "" if is_flag else " CHOICE" if is_choice else f" {each.type.name.split()[0].upper()}"
            repeats = "..." if each.multiple or each.nargs == -1 else ""
            has_default = not is_flag and each.default not in (None, ())
            yield f"{name} {spelling}{takes}{repeats}{_default(each.default) if has_default else ''}"
            yield from (f"{name} {spelling} may be {choice}" for choice in (each.type.choices if is_choice else ()))
    if isinstance(node, click.Group):
        context = click.Context(node)
        for word in node.list_commands(context):
            if not (below := node.get_command(context, word)).hidden:
                yield from command(below, f"{name} {word}")


def exit_status():
    yield from (f"{status} = {number}" for status, number in endings.EXIT_STATUS.items())
    yield f"not finished = {endings.NOT_FINISHED}"
    for case, words in (("usage", ["--no-such-flag"]), ("error", ["audit", "verify", __file__])):
        yield f"{case} = {subprocess.run([sys.executable, '-m', 'deadreckon', *words], capture_output=True).returncode}"


def variable():
    class Watched(dict):
        def get(self, name, default=None):
            asked.append(name)
            return super().get(name, default)

    asked = []
    with tempfile.NamedTemporaryFile() as empty:
        settings.load(Watched(DEADRECKON_CONFIG=empty.name))
    return asked


def _forms(kind, structs):
    """Each form that a value may take, so that one more is an addition. Structs are left in `structs`."""
    match kind:
        case types.Metadata():
            return _forms(kind.type, structs)
        case types.UnionType():
            return [form for member in kind.types for form in _forms(member, structs)]
        case types.LiteralType():
            return [*map(repr, kind.values)]
        case types.CollectionType():
            return [f"list of {form}" for form in _forms(kind.item_type, structs)]
        case types.DictType():
            return [f"table of {form}" for form in _forms(kind.value_type, structs)]
        case types.StructType():
            structs.append(kind)
            return [kind.cls.__name__]
    return [type(kind).__name__.removesuffix("Type").lower()]


def _fields(roots, *, are_given=True, only=None):
    """Of what is only printed, a further field breaks nothing even if it has no default."""
    pending, seen = [*types.multi_type_info(roots)], set()
    while pending:
        if (struct := pending.pop()).cls in seen:
            continue
        seen.add(struct.cls)
        name, fields = struct.cls.__name__, struct.fields
        fields = [each for each in fields if only is None or struct.cls not in roots or each.name in only]
        if are_given:
            yield _requires(name, [each.encode_name for each in fields if each.required])
        for each in fields:
            yield from (f"{name}.{each.encode_name}: {form}" for form in _forms(each.type, pending))
            if are_given and each.default not in (msgspec.NODEFAULT, None, ()):
                yield f"{name}.{each.encode_name} = {msgspec.json.encode(each.default).decode()}"


def setting():
    return _fields([settings.Settings], only=settings.NAMES)


def wire():
    yield from (f"event {name} is {kind.__name__}" for name, kind in BODIES.items())
    yield from (f"command {name} is {kind.__name__}" for name, kind in COMMANDS.items())
    yield from _fields([Envelope, Reply, Notice, Live, *BODIES.values(), *COMMANDS.values()])


def output():
    return _fields([Summary, Verdict, Report, Inventory, Replay, Event], are_given=False)


def subject():
    yield from (channel["address"] for channel in json_schema.asyncapi()["channels"].values() if channel["address"])
    yield from (subjects.events("{task}"), f"stream {subjects.STREAM}", f"header {subjects.TYPE_HEADER}")


def sql():
    views = re.findall(
        r"VIEW (\w+)", Path(inspect.getfile(inspect.getmodule(Summary))).with_name("views.sql").read_text()
    )
    sources = {f"view {name}": f"FROM {name}" for name in views}
    sources |= {f"query {query.name}": query.sql for query in shipped.queries()}
    with tempfile.TemporaryDirectory() as folder, segments.connect() as connection:
        connection.execute(segments.Segments(Path(folder)).script(None))
        for name, select in sources.items():
            yield from (f"{name}.{row[0]}: {row[1]}" for row in connection.execute(f"DESCRIBE {select}").fetchall())


def tool():
    return BUILT_IN


SECTIONS = {
    each.__name__: each
    for each in (adapter, command, exit_status, output, python, setting, sql, subject, tool, variable, wire)
}


def current(sections):
    return {f"{section} {line}" for section in sections for line in SECTIONS[section]()}


@cache
def words_in(pages):
    spans = (re.findall(r"^```\w+\n.*?^```|`[^`\n]+`", page.read_text(), re.M | re.S) for page in pages)
    return {*_PROTOCOLS, *(word for code in spans for span in code for word in re.findall(r"\w+", span))}


def is_shown(line):
    """Whether the manual has every name in the line. `--help` and `schema` show commands and the wire in full."""
    section, _, fact = line.partition(" ")
    if section not in SHOWN_IN:
        return True
    path, keyword = re.match(r"(?:view |query )?([\w.-]+)(?:\((\w+)\) (?!.*at \d))?", fact).groups()
    names = re.split("[.-]", path)[section == "output" :] + ([keyword] if keyword else [])
    return all(name in words_in(SHOWN_IN[section]) or _HANDED_OUT.fullmatch(name) for name in names)


def compare(sections, path=PINNED):
    """The pinned lines that no longer hold, and the lines that the manual shows and that are not pinned yet."""
    pinned = {line for line in path.read_text().splitlines() if line.partition(" ")[0] in sections}
    now = current(sections)
    needs = {
        what: set(names.split()) - {"-"} for what, _, names in (line.partition(_REQUIRES) for line in now) if names
    }

    def requires_less(line):
        what, _, names = line.partition(_REQUIRES)
        return what in needs and needs[what] <= set(names.split())

    return sorted(line for line in pinned - now if not requires_less(line)), sorted(filter(is_shown, now - pinned))


def breach(lost):
    return "\n  ".join(["Programs rely on these, and they are gone or changed. Bring them back:", *lost])


def check(sections, path=PINNED):
    lost, new = compare(sections, path)
    assert not lost, breach(lost)
    assert not new, "\n  ".join([f"These are new. If they are to be public for good, run: {UPDATE}", *new])


def update(sections=SECTIONS, path=PINNED):
    lost, new = compare(sections, path)
    if lost:
        sys.exit(breach(lost))
    path.write_text("".join(f"{line}\n" for line in sorted({*path.read_text().splitlines(), *new})))
    print(f"Added {len(new)} lines to {path.name}.")


if __name__ == "__main__":
    update()
