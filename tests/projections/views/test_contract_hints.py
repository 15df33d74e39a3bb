"""An inbox item's hint names a line of contract. With that very line, the same fault asks nobody."""

import re
import tomllib

import anyio
import pytest
from mcp import types

from deadreckon import Call, Uncertain, tool
from deadreckon.config import settings
from deadreckon.mcp.contracts import make_tools
from deadreckon.projections.views import toml_text
from support.awkward import Awkward
from support.bench import simulate, simulated
from support.scripts import DONE, use

ANN = "ann@example.com"
MAILS = [{"to": ANN, "subject": subject} for subject in "abcd"]
MATCH = {"match": ["to", "subject"]}
LAGGING = {"settle_within": 120}
KEYED = {"to": "keyed@example.com", "subject": "hello"}


class Post(Awkward):
    """Its entries have `created`, and it can be down at first, or have its own name for an id."""

    is_blind_at_first, id_name = False, "id"

    def search(self, to):
        if self.is_blind_at_first and not self.requests:
            raise ConnectionError("down")
        return [{self.id_name: each.pop("id"), "created": each.pop("sent")} | each for each in super().search(to)]

    def send(self, to, key=None, **fields):
        answer = super().send(to, key, **fields)
        return {"ok": True, self.id_name: answer["result"]["id"]} if answer["ok"] else answer


class InPython:
    def tools(self, bench, post, name, terms, lookup):
        async def send(call: Call, to: str, subject: str):
            return post.send(to, call.key, subject=subject)

        async def send_many(mails: list[dict]):
            return post.send_many(mails)

        async def recall(id: str):
            return post.recall(id)

        async def sent():
            return post.search("*")

        made = tool(error_if={"field": "ok", "equals": False}, **terms)(locals()[name])
        if lookup:
            made.lookup(**lookup)(sent)
        return [made]

    def suggested(self, item, name):
        assert item.toml is None
        lines = dict(re.findall(r"`@([\w.]+)\((.*?)\)`", item.hint))
        return [eval(f"dict({lines.get(each, '')})") for each in ("tool", f"{name}.lookup")]


class InToml:
    def tools(self, bench, post, name, terms, lookup):
        async def call_tool(name, arguments, _):
            answer = post.answer("tools/call", {"name": name, "arguments": arguments})
            return types.CallToolResult.model_validate(answer)

        search = {"tool": "search", "arguments": {"to": "*"}, "receipts": "mails"}
        stated = terms | ({"lookup": search | lookup} if lookup else {})
        stated |= {"key_argument": "key"} if "key_ttl" in terms else {}
        stated |= {"resource": "the post office"}
        lines = [post.table(), 'prefix = ""', f"[mcp.mail.tools.{name}]", *toml_text.lines(stated)]
        (path := bench.root / "mail.toml").write_text("\n".join(lines))
        listed = [types.Tool.model_validate(each) for each in post.answer("tools/list", {})["tools"]]
        return make_tools("mail", settings.read_file(path)["mcp"]["mail"], listed, call_tool).values()

    def suggested(self, item, name):
        assert item.toml.startswith(f"[mcp.mail.tools.{name}]\n")
        terms = tomllib.loads(item.toml)["mcp"]["mail"]["tools"][name]
        return {term: each for term, each in terms.items() if term != "lookup"}, terms.get("lookup", {})


def older_mail(age, **traits):
    def prepare(post):
        post.add(ANN, "hello", age=age)
        vars(post).update(traits)

    return prepare


async def lose_the_host(bench):
    bench.kill_at("before", "operation_unknown")
    await bench.death()
    await bench.restart()


async def come_back_late(bench):
    bench.kill_at("before", "operation_unknown")
    await bench.death()
    await anyio.sleep(1000)
    await bench.restart()


def case(added, faults, effects, *, terms=None, lookup=None, calls=None, prepare=None, then=None, lag=0, only=None):
    calls = calls or [use("send", to=ANN, subject="hello")]
    scene = (added, faults, effects, terms or {}, lookup or {}, calls, prepare, then, lag)
    dialects = [each for each in (InPython, InToml) if only in (None, each)]
    name, marks = f"{'+'.join(added)}, {faults[-1]}", [] if faults[-1] in ("400", "half") else [pytest.mark.slow]
    return [pytest.param(each(), scene, id=f"{name}, {each.__name__}", marks=marks) for each in dialects]


RECALL, BATCH = [use("recall", id="m1")], [use("send_many", mails=MAILS)]
TWICE = [use("send", to=ANN, subject="hello"), use("send", to=ANN, subject="hello", repeat_of="op-1")]
CASES = [
    *case(["errors"], ["400"], []),
    *case(["errors"], ["429"], ["hello"], terms={"errors": [{"status": 400, "means": "not-happened"}]}),
    *case(["errors"], ["500 after"], ["recall m1"], terms={"idempotent": True}, calls=RECALL),
    *case(["settle_within", "match"], ["500 after"], ["hello"], only=InPython),
    *case(["idempotent"], ["500 before"], ["recall m1"], calls=RECALL, only=InToml),
    *case(["settle_within"], ["500 before"], ["hello"], lookup=MATCH),
    *case(["max_pause"], ["500 before"], ["hello"], terms=LAGGING, lookup=MATCH, then=lose_the_host),
    *case(
        ["max_attempts"],
        ["500 after"] * 3,
        ["hello"],
        terms={"key_ttl": 600, "max_attempts": 2},
        calls=[use("send", **KEYED)],
    ),
    *case(
        ["key_ttl"], ["500 after"], ["hello"], terms={"key_ttl": 600}, calls=[use("send", **KEYED)], then=come_back_late
    ),
    *case(
        ["time"],
        ["500 before"],
        ["hello"],
        terms=LAGGING,
        lookup=MATCH,
        prepare=older_mail(86_400, is_blind_at_first=True),
    ),
    *case(
        ["clock_skew"],
        ["500 before"],
        ["hello"],
        terms=LAGGING,
        lookup=MATCH | {"time": "created"},
        prepare=older_mail(20),
        lag=100,
    ),
    *case(["match"], ["500 after"], ["hello"], terms=LAGGING, lookup={"match": {"title": "{arguments.subject}"}}),
    *case(
        ["id"],
        [None, "500 before"],
        ["hello"] * 2,
        terms=LAGGING,
        lookup=MATCH,
        calls=TWICE,
        prepare=lambda post: setattr(post, "id_name", "mail_id"),
        lag=100,
    ),
    *case(["batch", "settle_within", "match"], ["half"], list("abcd"), calls=BATCH, only=InPython),
    *case(["batch", "match"], ["half"], list("abcd"), terms=LAGGING, lookup={"match": ["mails"]}, calls=BATCH),
]


@pytest.mark.parametrize(("dialect", "scene"), CASES)
def test_with_the_line_that_is_suggested_the_same_fault_asks_nobody(tmp_path, dialect, scene):
    added, faults, effects, terms, lookup, calls, prepare, then, lag = scene
    name, outcomes = calls[0]["calls"][0]["tool"], []

    def run(folder, terms, lookup):
        async def story(bench):
            post = Post(bench.root / "mail", bench.world.machine.now).set(*faults, lag=lag)
            if prepare:
                prepare(post)
            await bench.submit([*calls, DONE], *dialect.tools(bench, post, name, terms, lookup))
            await bench.start_worker("away" if then is lose_the_host else "home")
            if then:
                await then(bench)
            outcomes.append((await bench.rest(), bench.inbox, post.effects))

        simulate(tmp_path / folder, story)
        return outcomes[-1]

    status, [item], _ = run("before", terms, lookup)
    more_terms, more_lookup = dialect.suggested(item, name)

    assert (status, [*more_terms, *more_lookup]) == ("needs_decision", added)
    assert run("after", terms | more_terms, lookup | more_lookup) == ("completed", [], effects)


@pytest.mark.parametrize("error", [Uncertain("HTTP 400"), RuntimeError("HTTP 500"), RuntimeError("HTTP 408")])
@simulated
async def test_no_rule_is_proposed_that_would_not_be_read_or_is_likely_false(bench, error):
    @tool(effect="external")
    async def send(to: str):
        raise error

    await bench.run([use("send", to=ANN), DONE], send)
    assert "errors=" not in bench.inbox[0].hint and 'lookup(match=["to"])' in bench.inbox[0].hint


@simulated
async def test_a_line_that_has_been_added_is_not_offered_again(bench):
    post = Post(bench.root / "mail", bench.world.machine.now).set("400")
    await bench.run([use("send", to=ANN, subject="a"), DONE], *InPython().tools(bench, post, "send", {}, {}))
    terms, _ = InPython().suggested(bench.inbox[0], "send")
    bench.deploy(*InPython().tools(bench, post, "send", terms, {}))

    assert (await bench.restart(), bench.inbox[0].hint) == ("needs_decision", None)


@pytest.mark.slow
@pytest.mark.anyio
async def test_behind_the_proxy_the_lines_go_into_the_settings_as_they_are(client, task_id, tmp_path):
    from support import mcp_agent

    post, added = Awkward(tmp_path / "mail").set("400", "400"), ""
    for task, state in ((task_id, "unknown"), (f"{task_id}-2", "failed")):
        async with mcp_agent.in_process(client, task, tmp_path, post.table() + added) as agent:
            await agent.call_tool("send", {"to": ANN, "subject": "a"})
        summary = await client.get(task).show()
        added = "".join(item.toml for item in summary.inbox)
        assert [op.state for op in summary.operations] == [state]
