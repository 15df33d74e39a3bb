"""A task's steps, and the tree that it must leave, worked out without running it."""

import hashlib
import re
import stat
from dataclasses import dataclass

from support import scripts, trees

SOURCE = {"journal": "begun\n", "old": "from the source\n"}
_FILE, _PROGRAM, _FOLDER = (oct(mode) for mode in (stat.S_IFREG | 0o644, stat.S_IFREG | 0o755, stat.S_IFDIR | 0o755))
_LINK = oct(stat.S_IFLNK | 0o777)


FINISHED = "all went well"
_CURL = 'curl -sS --fail-with-body -H "Sent: $(date +%s.%N)"'


@dataclass
class Command:
    """For the built-in shell: "curl" writes through the gateway, "direct" goes round it, and "local" changes files."""

    kind: str
    text: str

    def worded(self, version):
        text = self.text
        work = {
            "curl": f"{_CURL} -d version={version} $SERVICE_URL/notes/{text}",
            "direct": f"{_CURL} --noproxy '*' -d version={version} $DIRECT_URL/notes/{text}",
            "local": f"mkdir -p {text} && echo {version} >{text}/file && sleep 0.05 && echo {text} >{text}/file",
        }
        return f"sleep 0.05 && {work[self.kind]} && sleep 0.1 && echo {FINISHED}"


@dataclass
class Plan:
    steps: list
    """Commands, and calls of other tools."""
    texts: list
    """One for each outside action of a declared tool, and none twice."""
    tree: dict

    @property
    def writes(self):
        return [step for step in self.steps if isinstance(step, Command) and step.kind != "local"]


def text_sent_by(task, op):
    """What a command, or a request of one, is to write at the service. None for any other operation."""
    command = task.ledger.operations[op.parent or op.id]
    found = command.tool == "shell" and re.search(r"/notes/(\S+)", command.args.value["command"])
    return found[1] if found else None


def walk(folder):
    return trees.walk(folder, times=False)


def _file(text, mode=_FILE):
    return mode, 0, hashlib.sha256(text.encode()).hexdigest()


def draw(task, chance):
    kinds = ["keyed", "settled", "bare", "append", "curl", "direct", "local"]
    kinds += chance.choices(("curl", "curl", "keyed", "append", "write", "run"), k=3)
    chance.shuffle(kinds)
    calls, texts, journal, old, tree = [], [], SOURCE["journal"], "old", {}
    for number, kind in enumerate(kinds):
        text = f"{task}.{number}"
        if kind in ("curl", "direct", "local"):
            calls.append(Command(kind, text))
            tree |= {text: (_FOLDER, 0, None), f"{text}/file": _file(f"{text}\n")} if kind == "local" else {}
        elif kind == "write":
            content = chance.randbytes(chance.randint(1, 2000)).hex()
            calls.append(scripts.call("write_file", path=f"{text}/file", content=content))
            tree |= {text: (_FOLDER, 0, None), f"{text}/file": _file(content)}
        elif kind == "run":
            command = f"echo {text} >> journal && mv {old} {text} && sleep 0.05 && ln -s {text} {text}.link"
            calls.append(scripts.call("run", command=f"{command} && chmod 755 {text}"))
            journal, old, tree[f"{text}.link"] = f"{journal}{text}\n", text, (_LINK, 0, text.encode())
        else:
            calls.append(scripts.call(kind, text=text))
            if kind == "append":
                journal += f"{text}\n"
            else:
                texts.append(text)
    tree |= {"journal": _file(journal), old: _file(SOURCE["old"], _FILE if old == "old" else _PROGRAM)}
    return Plan(calls, texts, {path.encode(): each for path, each in tree.items()})
