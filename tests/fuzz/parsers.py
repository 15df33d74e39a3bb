"""Several parsers in one target. The first line of an input names one, and the rest is for it."""


def named(examples):
    return [check.__name__.encode() + b"\n" + each for check, inputs in examples.items() for each in inputs]


def run(examples, data):
    name, _, rest = data.partition(b"\n")
    return next((check(rest) for check in examples if check.__name__.encode() == name), None)


def fields(data, count):
    """The first lines as text, and then the rest."""
    return [*data.decode(errors="surrogateescape").split("\n", count - 1), *[""] * count][:count]
