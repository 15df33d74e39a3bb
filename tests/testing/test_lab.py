"""The fault lab: that its services are awkward, that its judge can find fault, and its command."""

import json
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from deadreckon.cli.testing_commands import lab
from deadreckon.errors import UsageError
from deadreckon.testing.lab import agent, baselines, experiment, load, worlds
from deadreckon.testing.lab.catalog import KEY_ARGUMENT, SERVICES
from deadreckon.testing.lab.judge import Ending, judge
from deadreckon.testing.lab.service import LabService, ServiceError
from deadreckon.testing.lab.worlds import Fault, World

SERVICE = {service.name: service for service in SERVICES}


def play(policy, service, fault, seed=0, **more):
    return experiment.POLICIES[policy](World(SERVICE[service], fault, seed, **more))


def opened(service, fault=Fault.NONE):
    kind = SERVICE[service]
    request = kind.arguments(agent.WORDS) | {KEY_ARGUMENT: "our-key"}
    return LabService(World(kind, fault, 0), baselines.Stopwatch()), request


@pytest.mark.parametrize("name", [service.name for service in SERVICES if service.lag is not None])
def test_a_read_shows_look_alikes_and_never_the_key(name):
    service, request = opened(name)
    service.write(request)
    service.clock.suspend(SERVICE[name].lag)
    entries, ours = service.read(), SERVICE[name].items(request)[0]
    assert sum(ours.items() <= entry.items() for entry in entries) == 3
    assert "our-key" not in json.dumps(entries)


def test_a_window_moves_on_and_then_no_read_can_settle_the_world():
    service, request = opened("deploys", Fault.EXPIRED_KEY)
    service.write(request)
    service.clock.suspend(service.world.downtime)
    assert agent.WORDS not in json.dumps(service.read())
    assert not service.world.a_read_can_settle
    assert replace(service.world, fault=Fault.LATE_TAIL).a_read_can_settle


@pytest.mark.parametrize(("name", "effects"), [("social-keyed", 1), ("social", 2)])
def test_one_tool_honours_its_key_for_one_value_of_an_argument(name, effects):
    service, request = opened(name)
    service.write(request)
    service.write(request)
    assert len(service.effects) == effects


def test_a_second_refund_is_refused_with_a_plain_payload():
    service, request = opened("refunds")
    service.write(request)
    with pytest.raises(ServiceError) as raised:
        service.write(request)
    assert raised.value.payload == {"error": {"status": 409, "message": "already refunded"}}
    assert len(service.effects) == 1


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
        service, request = opened("data", fault)
        with pytest.raises((ServiceError, TimeoutError)) as raised:
            service.write(request)
        seen.add((repr(raised.value), service.clock.now()))
        truths.add((len(service.effects), service.quiet_at))
    assert (len(seen), len(truths)) == (1, len(faults))


def test_an_untrue_contract_causes_a_duplicate_that_a_true_one_does_not():
    seed = next(s for s in range(99) if World(SERVICE["mail"], Fault.LATE_TAIL, s).span > 3000)
    untrue, true, unbounded = (
        play(policy, "mail", Fault.LATE_TAIL, seed)
        for policy in ("deadreckon-untrue", "deadreckon", "deadreckon-no-bound")
    )
    assert (untrue.resent_duplicates, untrue.evident_false_claim) == (1, True)
    assert (true.duplicates, true.questions, unbounded.duplicates, unbounded.questions) == (0, 0, 0, 1)
    assert true.seconds > 3000


@pytest.mark.parametrize("policy", ["always-ask", "deadreckon"])
def test_a_person_is_counted_and_takes_time_and_without_one_the_work_is_undone(policy):
    played = experiment.play(policy, World(SERVICE["social-no-read"], Fault.TIMEOUT_BEFORE, 0))
    assert (played.score.exactly_once, played.score.questions, played.score.calls) == (True, 1, 2)
    assert played.score.seconds >= worlds.PERSON_SECONDS
    assert (played.unaided.success, played.unaided.false_claim, played.unaided.calls) == (False, False, 1)


def test_a_late_duplicate_withdraws_the_claim_and_only_a_person_removes_it():
    played = experiment.play("deadreckon", World(SERVICE["social"], Fault.DELIVERED_TWICE, 0))
    score = played.score
    assert (score.withdrew_claim, score.false_claim, score.questions, score.reported_duplicates) == (True, False, 0, 1)
    assert (score.success, played.unaided.success, score.duplicates, score.resent_duplicates) == (True, False, 1, 0)


def test_a_person_says_which_rows_happened():
    score = play("deadreckon-no-bound", "data", Fault.HALF_BATCH)
    assert (score.exactly_once, score.questions) == (True, 1)


def test_a_stale_worker_still_sends_after_the_task_is_over():
    score = play("deadreckon", "social-no-read", Fault.STALE_WORKER, keys_everywhere=True)
    assert score.seconds < 60
    assert (score.calls, score.duplicates) == (2, 0)


def test_a_look_alike_that_the_lag_hides_and_no_time_dates_deceives_every_policy():
    world = World(replace(SERVICE["mail"], recent=60), Fault.TIMEOUT_BEFORE, 0)
    for policy in ("wait-then-retry", "careful-retry", "deadreckon"):
        assert experiment.POLICIES[policy](world).false_claim, policy


@pytest.mark.parametrize(
    ("policy", "service", "fault", "success", "duplicates", "false_claim", "evident"),
    [
        ("blind-retry", "deploys", Fault.TIMEOUT_AFTER, False, 1, True, True),
        ("blind-retry", "billing", Fault.TIMEOUT_AFTER, True, 0, False, False),
        ("blind-retry", "refunds", Fault.TIMEOUT_AFTER, True, 0, False, False),
        ("blind-retry", "billing", Fault.EXPIRED_KEY, False, 1, True, True),
        ("blind-retry", "billing", Fault.AGENT_REPEATS, False, 1, True, True),
        ("blind-retry", "data", Fault.HALF_BATCH, False, 2, True, True),
        ("blind-retry", "data", Fault.SCHEMA, True, 0, False, False),
        ("layered-retry", "social-no-read", Fault.ERROR_AFTER, False, 1, True, False),
        ("never-retry", "mail", Fault.TIMEOUT_BEFORE, False, 0, False, False),
        ("never-retry", "billing", Fault.AGENT_REWORDS, False, 1, True, True),
        ("check-then-retry", "data", Fault.HALF_BATCH, True, 0, False, False),
        ("check-then-retry", "tickets-list", Fault.TIMEOUT_AFTER, True, 0, False, False),
        ("check-then-retry", "tickets-search", Fault.TIMEOUT_AFTER, False, 1, True, True),
        ("check-then-retry", "tickets-list", Fault.LATE, False, 1, True, True),
        ("check-then-retry", "deploys", Fault.EXPIRED_KEY, True, 0, False, False),
        ("wait-then-retry", "tickets-search", Fault.LATE, True, 0, False, False),
        ("wait-then-retry", "tickets-search", Fault.TIMEOUT_BEFORE, True, 0, False, False),
        ("wait-then-retry", "mail", Fault.TIMEOUT_BEFORE, True, 0, False, False),
        ("careful-retry", "social", Fault.DELIVERED_TWICE, True, 1, False, False),
        ("careful-retry", "mail", Fault.DELIVERED_TWICE, False, 1, False, False),
        ("always-ask", "social-no-read", Fault.STALE_WORKER, True, 0, False, False),
    ],
)
def test_the_judge_tells_the_policies_apart(policy, service, fault, success, duplicates, false_claim, evident):
    score = play(policy, service, fault)
    found = score.success, score.duplicates, score.false_claim, score.evident_false_claim
    assert found == (success, duplicates, false_claim, evident)


def test_the_judge_finds_a_claim_of_what_never_happened():
    assert judge(opened("social-no-read")[0], Ending(True, 0)).evident_false_claim


@pytest.mark.parametrize(("name", "success"), [("deploys", True), ("mail", False)])
def test_an_undone_duplicate_still_counts_and_has_its_cause(name, success):
    service, request = opened(name, Fault.DELIVERED_TWICE)
    service.write(request)
    service.write(request)
    service.undo_extras()
    score = judge(service, Ending(False, 0))
    assert (score.success, score.exactly_once, score.duplicates, score.resent_duplicates) == (success, False, 2, 1)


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


@pytest.mark.slow
def test_without_the_mcp_extra_the_proxy_is_left_out_with_a_word():
    def run(*arguments):
        code = "import sys, runpy; sys.modules['mcp'] = None; runpy.run_module('deadreckon', run_name='__main__')"
        command = [sys.executable, "-P", "-c", code, "lab", "--episodes", "1", "--json", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    rest, named = run(), run("--policy", experiment.PROXY)
    played = {each["policy"] for each in json.loads(rest.stdout)["results"]}
    assert (played, named.returncode) == (experiment.POLICIES.keys() - {experiment.PROXY}, 2)
    assert all("pip install 'deadreckon[mcp]'" in each.stderr + each.stdout for each in (rest, named))
