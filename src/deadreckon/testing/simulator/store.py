"""The store in memory. It passes the same contract suite as the folder and S3."""

from deadreckon.errors import StoreError
from deadreckon.storage.store import Listed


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

    def listing(self, prefix: str) -> dict[str, Listed]:
        names = (name for name in self.objects if name.rpartition("/")[0] + "/" == prefix)
        return {name: Listed(len(self.objects[name]), 0) for name in names}

    def delete(self, name: str) -> None:
        self.objects.pop(name, None)
