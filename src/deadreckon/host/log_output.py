"""Where log records go, and in what form."""

import json
import logging
from datetime import UTC, datetime

from deadreckon.schemas.wording import clean

_FACTS = ("task", "event", "n", "actor")


class _Json(logging.Formatter):
    def __init__(self, constant: dict[str, str]) -> None:
        super().__init__()
        self._constant = constant

    def format(self, record: logging.LogRecord) -> str:
        line = {"time": datetime.fromtimestamp(record.created, UTC).isoformat(), "level": record.levelname.lower()}
        line |= self._constant | {"message": record.getMessage()}
        line |= {name: getattr(record, name) for name in _FACTS if hasattr(record, name)}
        return json.dumps(line | ({"traceback": self.formatException(record.exc_info)} if record.exc_info else {}))


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return clean(super().format(record))


def _install(level: int, formatter: logging.Formatter) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logger = logging.getLogger("deadreckon")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level)


def for_a_command(level: int) -> None:
    _install(level, _Text("deadreckon: %(message)s"))


def for_services(form: str, **constant: str) -> None:
    _install(logging.INFO, _Json(constant) if form == "json" else _Text("%(asctime)s %(levelname)s %(message)s"))
