"""Changes one part of a decoded document, so that most inputs get past the decoder."""

from copy import deepcopy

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
