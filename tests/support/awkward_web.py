"""An HTTP service that knows no key of ours, lists look-alikes, and can do half of a batch."""

import gzip
import json
import time
from urllib.parse import parse_qsl

from support.web_service import WebService


class AwkwardWeb(WebService):
    """A write adds its fields, or each of its `rows`, to `record`. A read lists the entries that its query fits.

    `plan` has, for each coming write, how many times or rows take effect, the status, and the reply.
    With no status the connection is closed. `lags` has the seconds for which reads lack an entry, by its id.
    """

    def __init__(self):
        super().__init__()
        self.record, self.plan, self.reads = [], [], []
        self.lags, self._made_at = {}, {}

    def add(self, fields):
        self.record.append({"id": f"entry-{len(self.record) + 1}", "remark": "ENTRY-TEXT", **fields})
        self._made_at[self.record[-1]["id"]] = time.monotonic()

    def _shows(self, entry):
        return time.monotonic() >= self._made_at[entry["id"]] + self.lags.get(entry["id"], 0)

    def serve(self, call):
        if call.command == "GET":
            self.reads.append(call.path)
            wanted = parse_qsl(call.path.partition("?")[2])
            shown = filter(self._shows, self.record)
            found = [each for each in shown if all(str(each.get(name)) == value for name, value in wanted)]
            return call.reply(json.dumps({"data": found[::-1]}).encode(), headers={"Content-Type": "application/json"})
        body = call.read_body().decode()
        fields = json.loads(body) if body.startswith("{") else dict(parse_qsl(body))
        effects, status, reply = self.plan.pop(0) if self.plan else (None, 201, None)
        before = len(self.record)
        for each in fields["rows"][:effects] if "rows" in fields else [fields] * (1 if effects is None else effects):
            self.add(each)
        call.close_connection = status is None
        if status is not None:
            reply = reply or {"ok": True, "made": [{"id": each["id"]} for each in self.record[before:]]}
            call.reply(gzip.compress(json.dumps(reply).encode()), status, {"Content-Encoding": "gzip"})
        return None

    def values(self, name):
        return [each[name] for each in self.record]
