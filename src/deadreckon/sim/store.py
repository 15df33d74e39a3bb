"""The store in memory. It passes the same contract suite as the folder."""

from deadreckon.errors import StoreError


class MemoryStore:
    folder = None

    def __init__(self) -> None:
        self.objects: dict[str, bytes] = {}
        self.full = False

    def put(self, name: str, data: bytes) -> bool:
        if self.full:
            raise StoreError("cannot write to the store: it is full")
        if name in self.objects:
            return False
        self.objects[name] = data
        return True

    def get(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        return self.objects[name][start:][:length] if name in self.objects else None

    def sizes(self, prefix: str) -> dict[str, int]:
        return {name: len(data) for name, data in self.objects.items() if name.rpartition("/")[0] + "/" == prefix}
