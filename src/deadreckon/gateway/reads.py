"""Which requests only read. In doubt, a request is a write."""

import json
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from deadreckon.gateway.messages import Request
from deadreckon.projections.decide.hosts import host_and_port, is_push, may_be_on_route, on_route, plain_path
from deadreckon.schemas.gateway import Address
from deadreckon.schemas.values import Host

SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_GRAPHQL_BYTES = 1024 * 1024
_LOGIN_BYTES = 1024 * 1024
_MODEL_BYTES = 32 * 1024 * 1024
_ANYWHERE = (
    "PROPFIND *",
    "QUERY *",
    "POST */git-upload-pack",
    "POST */info/lfs/objects/batch",
    "POST */info/lfs/locks/verify",
    "POST */-/npm/v1/security/advisories/bulk",
    "POST */-/npm/v1/security/audits",
    "POST */-/npm/v1/security/audits/quick",
    "POST */-/v1/search",
    "POST */chat/completions",
    "POST */v1/completions",
    "POST */v1/embeddings",
    "POST */v1/messages/count_tokens",
    "POST */models/*:generateContent",
    "POST */models/*:streamGenerateContent",
    "POST */models/*:countTokens",
    "POST */models/*:embedContent",
    "POST */models/*:batchEmbedContents",
)
# Elsewhere, the same paths send a text message or file a survey.
_BY_HOST = {
    "api.anthropic.com": ("POST /v1/messages", "POST /v1/complete"),
    "api.openai.com": ("POST /v1/responses", "POST /v1/responses/input_tokens", "POST /v1/moderations"),
    "*.openai.azure.com": ("POST /openai/responses", "POST /openai/v1/responses", "POST /openai/*/embeddings"),
    "openrouter.ai": ("POST /api/v1/responses", "POST /api/v1/messages"),
    "api.cohere.com": ("POST /v[12]/chat", "POST /v[12]/embed", "POST /v[12]/rerank"),
    "bedrock-runtime.*.amazonaws.com": ("POST /model/*/invoke*", "POST /model/*/converse*"),
    "*aiplatform.googleapis.com": ("POST */publishers/*:rawPredict", "POST */publishers/*:streamRawPredict"),
    "api.osv.dev": ("POST /v1/query", "POST /v1/querybatch"),
}
_TURNS = rb'"(input|messages|contents)"\s*:\s*\['
# How the path of a request to a model ends, and what its body has.
_PROMPTS = {
    r"/(responses(/compact)?|messages|chat/completions|interactions(:\w+)?)$": (rb'"model"\s*:\s*"', _TURNS),
    r":(streamG|g)enerateContent$": (_TURNS,),
    r"/converse(-stream)?$": (_TURNS,),
}
_OLLAMA_PORT = "11434"
_OLLAMA = ("POST /api/chat", "POST /api/generate", "POST /api/embed", "POST /api/embeddings", "POST /api/show")


def is_read(request: Request, address: Address, contract: Host) -> bool:
    method, path = request.method, request.path
    if is_push(method, path) and request.size == 4 and request.start_of_body(4) == b"0000":
        return True  # Git's probe before a large push, which would use up the push's approval
    if may_be_on_route(contract.approval, method, path):
        return False
    if method in SAFE_METHODS or on_route((*contract.reads, *_ANYWHERE), method, path):
        return True
    known = _OLLAMA if host_and_port(address.name)[1] == _OLLAMA_PORT else _routes_at(address, _BY_HOST)
    return on_route(known, method, path) or _is_graphql_query(request)


def _routes_at(address: Address, by_host: Mapping[str, tuple[str, ...]]) -> list[str]:
    host = host_and_port(address.name)[0]
    return [route for pattern, routes in by_host.items() if fnmatchcase(host, pattern) for route in routes]


def asks_a_model(request: Request) -> bool:
    """At any host. The path alone could be that of a text message, so the body must fit too."""
    fields = next((fields for path, fields in _PROMPTS.items() if re.search(path, request.path)), None)
    if request.method != "POST" or fields is None:
        return False
    body = request.start_of_body(_MODEL_BYTES)
    return all(re.search(field, body) for field in fields)


def is_agents_own(request: Request, address: Address, routes: Mapping[str, tuple[str, ...]]) -> bool:
    """An OAuth token is a login, which must be neither stored nor given out again once it has expired."""
    is_login = request.path.endswith("token") and b"grant_type" in request.start_of_body(_LOGIN_BYTES)
    return is_login or on_route(_routes_at(address, routes), request.method, request.path)


def _is_graphql_query(request: Request) -> bool:
    if request.method != "POST" or not re.search(r"(?i)/(graphql|gql)\b", plain_path(request.path)):
        return False
    if re.search(rb"(?i)query|id=|extensions|%", request.query):
        return False  # the server may take the operation from the URL instead
    if (body := request.whole_body(_GRAPHQL_BYTES)) is None:
        return False
    try:
        is_bare = request.header("content-type").partition(";")[0] == "application/graphql"
        sent = (("query", body.decode()),) if is_bare else json.loads(body, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        return False
    return bool(sent) and all(map(_only_queries, sent if isinstance(sent, list) else [sent]))


def _only_queries(operation: object) -> bool:
    """An object comes as its pairs, since servers differ on which of two with one name they take."""
    if not isinstance(operation, tuple) or dict(operation).keys() - {"query", "variables", "operationName"}:
        return False  # such as the id of a stored operation
    texts = [value for name, value in operation if name == "query"]
    text = texts[0] if len(texts) == 1 else None
    if not isinstance(text, str) or re.search(r"(?i)(?<![a-z_])mutation(?![a-z_])", text):
        return False
    return re.match(r"(?:[\s,]|#[^\n\r]*+)*+(\{|query\b|fragment\b)", text) is not None
