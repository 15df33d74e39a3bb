"""The spans of tasks that ran on virtual time, and the variables that decide whether any are sent."""

from types import SimpleNamespace

import anyio
import pytest

from deadreckon import tool
from deadreckon.config import otel
from deadreckon.config.otel import Otel
from deadreckon.host.trace_requests import Request
from deadreckon.services.tracer.reading import SpanReader
from support.bench import simulated
from support.collector import outline
from support.scripts import DONE, use

ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}


async def spans_of(bench, request=Request(0, "", everything=True), restarts=False):  # noqa: B008
    await anyio.sleep(60)
    reader, spans = SpanReader(bench.user.context.log, set()), []
    for stored in list(bench.world.network.messages[None]):
        reader = SpanReader(bench.user.context.log, reader.followed) if restarts else reader
        spans += await reader.spans_of(stored, [request])
    assert all(bench.types(task)[-1] != "lease_released" for task in reader.followed)
    return spans


@tool(approval=True)
def pay(to: str):
    raise TimeoutError(f"no answer about {to}")


@simulated
async def test_approvals_doubts_and_follow_ups_and_what_counts_as_content(bench):
    await bench.run([use("pay", to="private"), use("pay", to="private too"), {"text": "private"}, DONE], pay)
    await bench.command("approve", op="op-1", note="private")
    await bench.rest()
    await bench.command("resolve", op="op-1", verdict="happened", note="private")
    await bench.until(lambda task: "op-2" in task.ledger.open and task.ledger.open["op-2"].request)
    await bench.command("deny", op="op-2", note="private")
    await bench.rest()
    await bench.command("send", text="private")
    await bench.rest()

    spans = await spans_of(bench)
    assert [line for line in outline(spans) if line.strip() not in ("start", "reconcile")] == [
        "invoke_agent deadreckon",
        "  chat script",
        "  execute_tool pay",
        "    approval",
        "    attempt ! unknown",
        "    verdict",
        "  chat script",
        "  execute_tool pay ! cancelled",
        "    approval",
        "  chat script",
        "  invoke_agent deadreckon",
        "    chat script",
    ]
    outcomes = [span.attributes["deadreckon.outcome"] for span in spans if span.name == "approval"]
    assert outcomes == ["granted", "denied"]
    assert "private" not in repr([(span.name, span.attributes, span.error) for span in spans])
    assert "no answer about private" in repr([span.content for span in spans])
    assert await spans_of(bench, restarts=True) == spans


@simulated
async def test_a_child_lies_under_the_call_that_started_it(bench):
    bench.scripts_by_prompt = {"help": [DONE]}
    await bench.submit([use("delegate", prompt="help"), DONE], pool="p")
    await bench.join_pool("a")
    await bench.rest()

    spans = await spans_of(bench, Request(0, "a client", until=1))
    lines = outline(spans)
    assert lines[lines.index("  execute_tool delegate") :][:5] == [
        "  execute_tool delegate",
        "    attempt",
        "    invoke_agent deadreckon",
        "      start",
        "      chat script",
    ]
    assert await spans_of(bench, Request(1, "a later client")) == []


@simulated
async def test_the_sampler_keeps_or_drops_a_trace_whole(bench, monkeypatch):
    from msgspec.structs import replace

    from deadreckon.services.tracer.otlp import Sender

    await bench.run([DONE])
    spans = [replace(span, trace=bytes([n * 16 + 1]) * 16) for span in await spans_of(bench) for n in range(16)]
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.25")
    sender, sent = Sender(Otel(ENDPOINT)), []
    sender._exporter = SimpleNamespace(export=sent.extend)
    sender.send(spans)
    assert (len(sent), len({span.context.trace_id for span in sent})) == (12, 4)


@pytest.mark.parametrize(
    ("environ", "why"),
    [
        (ENDPOINT, None),
        ({"OTEL_TRACES_EXPORTER": "console, OTLP"}, None),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:1", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, None),
        ({"OTEL_SERVICE_NAME": "other", "OTEL_EXPORTER_OTLP_ENDPOINT": ""}, "no endpoint"),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}, "OTEL_SDK_DISABLED"),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, "OTEL_TRACES_EXPORTER"),
        (ENDPOINT | {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "Use http/protobuf or grpc"),
    ],
)
def test_what_switches_it_on(environ, why):
    assert why in Otel(environ).why_off() if why else Otel(environ).why_off() is None


def test_without_the_extra_it_is_off_and_says_what_to_install(monkeypatch):
    monkeypatch.setitem(otel.EXPORTERS, "http/protobuf", "not_installed.http.trace_exporter")
    assert "pip install 'deadreckon[otel]'" in Otel(ENDPOINT).why_off()


@pytest.mark.parametrize(("wish", "captures"), [("", False), ("EVENT_ONLY", False), ("SPAN_ONLY", True)])
def test_content_must_be_asked_for(wish, captures):
    assert Otel({"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": wish}).captures_content is captures
