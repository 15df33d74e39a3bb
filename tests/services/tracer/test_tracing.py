"""Real processes, real SIGKILL and the real exporter. Each story is judged by what the receiver has."""

import json
import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from support.collector import Collector, outline
from support.ports import free_ports, listens
from support.rig import eventually
from support.scripts import DONE, shell, use, write

CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
STORY = [write("notes.txt", "private words"), use("keyed", text="private words"), {"text": "private words"}]


@pytest.fixture
def collector(rig):
    rig.env["DEADRECKON_IDLE_SECONDS"] = "0.3"
    with Collector() as server:
        yield server


def plain(rig, task, script=(DONE,), *more):
    return rig.task(list(script), *more, id=task, tools=None, workspace=False)


def all_exit(rig):
    eventually(lambda: not rig.processes(), "the exit of the background processes", 0.1)


def tracers(rig):
    return [each for each in rig.processes() if any(word.startswith("tracer-") for word in each.cmdline())]


def crash_and_finish(rig, model, env):
    model.script, run = STORY, rig.task("openai:m")
    rig.cli(*run, crash="after:attempt_started:2", status=-9, env=env)
    rig.kill_everything()
    assert rig.cli(*run, env=env).json["status"] == "completed"
    all_exit(rig)


@pytest.mark.slow
def test_a_task_with_a_crash_is_one_trace(rig, service, model, collector):
    env = {"OTEL_SERVICE_NAME": "billing", "OTEL_RESOURCE_ATTRIBUTES": "team=a", "OTEL_EXPORTER_OTLP_HEADERS": "k=v"}
    crash_and_finish(rig, model, collector.env | env)

    spans = list({span.id: span for span in collector.spans}.values())  # the kill may have cut a send short
    assert outline(spans) == [
        "invoke_agent deadreckon",
        "  snapshot",
        "  start",
        "  chat m",
        "  execute_tool write_file",
        "    snapshot",
        "    attempt",
        "  chat m",
        "  worker_lost ! worker_lost",
        "  restore",
        "  recovery",
        "  execute_tool keyed",
        "    attempt ! cut_off",
        "    attempt",
        "  reconcile",
        "  chat m",
    ]
    assert all(span.nanoseconds > 0 for span in spans if span.name == "snapshot")
    chat = next(span for span in spans if span.name == "chat m")
    assert {key: chat.attributes[f"gen_ai.{key}"] for key in ("provider.name", "usage.input_tokens")} == {
        "provider.name": "openai",
        "usage.input_tokens": 100,
    }
    assert (chat.resource["service.name"], chat.resource["team"], collector.headers[0]["k"]) == ("billing", "a", "v")
    assert not [body for body in collector.bodies if b"private words" in body or b"do it" in body]


@pytest.mark.slow
def test_variables_hold_for_their_command_alone_and_spans_wait_for_the_collector(rig, collector):
    rig.start("serve", "nats", "control", "reconciler", "projector").says("ready")
    secret = {"DEADRECKON_SECRETS": "KEY", "KEY": "hunter2hunter2"}
    rig.cli(*plain(rig, "before"))
    collector.status = 401
    rig.cli(*plain(rig, "traced", [{"text": "It is hunter2hunter2"}]), env=collector.env | secret | {CONTENT: "true"})
    eventually(lambda: collector.refusals)
    rig.cli(*plain(rig, "after"))
    collector.status, collector.most_spans = 200, 1
    eventually(lambda: not tracers(rig), "the tracer's exit", 0.1)

    assert outline(collector.spans) == ["invoke_agent deadreckon", "  start", "  chat script"]
    assert {span.task for span in collector.spans} == {"traced"}
    [answer] = json.loads(collector.spans[-1].attributes["gen_ai.output.messages"])
    assert answer["parts"] == [{"type": "text", "content": "It is [secret KEY]"}]


@pytest.mark.matrix
def test_a_backlog_outlives_every_process_and_is_sent_once(rig, collector):
    collector.status = 503
    rig.cli(*plain(rig, "a"), env=collector.env)
    eventually(lambda: collector.refusals)
    rig.kill_everything()
    rig.cli(*plain(rig, "untraced"))
    collector.status = 200
    for task in "bc":
        rig.cli(*plain(rig, task), env=collector.env)
        all_exit(rig)
    assert [span.task for span in collector.spans] == [*"aaabbbccc"]
    assert not list((rig.home / "tracing").iterdir())


@pytest.mark.matrix
def test_an_erasure_takes_the_spans_that_wait_and_the_collectors_key_is_masked(rig, collector):
    login = "Authorization=Bearer%20hunter2hunter2"
    env = collector.env | {CONTENT: "true", "OTEL_EXPORTER_OTLP_HEADERS": login}
    collector.status = 401
    rig.cli(*plain(rig, "gone"), env=env)
    eventually(lambda: collector.refusals)
    rig.cli("erase", "gone", "--note", "asked to")
    rig.cli(*rig.task([shell("echo $OTEL_EXPORTER_OTLP_HEADERS"), DONE], tools=None), env=env)
    refusals = collector.refusals
    eventually(lambda: collector.refusals > refusals)
    collector.status = 200
    all_exit(rig)

    assert {span.task for span in collector.spans} == {"t"}
    [call] = [span for span in collector.spans if span.name == "execute_tool shell"]
    assert "[secret OTEL_EXPORTER_OTLP_HEADERS]" in call.attributes["gen_ai.tool.call.result"]


@pytest.mark.matrix
def test_children_follow_ups_and_forks(rig, collector):
    script = [use("delegate", prompt="help"), DONE, DONE, DONE]
    rig.env |= collector.env
    rig.cli(*plain(rig, "t", script, "--max-turns", 20))
    rig.cli("send", "t", "more")
    rig.cli("resume", "t")
    rig.cli("fork", "t", "--id", "f")
    rig.cli("send", "f", "and more")
    rig.cli("resume", "f")
    all_exit(rig)

    family = [span for span in collector.spans if span.task != "f"]
    lines = outline(family)
    assert lines.index("    invoke_agent deadreckon") > lines.index("  execute_tool delegate")
    assert "  invoke_agent deadreckon" in lines
    [root], [fork] = ([span for span in spans if not span.parent] for spans in (family, collector.of("f")))
    assert fork.links == [(root.trace, root.id)] and fork.trace != root.trace
    assert outline(collector.of("f"))


@pytest.mark.matrix
def test_a_pools_task_is_traced_for_the_command_that_submitted_it(rig, collector):
    rig.env["DEADRECKON_IDLE_SECONDS"] = "3"
    rig.start("up").says("ready")
    rig.cli(*rig.task([shell("sleep 5"), DONE], "--pool", "default", "--detach", tools=None), env=collector.env)
    assert "  execute_tool shell" in outline(collector.ended("t"))


@pytest.mark.matrix
def test_two_projectors_share_the_tasks_and_a_restart_loses_none(rig, collector):
    rig.start("serve", "nats", "control", "reconciler").says("ready")
    rig.cli(*plain(rig, "old"))
    elsewhere = {
        "DEADRECKON_HOME": str(rig.root / "other"),
        "DEADRECKON_NATS_URL": (rig.home / "run" / "nats.url").read_text().strip(),
    }
    both = [rig.start("serve", "projector", env=collector.env | env).says("ready") for env in ({}, elsewhere)]
    assert "they go to" in rig.cli("doctor").out
    for task in "abcd":
        rig.cli(*plain(rig, task))
        collector.ended(task)
    for projector in both:
        projector.process.terminate()
    for projector in both:
        projector.wait()
    rig.cli(*plain(rig, "e"))
    rig.start("serve", "projector", env=collector.env | elsewhere)
    collector.ended("e")
    assert sorted(span.task for span in collector.spans) == sorted("abcde" * 3)


@pytest.mark.matrix
def test_grpc(rig):
    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

    names = []

    class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, _):
            names.extend(span.name for each in request.resource_spans for span in each.scope_spans[0].spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Receiver(), server)
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"}
    server.start()
    try:
        rig.cli(*plain(rig, "t"), env=env | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"})
        eventually(lambda: names == ["start", "chat script", "invoke_agent deadreckon"])
    finally:
        server.stop(0)


@pytest.mark.matrix
def test_doctor_says_why_there_are_no_traces(rig, collector):
    def finding(env, status=0):
        return next(f for f in rig.cli("doctor", "--json", env=env, status=status).json if f["check"] == "traces")

    assert "OTEL_EXPORTER_OTLP_ENDPOINT" in finding({"OTEL_SERVICE_NAME": "x"})["detail"]
    assert finding(collector.env)["result"] == "ok"
    collector.status = 401
    assert "does not take spans" in finding(collector.env, status=1)["detail"]


@pytest.mark.matrix
@pytest.mark.timeout(300)
@pytest.mark.skipif(not shutil.which("mlflow"), reason="needs mlflow on PATH")
def test_mlflow_shows_a_task_with_a_crash_as_one_trace(rig, service, model, tmp_path_factory):
    from support.rig import Rig

    [port], apart = free_ports(1), Rig(tmp_path_factory.mktemp("mlflow"))
    url = f"http://127.0.0.1:{port}"

    def ask(path, body=None):
        request = Request(url + path, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request) as response:
            return json.load(response)

    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
    options = f"server --host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///traces.db".split()
    try:
        apart.launch([shutil.which("mlflow"), *options], quiet | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})
        eventually(lambda: listens(port), "MLflow", 0.2)
        experiment = ask("/api/2.0/mlflow/experiments/create", {"name": secrets.token_hex(4)})["experiment_id"]
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_HEADERS": f"x-mlflow-experiment-id={experiment}"}
        crash_and_finish(rig, model, env | {"DEADRECKON_IDLE_SECONDS": "0.3"})

        where = {"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": {"experiment_id": experiment}}
        [found] = ask("/api/3.0/mlflow/traces/search", {"locations": [where]})["traces"]
        spans = ask(f"/api/3.0/mlflow/traces/get?trace_id={found['trace_id']}")["trace"]["spans"]
    finally:
        apart.kill_everything()
    names = [span["name"] for span in spans]
    assert (found["state"], len(names), names.count("chat m"), names.count("attempt")) == ("OK", 16, 3, 3)
    assert [span["name"] for span in spans if not span.get("parent_span_id")] == ["invoke_agent deadreckon"]
    assert json.loads(found["trace_metadata"]["mlflow.trace.tokenUsage"])["input_tokens"] == 300
