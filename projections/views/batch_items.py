"""The items of a batch, for a person who is to say which of them happened."""

from msgspec import Struct

from deadreckon.projections.state.operation import Operation
from deadreckon.schemas.values import Payload, shorten

_ITEM_CHARS = 200


class BatchItem(Struct, frozen=True):
    number: int
    happened: bool
    """Whether that is known."""
    text: str
    """Empty if the log has only an excerpt of the arguments."""


def items(op: Operation) -> list[BatchItem]:
    if not op.size:
        return []
    given = op.args.value.get(op.attempts[0].contract.batch) if isinstance(op.args.value, dict) else None
    texts = [Payload(each).text for each in given] if isinstance(given, list) else [""] * op.size
    return [BatchItem(n, n in op.done, shorten(" ".join(text.split()), _ITEM_CHARS)) for n, text in enumerate(texts, 1)]
