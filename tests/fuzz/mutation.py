"""Changes one part of an input, so that most inputs get past the first check."""

import re
from copy import deepcopy
from itertools import pairwise
from random import Random

NUMBERS = (0, 1, 2, 3, 5, -1, 2**31, 2**53 - 1, 2**63 - 1, 2**64 - 1, -(2**63))


def _places(value, name=None):
    """Each container and key below this value, with the name of the field that it belongs to."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            field = key if isinstance(value, dict) else name
            yield value, key, field
            yield from _places(value[key], field)


def change(document, random, extremes, donor=None):
    """In place. New values come from the document, from the donor, and from `extremes`."""
    if not (places := list(_places(document))):
        return
    container, key, name = random.choice(places)
    old, roll = container[key], random.random()
    alike = [(c[k], field) for c, k, field in (*places, *_places(donor)) if type(c[k]) is type(old)]
    if roll < 0.1:
        del container[key]
    elif roll < 0.2 and isinstance(container, list):
        container.insert(random.randrange(len(container) + 1), deepcopy(old))
    elif roll < 0.5:
        container[key] = deepcopy(random.choice([value for value, field in alike if field == name]))
    elif roll < 0.6:
        container[key] = deepcopy(random.choice(alike)[0])
    elif isinstance(old, bool):
        container[key] = not old
    else:
        fitting = [value for value in extremes if type(value) is type(old)]
        container[key] = deepcopy(random.choice(fitting if fitting and roll < 0.95 else extremes))


def edit(data, random, words):
    """Changes bytes, often at the edge of a word or a line. The first line names the parser, and stays."""
    parser, _, data = data.partition(b"\n")
    for _ in range(random.choice((1, 1, 2, 4))):
        edges = [0, len(data), *(edge.start() for edge in re.finditer(rb"\b|(?<=\n)", data[:2000]))]
        start = random.choice(edges) if random.random() < 0.7 else random.randint(0, len(data))
        end = random.choice([start, start, start + 1, min((at for at in edges if at > start), default=start)])
        copied = data[(at := random.choice(edges)) : at + random.randrange(40)]
        new = random.choice([*random.choices(words, k=4), copied, random.randbytes(1), b""])
        data = data[:start] + new + data[end:]
    return parser + b"\n" + data


def pieces(data):
    """As a network might deliver it. The same data is always cut alike, so that a finding can be replayed."""
    random = Random(data)
    cuts = sorted({0, len(data), *(random.randint(0, len(data)) for _ in range(random.choice((1, 4, 100))))})
    return [data[start:end] for start, end in pairwise(cuts)]
