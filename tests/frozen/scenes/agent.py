"""Our agent, its ledger, and the people who supervise it."""

import anyio
import nats

from deadreckon.host import nats_server
from deadreckon.host.home import Home
from frozen.scenes.stage import (
    ROOT,
    arguments,
    await_event,
    expect,
    file,
    op,
    position,
    posted,
    rig,
    run,
    sha256,
    tasks,
)
from support.model_server import ModelServer
from support.scripts import DONE, use, write


def ledger():
    text, times = "0123456789 ✓\n", 10_000
    calls = [use("post", text=text) for text in ("hello", "later", "forbidden")]
    run("ledger", [*calls, use("repeat", text=text, times=times), DONE])
    rig.cli("undo", "ledger", "op-1", "--note", "a mistake", "--resume")
    rig.cli("undo", "ledger", "op-2", "--by-hand", "--note", "removed it")
    rig.cli("revoke", "ledger", "post", "--note", "no longer needed", "--resume")
    operations = [posted("hello", undone_by="op-5"), posted("later", attempts=2), op("post", "failed"), op("repeat")]
    operations += [op("post", undoes="op-1", receipt={"posted": "undo hello"}), op("post", revokes=True)]
    expect("ledger", "completed", operations, results={"op-4": sha256((text * times).encode())}, turns=5)


def waiting_for_people():
    run("unknown", [use("mail", text="anyone?"), DONE], status=3)
    expect("unknown", "needs_decision", [op("mail", "unknown", args={"text": "anyone?"})])
    run("pending", [use("pay", text="rent"), DONE], status=3)
    expect("pending", "needs_decision", [op("pay", "intended", 0, args={"text": "rent"})])


def decided():
    (config := ROOT / "policy.toml").write_text('[policy]\nrequire_approval = ["post"]\napprovers = ["ada"]\n')
    replies = [use("post", text="yes"), use("pay", text="no"), use("mail", text="maybe"), use("missing"), DONE]
    run("decided", replies, status=3, env={"DEADRECKON_CONFIG": str(config)})
    rig.cli("approve", "decided", "op-1", "--note", "fine", "--resume", status=3)
    rig.cli("deny", "decided", "op-2", "--note", "too much", "--resume", status=3)
    rig.cli("resolve", "decided", "op-3", "--as", "happened", "--note", "it came", "--resume")
    operations = [posted("yes"), op("pay", "cancelled", 0), op("mail"), op("missing", "cancelled", 0)]
    expect("decided", "completed", operations)


def loosened():
    """Its policy lies in its workspace, so the task could have changed it."""
    (ROOT / "loosened").mkdir()
    (config := ROOT / "loosened/deadreckon.toml").write_text('[policy]\nrequire_approval = ["post"]\n')
    env = {"DEADRECKON_CONFIG": str(config)}
    replies = [write("a", ""), use("post", text="allowed"), DONE]
    run("loosened", replies, files=True, status=3, env=env)
    config.write_text("[policy]\n")
    run("loosened", replies, files=True, status=3, env=env)
    rig.cli("accept", "loosened", "--note", "I changed it", env=env)
    rig.cli("approve", "loosened", "op-2", "--resume", env=env)
    expect("loosened", "completed", [op("write_file"), posted("allowed")])


def unsteady_model():
    """It is overloaded, then says nothing, and then goes in circles."""
    again = use("missing")
    with ModelServer() as model:
        model.faults, model.script = [(503, "overloaded")], [[{"text": ""}, again], *[again] * 4, DONE]
        env = {"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": "test-only"}
        run("unsteady", [], "--model", "openai:any", env=env)
    expect("unsteady", "completed", [op("missing", "cancelled", 0)] * 5)


def going_back():
    run("rewound", [write("a", "one"), use("post", text="stands"), write("a", "two"), DONE], files=True)
    at = position("rewound", "operation_confirmed")
    before = position("rewound", "exchange_closed")
    rig.cli("fork", "rewound", "--at", at, "--id", "forked")
    rig.cli("rewind", "rewound", "--to", at, "--note", "try again")
    operations, one = [op("write_file"), posted("stands"), op("write_file")], {"files": {"a": file("one")}}
    expect("rewound", "waiting", operations, snapshots=[one, {"at": before, "files": {"a": file("two")}}])
    origin = {"prompt": tasks["rewound"]["show"]["prompt"], "forked_from": {"task": "rewound", "at": at}}
    inherited = [each | {"owner": "rewound"} for each in operations[:2]]  # those before the point, and outside ones
    expect("forked", "waiting", inherited, snapshots=[one], **origin)


def erased():
    run("erased", [write("a", "gone"), use("post", text="erased"), DONE], files=True)
    rig.cli("erase", "erased", "--note", "asked for")
    expect("erased", "stopped", prompt="")


def stopped_and_failed():
    run("stopped", [use("start_job", command="sleep 600"), DONE, DONE], files=True)
    rig.cli("send", "stopped", "And one more thing")
    rig.cli("stop", "stopped", "--all", "--note", "enough")
    expect("stopped", "stopped", [op("start_job")], jobs=[{"command": "sleep 600", "state": "stopped"}])
    run("failed", [use("sleep", seconds=0.01), DONE], "--max-turns", 1, status=1)
    expect("failed", "failed", [op("sleep")])


def repaired():
    async def spoil():
        async with await nats.connect(nats_server.url(Home(rig.home))) as connection:
            await connection.jetstream().publish("deadreckon.events.repaired", b"not an event")

    run("repaired", [DONE])
    anyio.run(spoil)
    rig.cli("repair", "repaired", "--note", "a stray message", "--resume")
    expect("repaired", "completed")


def unserved():
    rig.cli("run", "The task unserved ✓", "--id", "unserved", "--model", "openai:any", "--pool", "none", "--detach")
    await_event("unserved", "task_stalled")
    expect("unserved", "waiting")


def unfinished():
    """Killed between an outside action and its result."""
    replies = [write("before", "1"), use("post", text="cut off"), write("after", "2"), use("post", text="last"), DONE]
    rig.crash("before:operation_confirmed:2", *arguments("unfinished", replies, files=True))
    expect("unfinished", "waiting", [op("write_file"), op("post", "unknown")])


SCENES = (
    ledger,
    waiting_for_people,
    decided,
    loosened,
    unsteady_model,
    going_back,
    erased,
    stopped_and_failed,
    repaired,
    unfinished,
    unserved,
)
