"""A task's script, and the tree that it must leave, worked out without running it."""

import hashlib
import stat
from dataclasses import dataclass

from support import scripts, trees

SOURCE = {"journal": "begun\n", "old": "from the source\n"}
_FILE, _PROGRAM, _FOLDER = (oct(mode) for mode in (stat.S_IFREG | 0o644, stat.S_IFREG | 0o755, stat.S_IFDIR | 0o755))
_LINK = oct(stat.S_IFLNK | 0o777)


@dataclass
class Plan:
    replies: list
    texts: list
    """One for each outside action, and none twice."""
    tree: dict


def walk(folder):
    return trees.walk(folder, times=False)


def _file(text, mode=_FILE):
    return mode, 0, hashlib.sha256(text.encode()).hexdigest()


def draw(task, chance):
    kinds = ["keyed", "settled", "bare", "append", *chance.choices(("keyed", "append", "write", "run"), k=3)]
    chance.shuffle(kinds)
    calls, texts, journal, old, tree = [], [], SOURCE["journal"], "old", {}
    for number, kind in enumerate(kinds):
        text = f"{task}.{number}"
        if kind == "write":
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
    return Plan([*map(scripts.turn, calls), scripts.DONE], texts, {path.encode(): each for path, each in tree.items()})
