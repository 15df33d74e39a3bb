"""A stand-in for GitHub's issues API, after its documentation: no keys, open issues by default, two items a page."""

from urllib.parse import parse_qsl, urlencode, urlsplit

from support.http_server import Server


class GitHub(Server):
    def __init__(self):
        super().__init__()
        self.items, self.faults, self.pages = [], [], []

    def add(self, path, **fields):
        number = len(self.items) + 1
        self.items.append({"id": 100 + number, "number": number, "state": "open", "path": path, **fields})
        return self.items[-1]

    def handle(self, exchange):
        url, fault = urlsplit(exchange.path), self.faults.pop(0) if self.faults else None
        if exchange.headers["Authorization"] != "Bearer token":
            return exchange.reply({"message": "Bad credentials"}, 401)
        if isinstance(fault, int):
            return exchange.reply({"message": "trouble"}, fault, {"Retry-After": "7"})
        path, last = url.path.removeprefix("/repos/o/r/"), url.path.rpartition("/")[2]
        if exchange.command == "POST":
            item = self.add(path, **exchange.json())
            return None if fault == "drop" else exchange.reply(item, 201)
        if exchange.command == "PATCH":
            self.items[int(last) - 1].update(exchange.json())
            return exchange.reply(self.items[int(last) - 1])
        if exchange.command == "DELETE":
            self.items[int(last) - 101]["path"] = None
            return exchange.reply({})
        query = dict(parse_qsl(url.query))
        listed = [
            item for item in self.items if item["path"] == path and query.get("state", "open") in (item["state"], "all")
        ]
        self.pages.append(page := int(query.get("page", 1)))
        link = f'<{self.url}{url.path}?{urlencode(query | {"page": page + 1})}>; rel="next"'
        return exchange.reply(listed[2 * page - 2 : 2 * page], headers={"Link": link} if listed[2 * page :] else {})
