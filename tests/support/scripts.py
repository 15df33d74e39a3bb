"""Replies for a scripted model."""

DONE = {"text": "done"}


def call(tool, /, **args):
    return {"tool": tool, "args": args}


def turn(*calls):
    return {"calls": list(calls)}


def use(tool, /, **args):
    return turn(call(tool, **args))


def shell(command, **args):
    return use("shell", command=command, **args)


def write(path, content):
    return use("write_file", path=path, content=content)
