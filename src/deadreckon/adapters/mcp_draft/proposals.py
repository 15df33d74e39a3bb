"""Guesses at a write's contract. Each is a question, and the terms that hold if the answer is yes."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from deadreckon.adapters.mcp_draft import shapes
from deadreckon.adapters.mcp_draft.shapes import Field, Shape, words

Terms = dict[str, Any]

_KEY_SECONDS, _LAG_SECONDS, _MOST_MATCHED = 3600, 120, 3
_DEDUPLICATES = re.compile(r"idempoten|de-?dup", re.I)
_KEY_NAMES = ("key", "request id", "client token", "client request id", "client request token", "external id", "nonce")
_QUERY_NAMES = ("query", "q", "search", "text", "keyword", "term")
_TITLE_NAMES = ("subject", "title", "name", "summary", "text", "message", "content", "body")
_TIME_NAMES = ("created at", "created", "create time", "creation time", "sent at", "sent", "timestamp", "ts", "date")
_RISKY_VALUES = ("production", "prod", "live", "public")


class Proposal(NamedTuple):
    question: str | None
    """One on each line. None if the server itself says so."""
    terms: Terms


def _named(names: Sequence[str] | dict[str, Field], wanted: Sequence[str]) -> str | None:
    spelt = {" ".join(words(name)): name for name in names}
    return next((spelt[each] for each in wanted if each in spelt), None)


def _id_names(tool: Shape) -> list[str]:
    return ["id", *(f"{noun} {end}" for noun in sorted(tool.nouns) for end in ("id", "number")), "uuid", "number"]


def _key_argument(write: Shape) -> str | None:
    texts = {name: each for name, each in write.arguments.items() if each.is_scalar and not each.choices}
    described = (name for name, each in texts.items() if _DEDUPLICATES.search(f"{name} {each.description}"))
    # A required `key` names what is written, as in a store of values.
    return next(described, None) or _named([name for name in texts if name not in write.input.required], _KEY_NAMES)


def _batch_argument(write: Shape) -> str | None:
    is_bulk = not shapes.BULK.isdisjoint(write.words)
    for name in write.input.required:
        if (field := write.arguments.get(name)) is None or field.schema.get("uniqueItems"):
            continue
        is_its_subject = is_bulk or not write.nouns.isdisjoint(words(name))
        may_be_list = is_bulk and "type" not in field.schema and name.endswith("s")
        if may_be_list or (field.is_a("array") and (is_its_subject or write.verb in shapes.MAKING | shapes.REMOVING)):
            return name if is_its_subject or field.item.is_a("object") else None
    return None


def _asked(read: Shape, write: Shape, key: str | None, batch: str | None) -> Terms | None:
    """The read's arguments, from the write's. None if it needs one that the write lacks."""
    given = [name for name in write.input.required if name in write.arguments and name != batch]
    # Optional filters stay out, apart from the key: one that is misread would hide the receipt.
    asked: Terms = {name: f"{{arguments.{name}}}" for name in read.input.required if name in given}
    if key in read.arguments and batch is None:
        asked[str(key)] = "{key}"
    query, title = _named(read.input.required, _QUERY_NAMES), _named(given, _TITLE_NAMES)
    if query and title and query not in asked:
        asked[query] = f"{{arguments.{title}}}"
    return asked if asked.keys() >= set(read.input.required) else None


def _list_in(read: Shape, write: Shape) -> tuple[str, Field] | None:
    """The path of the list in its result, and an entry. An empty path if it has no schema for its result."""
    is_listing = read.verb in shapes.LISTING
    if not read.output.fields:
        return ("", Field({}, {})) if is_listing else None
    lists = [(path, each.item) for path, each in read.output.below() if each.is_a("array")]
    entries = [(path, item) for path, item in lists if item.fields or (is_listing and not item.is_a("string"))]
    return max(entries, key=lambda pair: len(write.nouns & set(words(pair[0]))), default=None)


def _match(write: Shape, entry: Field, key: str | None, batch: str | None) -> Any:
    source = write.input if batch is None else write.arguments[batch].item
    own = source.fields
    names = [name for name in source.required or own if name in own and own[name].is_scalar and name != key]
    shown = [name for name in names if name in entry.fields] if entry.fields else names[:_MOST_MATCHED]
    if batch is not None and not own:
        return "{item}" if source.is_a("object") or "type" not in source.schema else None
    return shown


def _lookup_by(read: Shape, write: Shape, key: str | None, batch: str | None) -> tuple[int, Terms] | None:
    """With how well the two seem to belong together."""
    asked, found = _asked(read, write, key, batch), _list_in(read, write)
    if asked is None or found is None:
        return None
    path, entry = found
    kinship = len(write.nouns & (read.nouns | set(words(path))))
    if not kinship and write.nouns and (read.nouns or not asked):
        return None
    lookup: Terms = {"tool": read.name, "arguments": asked, "receipts": path}
    if "{key}" not in asked.values():
        if not (match := _match(write, entry, key, batch)):
            return None
        own_id = _named(entry.fields, _id_names(write))
        lookup |= {"match": match, "id": own_id != "id" and own_id, "time": _named(entry.fields, _TIME_NAMES)}
    score = 4 * kinship + 8 * ("match" not in lookup) + 2 * bool(entry.fields) + len(asked) - len(read.nouns)
    return score, {term: each for term, each in lookup.items() if each}


def _lookup(write: Shape, reads: Sequence[Shape], key: str | None, batch: str | None) -> Proposal | None:
    found = [each for read in reads if (each := _lookup_by(read, write, key, batch))]
    if not found or write.verb in shapes.REMOVING:  # what it removed is in no list
        return None
    _, lookup = max(found, key=lambda each: each[0])
    what = "by that key" if "match" not in lookup else "unchanged, in a list that is whole or has the newest first"
    question = f"Does it show within this many seconds, {what}?"
    question += "" if "receipts" in lookup else '\nIs the result itself the list? If not, add receipts = "FIELD".'
    return Proposal(question, {"lookup": lookup, "settle_within": _LAG_SECONDS})


def _key(write: Shape, key: str) -> Proposal:
    question = "Is a second call with the same key dropped, for this many seconds"
    said = set(words(write.arguments[key].description))
    for name, field in write.arguments.items():
        named = [each for each in field.choices if said >= set(words(each)) > set()]
        if "only" in said and 0 < len(named) < len(field.choices):
            case = {"arguments": {name: named}, "key_ttl": _KEY_SECONDS}
            return Proposal(f"{question}, in this case?", {"key_argument": key, "when": [case]})
    return Proposal(f"{question}?", {"key_argument": key, "key_ttl": _KEY_SECONDS})


def _cases(write: Shape) -> Proposal | None:
    reads, risks = [], []
    for name, field in write.arguments.items():
        reading = [each for each in field.choices if shapes.READING.intersection(words(each)[:1])]
        if 0 < len(reading) < len(field.choices):
            reads.append({"arguments": {name: reading}, "effect": "none"})
        elif words(name) == ["dry", "run"] and field.is_a("boolean"):
            reads.append({"arguments": {name: True}, "effect": "none"})
        elif risky := [each for each in field.choices if each.lower() in _RISKY_VALUES]:
            risks.append({"arguments": {name: risky}, "approval": True})
    questions = ["Does such a call change nothing?"] * bool(reads) + ["Should a person approve these?"] * bool(risks)
    return Proposal("\n".join(questions), {"when": [*reads, *risks]}) if questions else None


def _undo_by(other: Shape, write: Shape) -> Terms | None:
    made = dict(write.output.below())
    made_id = _named(list(made), [f"{place}{name}" for place in ("", "result ", "data ") for name in _id_names(write)])
    arguments = {}
    for name in other.input.required:
        if name in write.input.required and name in write.arguments:
            arguments[name] = f"{{arguments.{name}}}"
        elif name in made or (_named([name], _id_names(write)) and (made_id or not made)):
            arguments[name] = f"{{receipt.{name if name in made else made_id or 'id'}}}"
        else:
            return None
    # One that is given only the write's place, such as a table, would remove more than the write made.
    names_it = any("{receipt." in each for each in arguments.values()) or arguments.keys() == set(write.input.required)
    is_one_of_many = _batch_argument(write) not in (None, *arguments)
    return {"tool": other.name, "arguments": arguments} if arguments and names_it and not is_one_of_many else None


def _undo(write: Shape, writes: Sequence[Shape]) -> Proposal | None:
    opposites = (each for each in writes if each.verb in shapes.REMOVING and each.nouns == write.nouns)
    undo = next(filter(None, (_undo_by(each, write) for each in opposites)), None)
    if undo is None or write.verb not in shapes.MAKING:
        return None
    return Proposal("Does this take it back, and nothing else?", {"undo": undo})


def _idempotence(write: Shape, is_trusted: bool) -> Proposal | None:
    said = write.hints.idempotent_hint
    if said and is_trusted:
        return Proposal(None, {"idempotent": True})
    is_likely = write.verb in shapes.SETTING | shapes.REMOVING - {"refund"} or "idempotent" in words(write.description)
    if said or (said is None and is_likely and _key_argument(write) is None):
        return Proposal("Does a second, equal call change nothing more?", {"idempotent": True})
    return None


def _joined(first: Proposal, second: Proposal | None) -> Proposal:
    """For terms that are refused or unsafe apart."""
    return first if second is None else Proposal(f"{first.question}\n{second.question}", first.terms | second.terms)


def _recovery(write: Shape, reads: Sequence[Shape]) -> Iterator[Proposal | None]:
    key, batch = _key_argument(write), _batch_argument(write)
    keyed, lookup = None if key is None else _key(write, key), _lookup(write, reads, key, batch)
    if keyed and lookup and "match" not in lookup.terms["lookup"]:
        is_honoured = _DEDUPLICATES.search(f"{key} {write.arguments[str(key)].description}")
        keyed = keyed if is_honoured else Proposal("Is the key stored?", {"key_argument": key})
        keyed, lookup = _joined(keyed, lookup), None
    yield keyed
    yield _joined(Proposal("Does each item take effect by itself?", {"batch": batch}), lookup) if batch else lookup
    yield None if keyed and "when" in keyed.terms else _cases(write)


def for_write(write: Shape, reads: Sequence[Shape], writes: Sequence[Shape], is_trusted: bool) -> list[Proposal]:
    return list(filter(None, (_idempotence(write, is_trusted), *_recovery(write, reads), _undo(write, writes))))


def for_read(read: Shape, is_trusted: bool) -> Proposal:
    is_said = read.says_it_reads and is_trusted and not read.sounds_like_a_change
    return Proposal(None if is_said else "Does each of these only read?", {"effect": "none"})


def for_server(writes: Sequence[Shape]) -> Iterator[Proposal]:
    if writes:
        rules = [{"status": 429, "means": "try-later"}, {"status": "4xx", "means": "not-happened"}]
        yield Proposal("Does an error with such a status mean that nothing happened?", {"errors": rules})
    flags = [name for each in writes for name, field in each.output.fields.items() if field.is_a("boolean")]
    if flag := _named(flags, ("ok", "success")):
        yield Proposal("Is a result with this an error?", {"error_if": {"field": flag, "equals": False}})
