import json
from contextlib import closing

import pytest

from deadreckon.gateway.messages import Request, RequestLine
from deadreckon.gateway.reads import asks_a_model, is_read
from deadreckon.schemas.gateway import Address
from deadreckon.schemas.values import Host


def request_for(route, body):
    request = Request(RequestLine(*route.encode().split(), b"HTTP/1.1"))
    request._keep((body if isinstance(body, str) else json.dumps(body)).encode())
    return closing(request)


def reads(route, body="", host="service.test:443", **contract):
    with request_for(route, body) as request:
        return is_read(request, Address(host), Host(**contract))


@pytest.mark.parametrize(
    ("route", "expected"),
    [
        ("OPTIONS /a", True),
        ("POST /a.git/git-upload-pack", True),
        ("POST /a.git/info/lfs/objects/batch", True),
        ("POST /mirror/-/npm/v1/security/advisories/bulk", True),
        ("POST /v1/chat/completions", True),
        ("POST /v1/chat/completions/id", False),
        ("POST /a.git/git-upload-pack/../issues", False),
        ("POST /pay?then=/chat/completions", False),
        ("DELETE /v1/embeddings", False),
        ("POST /a.git/git-receive-pack", False),
    ],
)
def test_by_path(route, expected):
    assert reads(route) is expected


def test_an_ambiguous_path_reads_only_at_its_host():
    assert reads("POST /v1/messages", host="api.anthropic.com:443")
    assert not reads("POST /v1/messages")
    assert not reads("POST /v1/messages/batches", host="api.anthropic.com:443")


def test_approval_outranks_reading():
    assert not reads("POST /search", reads=("/search",), approval=("POST /*",))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"query": "{ viewer { login } }"}, True),
        ({"query": "# who\nquery Who { viewer }", "variables": {"text": "mutation"}}, True),
        ([{"query": "{ a }"}, {"query": "{ b }"}], True),
        ({"query": "mutation { pay }"}, False),
        ({"query": "query A { a },mutation B { pay }", "operationName": "B"}, False),
        ([{"query": "{ a }"}, {"query": "mutation{ pay }"}], False),
        ('{"query": "{ a } \\u006dutation { pay }"}', False),
        ({"query": "{ a }", "extensions": {"persistedQuery": {}}}, False),
        ({"query": "DROP TABLE t"}, False),
        ({"query": 5}, False),
        ([], False),
        ("not JSON", False),
    ],
)
def test_graphql(body, expected):
    assert reads("POST /api/graphql", body) is expected
    assert not reads("POST /saved-searches", body)


@pytest.mark.parametrize(
    ("route", "body", "expected"),
    [
        ("POST /v1beta/interactions:createPerUserQuota", {"model": "m", "input": []}, True),
        ("POST /v1beta/models/m:streamGenerateContent?alt=sse", {"contents": []}, True),
        ("POST /model/us.maker.m-v1%3A0/converse-stream", {"messages": []}, True),
        ("POST /v1/messages", {"model": "m", "context": {"messages": []}}, True),
        ("POST /v1/messages", {"messages": [{"to": "+41"}]}, False),
        ("POST /crm/interactions", {"input": ["a call"]}, False),
        ("POST /converse", {"text": "hi"}, False),
        ("PUT /v1/responses", {"model": "m", "input": []}, False),
    ],
)
def test_a_request_to_a_model(route, body, expected):
    with request_for(route, body) as request:
        assert asks_a_model(request) == expected
