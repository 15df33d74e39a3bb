"""What commands do outside: those of our agent, and those under `wrap`."""

from frozen import shop
from frozen.scenes.stage import OUTSIDE, ROOT, arguments, expect, file, op, rig, run
from support.scripts import DONE, shell


def request(task, text, state="confirmed", **fields):
    return op("http.write", state, request={"method": "POST", "url": shop.url(task, text)}, **fields)


def post(task, text):
    return f"curl -sS {shop.url(task, text)} -d {text}"


def doubted():
    command = arguments("doubted", [shell("echo begun"), DONE], "--no-gateway", files=True)
    rig.crash("before:operation_confirmed:1", *command)
    rig.cli(*command, status=3)
    expect("doubted", "completed_with_doubts", [op("shell", "unknown")])


def requests():
    """It ends with a write that is held. Its model will then try two earlier ones again."""
    first, missed, lost, last = (post("requests", text) for text in ("first", "missed", "lost", "last"))
    commands = f"curl -sS {shop.url('requests', 'read')}; {first}", f"{missed}; kill -9 $$", lost, last
    with shop.Shop(OUTSIDE) as service:
        replies = [*map(shell, (*commands, f"{missed}; {lost}; {last}")), DONE]
        run("requests", replies, files=True, status=3, env=service.variables)
    operations = [op("shell", reached={"reads": [f"{shop.HOST}:80"]}), request("requests", "first", parent="op-1")]
    operations += [op("shell"), request("requests", "missed"), op("shell"), request("requests", "lost", "unknown")]
    expect("requests", "needs_decision", [*operations, op("shell")])


def wrap(task, *command):
    return "wrap", "--id", task, "--workspace", ROOT / task, "--", *command


def kill_in_a_write(service, words):
    gate = service.hold("cut-off")
    running = rig.start(*words, env=service.variables)
    gate.reached()
    running.kill()
    gate.open()


def wrapped_script():
    """It fails once, so that its second start gets a reply from the ledger."""
    (folder := ROOT / "script").mkdir()
    first, *rest = (post("script", text) for text in ("first", "cut-off", "last"))
    (folder / "job.sh").write_text("\n".join(["set -e", first, "test -e ready", "echo draft > draft", *rest]))
    with shop.Shop(OUTSIDE) as service:
        rig.cli(*wrap("script", "sh", "job.sh"), status=1, env=service.variables)
        (folder / "ready").touch()
        kill_in_a_write(service, wrap("script", "sh", "job.sh"))
    operations = [
        op("shell"),
        request("script", "first"),
        op("shell", "unknown"),
        request("script", "cut-off", "unknown"),
    ]
    snapshots = [{"files": {"job.sh": {}, "ready": file(""), "draft": file("draft\n")}}]
    expect("script", "waiting", operations, snapshots=snapshots, prompt="sh job.sh", wrapped="command")


def wrapped_agent():
    with shop.Shop(OUTSIDE) as service:
        kill_in_a_write(service, wrap("pi", ROOT / "programs/pi", "-p", shop.url("pi", "")))
    operations = [op("shell", "unknown"), request("pi", "first"), request("pi", "cut-off", "unknown")]
    snapshots = [{"files": {text: file(text) for text in ("first", "cut-off")}}]
    expect("pi", "waiting", operations, snapshots=snapshots, prompt=..., wrapped="pi")


SCENES = doubted, requests, wrapped_script, wrapped_agent
