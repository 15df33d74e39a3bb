"""Values as TOML, each on one line and with nothing that could steer a terminal."""

import re
from collections.abc import Mapping


def _escaped(character: str) -> str:
    if character in '"\\':
        return "\\" + character
    if character.isprintable():
        return character
    if "\ud800" <= character <= "\udfff":  # TOML has no way to write half of a pair
        return f"\\\\u{ord(character):04x}"
    return f"\\u{ord(character):04x}" if character <= "\uffff" else f"\\U{ord(character):08x}"


def key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else value(name)


def value(given: object) -> str:
    match given:
        case bool():
            return str(given).lower()
        case float() if given.is_integer() and abs(given) < 1e15:
            return str(int(given))
        case int() | float():
            return repr(given)
        case Mapping():
            return f"{{ {', '.join(lines(given))} }}" if given else "{}"
        case list() | tuple():
            return f"[{', '.join(map(value, given))}]"
    return f'"{"".join(map(_escaped, str(given)))}"'


def lines(terms: Mapping[str, object]) -> list[str]:
    return [f"{key(name)} = {value(each)}" for name, each in terms.items()]


def header(*path: str) -> str:
    return f"[{'.'.join(map(key, path))}]"
