"""What deadreckon must reach in the fault lab, in Python and behind the proxy."""

from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from deadreckon.config.settings import read_file
from deadreckon.mcp.contracts import make_tools
from deadreckon.testing.lab import baselines, experiment, mcp_server, python_policy, worlds
from deadreckon.testing.lab.catalog import SERVICES
from deadreckon.testing.lab.episode import CONTRACTS
from deadreckon.testing.lab.experiment import PROXY
from deadreckon.testing.lab.worlds import Fault, World

OURS = ("deadreckon", PROXY)
SERVICE = {service.name: service for service in SERVICES}
DEFAULT_WORLDS = list(worlds.draw(0, len(worlds.PAIRS)))
SAMPLE = 40


@cache
def played(policy, size):
    """The worlds come in a seeded order, so the first of them are a sample."""
    return [experiment.play(policy, world) for world in DEFAULT_WORLDS[:size]]


def both_scores(policy, size):
    return [(each.world, score) for each in played(policy, size) for score in (each.score, each.unaided)]


def check_the_proxy_equals_python(size):
    for (world, python), (_, proxy) in zip(*(both_scores(policy, size) for policy in OURS), strict=True):
        assert len({(each.success, each.duplicates, each.false_claim) for each in (python, proxy)}) == 1, world


def check_more_are_right_unaided_than_with_any_baseline(size):
    right = {name: sum(each.unaided.success for each in played(name, size)) for name in (*OURS, *baselines.POLICIES)}
    assert min(right[name] for name in OURS) > max(right[name] for name in baselines.POLICIES), right


def check_few_questions_where_a_read_can_settle(size):
    for policy in OURS:
        asked = [each.score.questions > 0 for each in played(policy, size) if each.world.a_read_can_settle]
        assert sum(asked) < 0.05 * len(asked), policy


def check_no_resend_makes_a_duplicate(size):
    assert not [(name, world) for name in OURS for world, score in both_scores(name, size) if score.resent_duplicates]


def check_no_false_claim_that_a_read_could_refute(size):
    assert not [(name, world) for name in OURS for world, score in both_scores(name, size) if score.evident_false_claim]


@pytest.mark.parametrize(
    "size",
    [
        pytest.param(SAMPLE, marks=pytest.mark.slow),
        pytest.param(len(DEFAULT_WORLDS), marks=[pytest.mark.matrix, pytest.mark.timeout(900)]),
    ],
)
def test_the_targets(size, caplog):
    """One test, so that a run on several cores plays each world once."""
    check_the_proxy_equals_python(size)
    check_more_are_right_unaided_than_with_any_baseline(size)
    check_few_questions_where_a_read_can_settle(size)
    check_no_resend_makes_a_duplicate(size)
    check_no_false_claim_that_a_read_could_refute(size)
    assert not caplog.records


@pytest.mark.parametrize("policy", OURS)
@pytest.mark.parametrize(
    ("service", "fault", "questions"),
    [
        ("mail", Fault.TIMEOUT_BEFORE, 0),
        ("mail", Fault.AGENT_REWORDS, 0),
        ("social", Fault.CRASH_BEFORE_SEND, 0),
        ("deploys", Fault.STALE_WORKER, 0),
        ("data", Fault.HALF_BATCH, 0),
        ("refunds", Fault.ERROR_AFTER, 0),
        ("tickets-list", Fault.SCHEMA, 0),
        ("social-no-read", Fault.ERROR_BEFORE, 1),
    ],
)
def test_each_kind_of_awkwardness_ends_with_one_effect(policy, service, fault, questions, caplog):
    score = experiment.POLICIES[policy](World(SERVICE[service], fault, 0))
    assert (score.exactly_once, score.questions, score.reported_duplicates) == (True, questions, 0)
    assert not caplog.records


def test_the_contracts_take_at_most_40_ordinary_lines_and_the_docs_show_them():
    text = CONTRACTS.read_text()
    assert len(text.splitlines()) <= 40
    assert max(map(len, text.splitlines())) <= 120
    assert f"```toml\n{text}```" in (Path(__file__).parents[2] / "docs/how-it-works/lab.md").read_text()


@pytest.mark.parametrize("service", SERVICES, ids=lambda service: service.name)
def test_python_states_the_same_terms_as_the_proxy(service):
    served = make_tools("lab", read_file(CONTRACTS)["mcp"]["lab"], mcp_server.TOOLS, None, verbatim=True)
    theirs = served[service.api.write]
    ours = python_policy.make_tool(SimpleNamespace(world=World(service, Fault.NONE, 0)), dict)
    assert replace(ours.contract, declared=True) == replace(theirs.contract, declared=True)
    for term in ("match", "id", "time") if theirs.listing else ():
        assert getattr(ours.listing.matching, term) == getattr(theirs.listing.matching, term)
