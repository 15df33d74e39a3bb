"""The soak's model. It ignores every note, and runs a command again until a result says that its work is done."""

import random

from soak.plans import FINISHED, Command
from support import scripts
from support.model_server import ModelServer, parts

_ALREADY_DONE = ("HAPPENED", "has ALREADY RUN")


def _is_done(step, result):
    if not isinstance(step, Command):
        return True
    is_cut_off = result.startswith("Error:") or "outcome unknown. It may" in result.partition("\n")[0]
    return not is_cut_off and any(words in result for words in (FINISHED, *_ALREADY_DONE))


class StubbornModel(ModelServer):
    def __init__(self):
        super().__init__()
        self.plans, self.play = {}, self._next_reply

    def handle(self, exchange):
        if len(exchange.body) == int(exchange.headers["Content-Length"]):  # else its sender was killed meanwhile
            super().handle(exchange)

    def _next_reply(self, request):
        self.requests.clear()
        prompt = next(message["content"] for message in request["messages"] if message["role"] == "user")
        steps, results, tries = list(self.plans[prompt.split()[-1]].steps), parts.result_texts(request), 0
        for result in results:
            steps, tries = (steps[1:], 0) if _is_done(steps[0], result) else (steps, tries + 1)
        if not steps:
            return scripts.DONE
        if not isinstance(steps[0], Command):
            return scripts.turn(steps[0])
        repeats_itself = tries == 0 or (tries == 1 and random.Random(steps[0].text).random() < 0.5)
        return scripts.shell(steps[0].worded(0 if repeats_itself else tries))
