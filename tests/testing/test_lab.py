"""The fault lab: what it shows for deadreckon, and that its judge can find fault."""

import json
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from deadreckon.cli.testing_commands import lab
from deadreckon.errors import UsageError
from deadreckon.testing.lab import baselines, experiment, load, worlds
from deadreckon.testing.lab.judge import Ending, judge
from deadreckon.testing.lab.service import LabService, Write
from deadreckon.testing.lab.worlds import SERVICES, Fault, World
from deadreckon.tools.definition import Uncertain

SERVICE = {service.name: service for service in SERVICES}


def play(policy, service, fault, seed=0, keys=False):
    return experiment.POLICIES[policy](World(SERVICE[service], fault, seed, keys))


def check_the_claims(pairs):
    for _, world, score in experiment.run(worlds.draw(1, len(pairs), pairs), ["deadreckon"]):
        assert not score.evident_false_claim, world
        if world.keys and world.fault != Fault.EXPIRED_KEY:
            assert (score.duplicates, score.questions) == (0, 0), world
        if world.fault == Fault.DELIVERED_TWICE and not world.keys:
            assert score.duplicates == world.service.rows, world
            assert score.false_claim == (world.service.lag != 0), world
        else:
            assert (score.duplicates, score.false_claim) == (0, False), world
            assert score.exactly_once or world.fault == Fault.OUTAGE, world


def test_deadreckon_keeps_its_claims_under_each_fault(caplog):
    check_the_claims(
        tuple(
            (SERVICE["data" if fault in (Fault.HALF_BATCH, Fault.DELIVERED_TWICE) else "mail"], fault)
            for fault in Fault
        )
    )
    assert not caplog.records


@pytest.mark.slow
def test_deadreckon_keeps_its_claims_with_each_other_kind_of_service(caplog):
    kinds = ("billing", "tickets-list", "social", "social-no-read", "data")
    check_the_claims(tuple(pair for pair in worlds.PAIRS if pair[0].name in kinds))
    assert not caplog.records


def test_an_untrue_contract_causes_a_duplicate_that_a_true_one_does_not():
    seed = next(s for s in range(99) if World(SERVICE["mail"], Fault.LATE_TAIL, s).span > 3000)
    untrue, true, unbounded = (
        play(policy, "mail", Fault.LATE_TAIL, seed)
        for policy in ("deadreckon-untrue", "deadreckon", "deadreckon-no-bound")
    )
    assert (untrue.duplicates, untrue.false_claim) == (1, True)
    assert (true.duplicates, true.questions, unbounded.duplicates, unbounded.questions) == (0, 0, 0, 1)
    assert true.seconds > 3000


def test_a_person_is_counted_and_takes_time():
    score = play("deadreckon", "social-no-read", Fault.TIMEOUT_BEFORE)
    assert (score.exactly_once, score.questions, score.calls) == (True, 1, 2)
    assert score.seconds >= worlds.PERSON_SECONDS


def test_a_stale_worker_still_sends_after_the_task_is_over():
    score = play("deadreckon", "social-no-read", Fault.STALE_WORKER, keys=True)
    assert score.seconds < 60
    assert (score.calls, score.duplicates) == (2, 0)


@pytest.mark.parametrize(
    ("policy", "service", "fault", "success", "duplicates", "false_claim", "evident"),
    [
        ("blind-retry", "deploys", Fault.TIMEOUT_AFTER, False, 1, True, True),
        ("blind-retry", "billing", Fault.TIMEOUT_AFTER, True, 0, False, False),
        ("blind-retry", "billing", Fault.EXPIRED_KEY, False, 1, True, True),
        ("blind-retry", "billing", Fault.AGENT_REPEATS, False, 1, True, True),
        ("blind-retry", "data", Fault.HALF_BATCH, False, 2, True, True),
        ("layered-retry", "mail", Fault.ERROR_AFTER, False, 1, True, False),
        ("never-retry", "mail", Fault.TIMEOUT_BEFORE, False, 0, False, False),
        ("check-then-retry", "data", Fault.HALF_BATCH, True, 0, False, False),
        ("check-then-retry", "tickets-list", Fault.TIMEOUT_AFTER, True, 0, False, False),
        ("check-then-retry", "tickets-search", Fault.TIMEOUT_AFTER, False, 1, True, False),
        ("check-then-retry", "tickets-list", Fault.LATE, False, 1, True, False),
        ("wait-then-retry", "tickets-search", Fault.LATE, True, 0, False, False),
        ("always-ask", "social-no-read", Fault.STALE_WORKER, True, 0, False, False),
    ],
)
def test_the_judge_tells_the_policies_apart(policy, service, fault, success, duplicates, false_claim, evident):
    score = play(policy, service, fault)
    found = score.success, score.duplicates, score.false_claim, score.evident_false_claim
    assert found == (success, duplicates, false_claim, evident)


def test_the_judge_finds_a_claim_of_what_never_happened():
    service = LabService(World(SERVICE["social-no-read"], Fault.NONE, 0), baselines.Stopwatch())
    assert judge(service, Ending(True, 0, 0, [])).evident_false_claim


@pytest.mark.parametrize(("service", "success"), [("deploys", True), ("mail", False)])
def test_an_undone_duplicate_still_counts(service, success):
    service = LabService(World(SERVICE[service], Fault.DELIVERED_TWICE, 0), baselines.Stopwatch())
    service.write(Write("key", (0,)))
    service.undo_extras()
    score = judge(service, Ending(False, 0, 0, []))
    assert (score.success, score.exactly_once, score.duplicates) == (success, False, 1)


@pytest.mark.parametrize(
    "faults",
    [
        (Fault.TIMEOUT_BEFORE, Fault.TIMEOUT_AFTER, Fault.LATE, Fault.LATE_TAIL),
        (Fault.ERROR_BEFORE, Fault.ERROR_AFTER, Fault.HALF_BATCH),
    ],
)
def test_ambiguous_faults_look_the_same_to_the_caller(faults):
    seen, truths = set(), set()
    for fault in faults:
        service = LabService(World(SERVICE["data"], fault, 0), baselines.Stopwatch())
        with pytest.raises(Uncertain) as raised:
            service.write(Write("key", service.world.rows))
        seen.add((str(raised.value), raised.value.retry_after, service.clock.now()))
        truths.add((len(service.effects), service.quiet_at))
    assert (len(seen), len(truths)) == (1, len(faults))


def test_jitter_lowers_the_peak_and_one_budget_the_calls():
    layers, jittered_layers, budget, jittered_budget = load.measure(0)
    assert jittered_layers.peak < layers.peak
    assert jittered_budget.peak < budget.peak
    assert budget.calls < layers.calls
    assert jittered_budget.calls < jittered_layers.calls


def test_the_command_repeats_itself_from_a_seed_and_draws_a_chart(tmp_path, monkeypatch):
    monkeypatch.setattr(load, "CALLERS", 10)

    def run(*arguments):
        chosen = ["--fault", "LATE-up-to-2h", "--policy", "deadreckon", "--policy", "blind-retry", "--episodes", "1"]
        return CliRunner().invoke(lab, [*chosen, *arguments], catch_exceptions=False).stdout

    first, again, other = (json.loads(run("--json", "--seed", seed)) for seed in "112")
    assert first == again
    assert first["results"] != other["results"]
    assert [(each["contracts"], each["policy"], list(each["by_fault"])) for each in first["results"]] == [
        (contracts, policy, ["late-up-to-2h"])
        for contracts in ("own", "keys")
        for policy in ("blind-retry", "deadreckon")
    ]
    assert "scripted" in run("--chart", str(tmp_path / "lab.svg"))
    assert "blind-retry" in ElementTree.parse(tmp_path / "lab.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["--fault", "gremlins"], "one of: none, timeout-before"),
        (["--fault", "half-batch", "--service", "mail"], "Add --service data"),
        (["--chart", "no/such/folder/lab.svg"], "no folder"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(arguments, remedy):
    with pytest.raises(UsageError, match=remedy):
        CliRunner().invoke(lab, arguments, catch_exceptions=False)
