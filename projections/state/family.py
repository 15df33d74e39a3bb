"""A task's place in a tree: its parent, and what it has heard of its children."""

import re

from msgspec import Struct, field

from deadreckon.projections.state.operation import Operation
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Setup, Snapshot, Status, Usage

FINISHED: frozenset[Status] = frozenset({"completed", "completed_with_doubts", "failed", "stopped"})

_CHILD_SUFFIX = re.compile(r"--[0-9a-f]{12}$")
_STEM_CHARS = 50


def child_id(parent: str, key: str) -> str:
    """The key of the operation that starts it fixes it. The stem is the root's id."""
    return f"{_CHILD_SUFFIX.sub('', parent)[:_STEM_CHARS]}--{key[-12:]}"


def started_by(task_id: str, op: Operation) -> str | None:
    """The child, if the operation has started one."""
    return child_id(op.owner or task_id, op.key) if op.starts_child and op.state == "confirmed" else None


def may_be_child(task_id: str) -> bool:
    return _CHILD_SUFFIX.search(task_id) is not None


class Child(Struct):
    id: str
    op: str
    setup: Setup | None
    """None if only a person's word says that it was started."""
    snapshot: Snapshot | None
    news: ev.ChildChanged | None = None
    """None until its task is known to exist."""
    news_at: float = 0.0
    endings: tuple[tuple[int, int], ...] = ()
    """Each time that its parent was told of its end: the parent's position then, and its own."""
    left_stopped: bool = False
    """It was stopped with its parent, which was then rewound or had finished."""

    @property
    def status(self) -> Status:
        return self.news.status if self.news else "running"

    @property
    def has_ended(self) -> bool:
        """One that was only stopped with its parent goes on with it too."""
        return (
            self.news is not None
            and self.news.status in FINISHED
            and (self.left_stopped or not self.news.stopped_with_parent)
        )

    def heard_up_to(self, n: int) -> int:
        """How far into its log its parent's memory at this position reaches."""
        return max((own for parents, own in self.endings if parents <= n), default=0)


class Family(Struct):
    lineage: ev.Lineage | None = None
    children: dict[str, Child] = field(default_factory=dict)
    unfinished: dict[str, Child] = field(default_factory=dict)
    stop: tuple[int, ev.StopRequested] | None = None
    """Its last stop and that one's position, for its children to follow."""
    followed_stop: int = 0
    """The position of the last of its parent's stops that it has followed."""
    first_closed_n: int = 0

    @property
    def parent(self) -> str | None:
        return self.lineage.parent if self.lineage else None

    @property
    def stopped_with_parent(self) -> bool:
        return self.stop is not None and self.stop[1].with_parent is not None

    @property
    def is_in_tree(self) -> bool:
        return bool(self.lineage or self.children)

    def _news(self) -> list[ev.ChildChanged]:
        return [child.news for child in self.children.values() if child.news]

    @property
    def doubts(self) -> int:
        return sum(news.doubts for news in self._news())

    @property
    def descendants(self) -> int:
        return len(self.children) + sum(news.descendants for news in self._news())

    @property
    def turns(self) -> int:
        return sum(news.turns for news in self._news())

    @property
    def spent(self) -> Usage:
        return sum((news.spent for news in self._news() if news.spent != _NO_USAGE), _NO_USAGE)


_NO_USAGE = Usage()
