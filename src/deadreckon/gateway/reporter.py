"""What one command's gateway asks the ledger, and what it has to tell the model."""

import threading
from typing import Literal

from deadreckon.gateway.messages import Refusal
from deadreckon.gateway.wire import CalledOff
from deadreckon.schemas.gateway import Accounts, Address, Passage, Prompting, Reaching, Sending

_MOST_REMARKS = 20


class Reporter:
    def __init__(self, accounts: Accounts) -> None:
        self.tell = accounts
        self.is_closed = False
        self._reaching = threading.Lock()
        self._reached: set[tuple[str, str]] = set()
        self._remarks: dict[str, str] = {}

    def ask(self, report: Reaching | Sending | Prompting) -> Passage:
        if self.is_closed:
            raise CalledOff
        passage = self.tell(report)
        if passage.refusal is not None:
            raise Refusal(passage.status, passage.refusal)
        return passage

    def reach(self, address: Address, how: Literal["read", "connection"]) -> None:
        """A refusal is not remembered, since a hold can end while a job runs."""
        if (address.name, how) not in self._reached:
            with self._reaching:
                if (address.name, how) not in self._reached:
                    self.ask(Reaching(address, how))
                    self._reached.add((address.name, how))

    def remark(self, text: str, topic: str | None = None) -> None:
        """Only those with a topic, which matter less, are dropped first when there are too many."""
        if text and len(self._remarks) < _MOST_REMARKS * (1 if topic else 2):
            self._remarks[topic or text] = text

    def withdraw(self, topic: str) -> None:
        self._remarks.pop(topic, None)

    def remarks(self) -> list[str]:
        return list(self._remarks.copy().values())
