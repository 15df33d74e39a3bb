"""`deadreckon draft`: what it prints loads, promises nothing by itself, and gives no credential away."""

import json
import re
import sys
import tomllib

import pytest
from mcp import types

from deadreckon.adapters.mcp_draft import address, drafting
from deadreckon.config import settings
from deadreckon.errors import ToolError, UsageError
from deadreckon.log.masking import Mask
from deadreckon.mcp.contracts import make_tools
from deadreckon.schemas.mcp import McpServer
from support import awkward
from support.awkward import Awkward
from support.mcp_server import McpService

TEXT, FLAG = {"type": "string"}, {"type": "boolean"}
SECRET = "s3cr3t-Value-42"


def shaped(*required, **fields):
    return {"type": "object", "properties": dict.fromkeys(required, TEXT) | fields, "required": list(required)}


def listing(item):
    return {"type": "array", "items": item}


def one_of(*values):
    return {"type": "string", "enum": list(values)}


def described(name, takes=None, gives=None, description="", **hints):
    fields = {"name": name, "inputSchema": takes or shaped(), "outputSchema": gives, "annotations": hints}
    return types.Tool.model_validate(fields | {"description": description})


TICKET = shaped("ticket_id", "title", "createdAt")
TICKETS = shaped(data=shaped(tickets=listing({"$ref": "#/$defs/Ticket"}))) | {"$defs": {"Ticket": TICKET}}
ONLY_THERE = TEXT | {"description": "An idempotency key. Only Mastodon honours it."}
SHOP = [
    described("list_tickets", shaped("project", status=TEXT), TICKETS, readOnlyHint=True),
    described("get_ticket", shaped("ticket_id"), TICKET),
    described("create_ticket", shaped("project", "title", "body", labels=listing(TEXT)), shaped("ticket_id", ok=FLAG)),
    described("close_ticket", shaped("ticket_id"), idempotentHint=True),
    described("createCharge", shaped("amount", idempotencyKey={"anyOf": [TEXT, {"type": "null"}]})),
    described("create_order", shaped("sku", external_id=TEXT)),
    described("search_orders", shaped(external_id=TEXT), shaped(orders=listing(shaped("id"))), readOnlyHint=True),
    described("publish", shaped("text", platform=one_of("mastodon", "x"), token=ONLY_THERE)),
    described("insert_rows", shaped("table", "rows", rows=listing({"type": "object"}))),
    described("query_rows", shaped("table"), shaped(rows=listing({"type": "object"})), readOnlyHint=True),
    described("drop_rows", shaped("table"), idempotentHint=False),
    described("request", shaped("url", method=one_of("GET", "POST"), stage=one_of("test", "production"))),
    described("get_or_create_user", shaped("name"), readOnlyHint=True),
    described("set_flag", shaped("key", "value")),
]
ODD = 'a"b\\\n[mcp.evil]\ncommand = "x"\x1b[31m\u202e\x7f\U000e0001 é ${HOME} {key}'
ODD_TOOLS = [
    described(f"list {ODD}", shaped("to", ODD), readOnlyHint=True, description=ODD),
    described("mail.list", shaped("to"), readOnlyHint=True),
    described("mail.send", shaped("to", ODD, "a.b", mode=one_of(f"get {ODD}", "post")), description=ODD),
    described("mail_send", shaped("to")),
    described(f"set {ODD}"),
    described(ODD),
    described("again", shaped("repeat_of")),
    described("create_x", {"type": "object", "properties": {"a": True, "b": {"$ref": "#/properties/b"}, "c": []}}),
    described("add_many", shaped("xs", xs={"type": ["array"], "items": [1], "enum": 5, "anyOf": 3}), {"properties": 1}),
]


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("DEADRECKON_CONFIG", str(path := tmp_path / "deadreckon.toml"))
    path.touch()
    return path


def drafted(listed, server=McpServer(command="shop")):  # noqa: B008
    return drafting.write("shop", server, listed, address.Address("shop", server, with_env=True), Mask()).toml


def uncommented(text):
    return re.sub(r"(?m)^#(?! )", "", text)


def each_confirmed(text):
    """The draft with the lines of one question uncommented, for each question."""
    for found in re.finditer(r"(?m)(?:^#[^ ].*\n)+", text):
        yield text[: found.start()] + uncommented(found[0]) + text[found.end() :]


def contracts(config, text, listed):
    config.write_text(text)
    [(name, server)] = settings.read_file(config)["mcp"].items()
    return {own: tool.contract for own, tool in make_tools(name, server, listed, None).items()}


def test_as_printed_it_promises_only_what_the_server_did(config):
    loaded = contracts(config, drafted(SHOP), SHOP)

    promising = {name: (each.effect, each.key_ttl) for name, each in loaded.items() if each.declared}
    reads = dict.fromkeys(("list_tickets", "search_orders", "query_rows"), ("none", None))
    assert promising == reads | {"close_ticket": ("external", 3600)}
    assert len(loaded) == len(SHOP) and not any(each.errors or each.error_if for each in loaded.values())


def test_a_server_that_is_not_trusted_promises_nothing(config):
    loaded = contracts(config, drafted(SHOP, McpServer(command="shop", trust=False)), SHOP)

    assert not any(each.declared for each in loaded.values())


@pytest.mark.parametrize(("listed", "questions"), [(SHOP, 11), (ODD_TOOLS, 5)])
def test_each_proposal_loads_alone_and_with_all_the_others(config, listed, questions):
    text = drafted(listed)
    variants = [*each_confirmed(text), uncommented(text)]

    assert len(variants) == questions + 1
    for each in variants:
        assert tomllib.loads(each) != tomllib.loads(text)
        assert contracts(config, each, listed).keys() == contracts(config, text, listed).keys()


def test_what_it_proposes():
    server = tomllib.loads(uncommented(drafted(SHOP)))["mcp"]["shop"]

    by_project = {"tool": "list_tickets", "arguments": {"project": "{arguments.project}"}, "receipts": "data.tickets"}
    by_key = {"tool": "search_orders", "arguments": {"external_id": "{key}"}, "receipts": "orders"}
    by_item = {"tool": "query_rows", "arguments": {"table": "{arguments.table}"}, "receipts": "rows", "match": "{item}"}
    reads = "list_tickets", "get_ticket", "search_orders", "query_rows", "get_or_create_user"
    assert server["tools"] == {name: {"effect": "none"} for name in reads} | {
        "create_ticket": {
            "lookup": by_project | {"match": ["title"], "id": "ticket_id", "time": "createdAt"},
            "settle_within": 120,
            "undo": {"tool": "close_ticket", "arguments": {"ticket_id": "{receipt.ticket_id}"}},
        },
        "close_ticket": {"idempotent": True},
        "createCharge": {"key_argument": "idempotencyKey", "key_ttl": 3600},
        "create_order": {"key_argument": "external_id", "lookup": by_key, "settle_within": 120},
        "publish": {"key_argument": "token", "when": [{"arguments": {"platform": ["mastodon"]}, "key_ttl": 3600}]},
        "insert_rows": {"batch": "rows", "lookup": by_item, "settle_within": 120},
        "request": {
            "when": [
                {"arguments": {"method": ["GET"]}, "effect": "none"},
                {"arguments": {"stage": ["production"]}, "approval": True},
            ]
        },
        "set_flag": {"idempotent": True},
    }
    assert (server["error_if"], len(server["errors"])) == ({"field": "ok", "equals": False}, 2)


def test_a_lookup_by_key_is_never_offered_without_the_argument_that_sends_the_key():
    tables = [tomllib.loads(each)["mcp"]["shop"]["tools"]["create_order"] for each in each_confirmed(drafted(SHOP))]

    assert {frozenset(each) for each in tables} == {frozenset(), frozenset({"key_argument", "lookup", "settle_within"})}


def test_a_prefix_that_most_tools_share_pairs_none_of_them():
    listed = [described("chat_post_message", shaped("text")), described("chat_list_users", readOnlyHint=True)]

    assert "lookup" not in drafted(listed)
    assert 'lookup = { tool = "chat_list_messages"' in drafted([*listed, described("chat_list_messages")])


def test_a_servers_words_stay_text(config):
    text = drafted(ODD_TOOLS)
    parsed = tomllib.loads(uncommented(text))

    assert text.replace("\n", "").isprintable() and list(parsed["mcp"]) == ["shop"]
    tools = parsed["mcp"]["shop"]["tools"]
    assert tools[f"list {ODD}"] == {"effect": "none"} and tools[f"set {ODD}"] == {"idempotent": True}
    assert tools["mail.send"]["when"][0]["arguments"] == {"mode": [f"get {ODD}"]}
    assert {each.name for each in ODD_TOOLS} - contracts(config, text, ODD_TOOLS).keys() == {"again", "mail_send"}


@pytest.mark.parametrize(
    "terms",
    [
        {"args": ("--token", "hunter")},
        {"args": ("--api-key=hunter", "-phunter", "hunter", "-p", "hunter")},
        {"args": ("run", "-e", "API_TOKEN=hunter", "--password", "mcp-hunter", "--pin", "4242")},
        {"args": ("postgres://me:hunter@db/app", "--header", "Authorization: Bearer hunter")},
        {"args": ("-c", "TOKEN=hunter serve", "${TOKEN:-hunter}", "$${hunter}", "\udcffhunter")},
        {"env": {"TOKEN": "hunter", "OPENAI_API_KEY": "hunter", "PIN": "4242"}},
        {"url": "https://me:hunter@example.com/mcp"},
        {"url": "https://example.com/mcp?key=hunter"},
        {"url": "https://example.com/hunter/mcp"},
        {"url": "https://example.com/mcp#hunter"},
        {"url": "https://example.com/mcp", "headers": {"Authorization": "Bearer hunter", "X-Id": "4242"}},
    ],
)
def test_a_variable_stands_for_what_may_be_a_credential(config, terms):
    server = McpServer(**terms if "url" in terms else terms | {"command": "shop"})
    where, text = address.Address("shop", server, with_env=True), drafted(SHOP, server)

    assert "hunter" not in text + address.default_name(server) and "4242" not in text
    contracts(config, text, SHOP)
    loaded = settings.read_file(config)["mcp"]["shop"]

    def words(each):
        return [each.url or "", *each.args, *each.env.values(), *each.headers.values()]

    assert [re.sub(r"\$\{(\w+)\}", lambda form: where.withheld[form[1]], w) for w in words(loaded)] == words(server)


@pytest.mark.parametrize(
    ("terms", "name"),
    [
        ({"command": "npx", "args": ("-y", "@modelcontextprotocol/server-memory@1.2", "--port", "80", "/")}, "memory"),
        ({"command": "uvx", "args": ("mcp-server-git",), "env": {"TOKEN": "${GIT_TOKEN}"}}, "git"),
        ({"url": "https://mcp.example.com/v1/mcp", "headers": {"Authorization": "Bearer ${TOKEN}"}}, "example"),
        ({"url": "http://127.0.0.1:8000/mcp"}, "server"),
    ],
)
def test_what_is_plainly_no_credential_is_kept(terms, name):
    server = McpServer(**terms)

    assert not address.Address(name, server, with_env=True).withheld and address.default_name(server) == name


def test_a_real_server_is_listed_and_not_called_and_what_was_stated_is_kept(config, tmp_path):
    stated = '[mcp.post.tools.send]\napproval = true\nerrors = [{ status = [400, 404], means = "not-happened" }]\n'
    stated += 'key_argument = "key"\nlookup = { tool = "find", arguments = { key = "{key}" } }\n'
    stated += 'when = [{ arguments = { text = "x" }, lookup = false }]\n'
    with McpService(tmp_path / "post") as post:
        config.write_text(f'{post.table()}prefix = ""\nonly = ["send", "find"]\n{stated}')
        before = settings.read_file(config)["mcp"]["post"]
        config.write_text(drafting.draft((), None, None, None).toml)

    after = settings.read_file(config)["mcp"]["post"]
    assert (after.tools.pop("find").effect, after) == ("none", before)
    assert post.pids and not (post.folder / "requests").exists()


def test_a_credential_that_the_server_repeats_is_not_written_out(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", SECRET)
    listed = [described(f"set_{SECRET}"), described("request", shaped(method=one_of(f"get {SECRET}", "post")))]
    monkeypatch.setattr(drafting.Sessions, "listed", lambda *_: listed)

    text = drafting.draft(["sh"], None, None, None).toml
    assert SECRET not in text and "request" in text


def test_a_server_that_fails_is_quoted_without_its_credential(tmp_path):
    (script := tmp_path / "fails.sh").write_text('echo "bad token $2" >&2')

    with pytest.raises(ToolError, match=r"does not start: .*bad token \[secret SH_TOKEN"):
        drafting.draft(["sh", str(script), "--token", SECRET], None, None, None)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (((), None, None, None), "--url URL, or its command"),
        (((), None, "mail", None), r"no \[mcp.mail\]"),
        ((["no-such-program"], None, None, None), "Give its full path"),
        ((["sh"], None, None, "a b"), "1 to 32 of"),
    ],
)
def test_bad_input_gets_a_remedy(arguments, remedy):
    with pytest.raises(UsageError, match=remedy):
        drafting.draft(*arguments)


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_confirmed_draft_settles_a_lost_mail(rig, client, task_id, tmp_path):
    from support import mcp_agent

    office = Awkward(tmp_path / "mail").set("400", "500 after")
    made = json.loads(rig.cli("draft", "--json", "--", sys.executable, awkward.__file__, str(office.folder)).out)
    assert (made["server"], made["variables"], office.requests) == ("awkward", [], [])

    text = re.sub(r"(?m)^#(?=errors|lookup|settle_within)", "", made["toml"])
    text = text.replace('tool = "search",', 'tool = "search", receipts = "mails",').replace("= 120", "= 0.2")
    async with mcp_agent.in_process(client, task_id, tmp_path, text) as agent:
        results = [await agent.call_tool("send", {"to": "ann@example.com", "subject": each}) for each in "ab"]
    assert ([each.is_error for each in results], office.effects) == ([True, False], ["b"])
    assert [op.state for op in (await client.get(task_id).show()).operations] == ["failed", "confirmed"]
