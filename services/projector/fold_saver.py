"""When the projector saves a long task's fold."""

import logging
import time
from collections.abc import Iterable

from deadreckon.log.saved_folds import SavedFolds
from deadreckon.projections.state.task import Task

logger = logging.getLogger(__name__)

NEW_EVENTS = 500
"""Fewer are read about as soon as a file is."""
# A save takes longer as its task grows, so there is a rest of this many times as long after it.
_REST = 20


class FoldSaver:
    def __init__(self, folds: SavedFolds) -> None:
        self._folds = folds
        self._saved_at: dict[str, int] = {}
        self._rested_at = 0.0

    def rest_left(self) -> float:
        return self._rested_at - time.monotonic()

    def due(self, tasks: Iterable[Task]) -> Task | None:
        """The one that has gone longest without."""
        wanting = [task for task in tasks if task.readable and self._unsaved(task) >= NEW_EVENTS]
        return max(wanting, key=self._unsaved, default=None)

    def _unsaved(self, task: Task) -> int:
        saved_at = self._saved_at.get(task.id, 0)
        is_gone = 0 < saved_at < task.chain.n and not self._folds.has(task.id)
        return task.chain.n if is_gone else task.chain.n - saved_at

    def save(self, task: Task) -> None:
        began, self._saved_at[task.id] = time.monotonic(), task.chain.n
        try:
            self._folds.save(task)
        except (OSError, RecursionError) as error:
            logger.warning("%s: its fold was not saved, so it resumes from the stream alone: %s", task.id, error)
        self._rested_at = time.monotonic() + _REST * (time.monotonic() - began)
