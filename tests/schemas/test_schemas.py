import json
from datetime import UTC, datetime

import jsonschema
import pytest

from deadreckon import tool
from deadreckon.schemas import envelope, json_schema, subjects
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Payload
from support.bench import simulated
from support.scripts import DONE, use, write


def seal(body):
    return envelope.seal(body, task="t", n=1, event_id="e", time=datetime.now(UTC), actor="a", prev="")


def test_the_committed_json_schema_is_current(pytestconfig):
    committed = {path.name: json.loads(path.read_text()) for path in pytestconfig.rootpath.glob("schemas/json/*")}
    current = json.loads(json.dumps(json_schema.documents()))
    assert committed == current, "run: uv run deadreckon schema --write schemas/json"


@simulated
async def test_real_events_fit_the_schema_and_form_a_chain(bench):
    @tool
    def lost():
        raise TimeoutError

    await bench.run([write("a", "1"), use("lost"), DONE], lost, workspace=True)

    validator, previous = jsonschema.Draft202012Validator(json_schema.documents()["event.json"]), ""
    for n, event in enumerate(bench.events(), 1):
        stored = json.loads(event.data)
        validator.validate(stored)
        assert not validator.is_valid(stored | {"body": []})
        assert (stored["v"], stored["n"], stored["prev"]) == (1, n, previous)
        previous = envelope.digest(event.data)


@pytest.mark.parametrize(
    "body",
    [ev.LeaseAcquired("1", "w"), ev.RecoveryFinished(1, float("nan")), ev.MessageSent(Payload("x" * 2**20))],
    ids=["wrong type", "NaN", "too large"],
)
def test_an_event_that_could_not_be_read_back_is_never_sealed(body):
    with pytest.raises(envelope.Unreadable):
        seal(body)


def test_live_code_gets_what_a_replay_would():
    assert seal(ev.MessageSent(Payload({1: (2, 3)}))).body.text.value == {"1": [2, 3]}


@pytest.mark.parametrize("name", ["", "a.b", "*", ">", "a b", "a\n", "é", "x" * 65])
def test_no_id_can_reach_another_subject(name):
    assert not subjects.is_name(name)
