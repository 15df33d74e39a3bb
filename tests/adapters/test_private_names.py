"""A framework may change a private name in any release, so each one that an adapter uses is listed, with its reason."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

import deadreckon

SOURCE = Path(deadreckon.__file__).parent
ALLOWED = {
    "mcp_draft": {},
    "langgraph": {
        "ensure_config": "merges a graph's settings with a call's, as the graph itself will",
        "CONFIG_KEY_TASK_ID": "tells a subgraph's run from an invocation",
        "CONFIG_KEY_RUNTIME": "gives a node's attempt on threads where get_runtime() finds none",
        "CONFIG_KEY_SCRATCHPAD": "counts the answers that a tool's interrupt() took",
        "NULL_TASK_ID": "marks an answer that no node has taken yet",
        "RESUME": "is the channel of those answers",
        "build_serde_allowlist": "finds the types that a graph's state may hold",
        "is_xxh3_128_hexdigest": "tells answers by id from answers by position, as the graph will",
        "_get_all_injected_args": "names the arguments that are not the model's",
        "_should_stream": "keeps model.stream() from passing by the recorded turns",
        "_convert_input": "lets lone surrogates be spelled out before a request",
        "_run": "is abstract in BaseTool",
    },
    "openai_agents": {
        "_iter_agent_graph": "finds every agent that a run can reach",
        "_agent_ref": "is a handoff's target",
        "_mcp_server_ref": "is the server that alone sees a result's isError",
        "_parse_function_tool_json_input": "refuses bad JSON as the SDK does, before an attempt",
        "_invoke_function_tool_with_metadata": "tells the SDK's own error text from a result",
        "_DEFAULT_FAILURE_HANDLED_ATTR": "exempts our words for the model from a tool's output schema",
        "_get_request_settings": "is passed on to the wrapped model",
        "_cleanup_on_run_end": "is passed on to the wrapped model",
    },
    "pydantic_ai": {
        "record_tool_call_result": "is the codec of a tool's result",
        "unwrap_tool_call_result": "is the codec of a tool's result",
        "tool_call_side_effects": "reads what a recorded tool did to its run",
        "apply_unit_side_effects": "does that again",
        "unit_bodies_run_here": "keeps that from being done twice",
        "_tool_run_context_scope": "refuses, inside a tool, what a later run could not repeat",
        "_bind_to_agent": "would demand an id of every toolset",
        "_tool_call": "has the arguments as the model sent them",
        "_toolset": "is what a dynamic toolset has made",
    },
    "mcp_proxy": {},
    "wrap": {},
}


def is_private(name):
    return (name.startswith("_") and not name.endswith("__")) or "internal" in name


def nodes(folder):
    return [node for path in folder.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]


def defined(found):
    on_self = (n for n in found if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == "self")
    return (
        {n.name for n in found if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)}
        | {n.target.id for n in found if isinstance(n, ast.AnnAssign) and isinstance(n.target, ast.Name)}
        | {n.attr for n in on_self if isinstance(n.ctx, ast.Store)}
    )


def borrowed(found, ours):
    for node in found:
        match node:
            case ast.ImportFrom(module=module) if not module.startswith(("deadreckon", "__future__")):
                yield from (each.name for each in node.names if any(map(is_private, [*module.split("."), each.name])))
            case ast.Import():
                yield from (each.name for each in node.names if any(map(is_private, each.name.split("."))))
            case (
                ast.Attribute(attr=name)
                | ast.Call(func=ast.Name("getattr" | "setattr" | "hasattr"), args=[_, ast.Constant(name), *_])
            ) if is_private(name) and name not in ours:
                yield name


def overridden(adapter):
    for path in (SOURCE / "adapters" / adapter).glob("[!_]*.py"):
        module = importlib.import_module(f"deadreckon.adapters.{adapter}.{path.stem}")
        for kind in vars(module).values():
            if inspect.isclass(kind) and kind.__module__ == module.__name__:
                theirs = [base for base in kind.__mro__ if not base.__module__.startswith("deadreckon")]
                methods = [name for name, each in vars(kind).items() if inspect.isfunction(each) and is_private(name)]
                yield from (name for name in methods if any(name in vars(base) for base in theirs))


def test_every_adapter_has_a_list():
    assert {path.parent.name for path in SOURCE.glob("adapters/*/__init__.py")} == ALLOWED.keys()


@pytest.mark.parametrize("adapter", ALLOWED)
@pytest.mark.slow
def test_an_adapter_uses_only_the_private_names_that_are_listed(adapter):
    found = nodes(SOURCE / "adapters" / adapter)
    ours = defined(nodes(SOURCE / "client" / "program"))
    own_attributes = [n for n in found if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == "self"]
    others = set(found) - set(own_attributes)

    used = {*borrowed(others, ours), *borrowed(own_attributes, defined(found)), *overridden(adapter)}

    assert used == ALLOWED[adapter].keys()
