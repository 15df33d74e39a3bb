"""An outside service on virtual time, with faults, and with its own history of effects."""

import anyio

from deadreckon import Call, Rejected, Uncertain, tool

CONTRACTS = {
    "keyed": {"key_ttl": 86_400},
    "keyed+lookup": {"key_ttl": 86_400, "lookup": True},
    "settled": {"lookup": True, "settle_within": 120},
    "lookup": {"lookup": True},
    "bare": {},
}
LATE_SECONDS = 90


class Remote:
    def __init__(self, bench, *faults, lag=0, key_ttl=86_400):
        self.now = bench.world.machine.now
        self.faults, self.lookup_faults = list(faults), []
        self.lag, self.key_ttl = lag, key_ttl
        self.requests, self.lookups, self.undone = [], [], []
        self._arrivals = []

    def _history(self, until):
        """Every effect there has been. A request counts from the moment that it arrives."""
        effects = []
        for at, key, text, keyed in sorted(arrival for arrival in self._arrivals if arrival[0] <= until):
            if not (keyed and any(e["key"] == key and at - e["at"] < self.key_ttl for e in effects)):
                effects.append({"id": len(effects) + 1, "key": key, "text": text, "at": at})
        return effects

    @property
    def effects(self):
        """Including those still on their way, and those that were undone."""
        return [effect["text"] for effect in self._history(float("inf"))]

    def arrive(self, key, text, keyed=False, delay=0):
        self._arrivals.append((self.now() + delay, key, text, keyed))

    async def post(self, key, text, keyed):
        self.requests.append((self.now(), key))
        fault = self.faults.pop(0) if self.faults else None
        if fault == "outage":
            raise Rejected("connection refused", retry_after=0)
        if fault in ("429", "401"):
            raise Rejected(fault, retry_after=30 if fault == "429" else None)
        if fault not in ("request lost", "500 before", "503"):
            self.arrive(key, text, keyed, LATE_SECONDS if fault == "late commit" else 0)
        if fault == "duplicate delivery":
            self.arrive(key, text, keyed)
        if fault in ("request lost", "reply lost"):
            await anyio.sleep_forever()
        if fault in ("500 before", "500 after", "late commit", "503"):
            raise Uncertain(fault[:3], retry_after=45 if fault == "503" else None)
        return next(effect for effect in reversed(self._history(self.now())) if effect["key"] == key)

    async def find(self, call: Call):
        self.lookups.append(self.now())
        if self.lookup_faults:
            return self.lookup_faults.pop(0)()
        return [effect for effect in self._history(self.now() - self.lag) if effect["key"] == call.key]

    def tool(self, contract="bare", name="send", **more):
        terms = CONTRACTS[contract] | more
        has_lookup = terms.pop("lookup", False)

        @tool(**{"effect": "external", "timeout": 20, "name": name} | terms)
        async def send(call: Call, text: str = "pay", urgent: bool = False):
            return await self.post(call.key, text, keyed="key_ttl" in terms)

        @send.undo
        async def take_back(call: Call, receipt: dict):
            self.undone.append(receipt["id"])
            return await self.post(call.key, f"undo {receipt['id']}", keyed=False)

        if has_lookup:
            send.lookup(self.find)
        return send
