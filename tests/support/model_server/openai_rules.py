"""What OpenAI's two APIs share: models, tool schemas and the shape of an error."""

import re

from support.model_server import rules
from support.model_server.rules import require

_SHUT_DOWN = r"gpt-5(-\d{4}-\d\d-\d\d)?"
_REASONS_BY_DEFAULT = ("gpt-5.6", "gpt-6")
_CAN_STOP_REASONING = ("gpt-5.6", "gpt-6-sol", "gpt-6-luna", "gpt-6.1-terra")
_NOT_AT_THE_TOP = ("oneOf", "anyOf", "allOf", "enum", "not")
_MOST_BASE64 = 20 * 2**20 * 4 // 3


def error(fault):
    status = fault["status"]
    usual = "rate_limit_error" if status == 429 else "invalid_request_error" if 400 <= status < 500 else "server_error"
    kind = fault.get("type") or usual
    return {"error": {"message": fault["message"], "type": kind, "param": None, "code": fault.get("code")}}


def is_reasoning_model(body):
    return body["model"].startswith(_REASONS_BY_DEFAULT)


def check_request(body, parameters, effort):
    model = body["model"]
    gone = f"The model `{model}` does not exist or you do not have access to it."
    require(not re.fullmatch(_SHUT_DOWN, model), gone, "model_not_found", 404)
    check_known(body, parameters)
    require(body.get("stream") or not body.get("stream_options"), "'stream_options' is only allowed with 'stream'.")
    if is_reasoning_model(body) and effort == "none":
        require(model.startswith(_CAN_STOP_REASONING), f"Unsupported value: 'none' is not supported with {model}.")
    elif is_reasoning_model(body):
        for name in ("temperature", "top_p"):
            unsupported = f"Unsupported parameter: '{name}' is not supported with this model."
            require(body.get(name) is None, unsupported, "unsupported_parameter")
    rules.check_images(body, _MOST_BASE64)


def check_known(fields, known, where=""):
    for name in fields or ():
        require(name in known, f"Unknown parameter: '{where}{name}'.", "unknown_parameter")


def check_call_id(call_id, longest):
    require(call_id, "Invalid call id: empty string.", "empty_string")
    too_long = f"Invalid call id: string too long. Expected a string with maximum length {longest}."
    require(len(call_id) <= longest, too_long, "string_above_max_length")


def check_functions(functions, strict_by_default):
    rules.check_tool_names([function["name"] for function in functions], 64)
    for function in functions:
        is_strict = strict_by_default if function.get("strict") is None else function["strict"]
        if function.get("parameters") is not None:
            for problem in _schema_problems(function["parameters"], is_strict):
                message = f"Invalid schema for function '{function['name']}': {problem}"
                raise rules.Rejected(message, "invalid_function_parameters")


def _schema_problems(top, is_strict):
    if top.get("type") != "object" or any(key in top for key in _NOT_AT_THE_TOP):
        yield f"schema must have type 'object' and not have any of {_NOT_AT_THE_TOP} at the top level."
    for schema in _subschemas(top):
        kinds = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
        if "array" in kinds and "items" not in schema:
            yield "array schema missing items."
        if is_strict and "object" in kinds:
            if schema.get("additionalProperties") is not False:
                yield "'additionalProperties' is required to be supplied and to be false."
            if set(schema.get("required", ())) != set(schema.get("properties", ())):
                yield "'required' is required to be supplied and to be an array including every key in properties."


def _subschemas(schema):
    if not isinstance(schema, dict):
        return
    yield schema
    children = [schema.get(key) for key in ("items", "additionalProperties", "not")]
    children += [child for key in ("anyOf", "oneOf", "allOf", "prefixItems") for child in schema.get(key, ())]
    children += [child for key in ("properties", "$defs", "definitions") for child in schema.get(key, {}).values()]
    for child in children:
        yield from _subschemas(child)
