"""A handful of real kills, and proof that each of the soak's judges can fail."""

from dataclasses import replace

import pytest

from soak import judges, plans, storm

pytestmark = pytest.mark.slow


def test_a_short_soak_is_clean_and_each_judge_notices_its_breach(tmp_path):
    deck = {"worker": 1, "ambush": 1, "wipe": 1, "control": 1}
    record = storm.run(tmp_path, seed=1, kills=6, rate=3.5, tasks=2, deck=deck)
    assert not any(judges.breaches(record).values()), judges.breaches(record)
    figures = judges.figures(record)
    assert figures["kills"] >= 6 and figures["wipes"] and figures["workers_killed"]["holding_a_lease"]
    assert figures["snapshots_walked"] == figures["tasks"] and figures["events_shown"] and figures["replies"]
    assert figures["commands"]["curl_run_after_its_effect"]

    def objections(**changes):
        return {judge for judge, found in judges.breaches(replace(record, **changes)).items() if found}

    effects, log = record.effects, record.log
    assert objections(effects=[*effects, effects[0]]) == {"duplicates"}
    writes = {write.kind: write.text for write in record.plans["t0"].writes}
    for text, expected in (
        (record.plans["t0"].texts[0], {"confirmed_but_absent"}),
        (writes["curl"], {"confirmed_but_absent", "lost_effects"}),
        (writes["direct"], {"lost_effects"}),
    ):
        assert objections(effects=[effect for effect in effects if effect["text"] != text]) == expected
    assert objections(questions=[(task.id, op.id) for task, op in record.operations()]) == {"needless_questions"}
    assert objections(effects=[*effects, {"text": "unasked"}]) == {"happened_but_not_confirmed"}

    task, seq, data = min(record.shown)
    assert objections(shown={(task, seq, data + b" ")}) == {"lost_events"}
    assert objections(replies=[("t0", len(log) + 1, "")]) == {"lost_events"}
    assert objections(replies=[("t0", 1, "words that nobody stored")]) == {"lost_events"}
    assert objections(log=log[: len(log) // 2]) >= {"lost_events", "unfinished", "happened_but_not_confirmed"}

    with open(tmp_path / "restored" / "t0" / "journal", "a") as journal:
        journal.write("half a li")
    trees = record.restored | {"t0": plans.walk(tmp_path / "restored" / "t0")}
    assert objections(restored=trees) == objections(restored={}) == {"wrong_snapshots"}
    assert objections(folders=trees) == {"wrong_folders"}


@pytest.mark.matrix
def test_with_the_gateway_off_the_service_has_duplicates(tmp_path):
    record = storm.run(tmp_path, seed=1, kills=1, rate=3.5, tasks=1, deck={"ambush": 1}, gateway=False)

    assert judges.breaches(record)["duplicates"]
