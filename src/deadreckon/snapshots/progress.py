"""Long work in a thread: how far it is, and a way to end it."""


class Abandoned(Exception):
    """Nobody waits for this work any more."""


class Progress:
    def __init__(self) -> None:
        self.done_bytes = 0
        self.done_files = 0
        self.total_bytes = 0
        self.abandoned = False

    def __str__(self) -> str:
        return f": {self.done_bytes / 1e6:.0f} of {self.total_bytes / 1e6:.0f} MB" if self.total_bytes else ""

    def advance(self, size: int = 0) -> None:
        if self.abandoned:
            raise Abandoned
        self.done_bytes += size
