"""Tokens, money, caching, and the options of a request."""

import dataclasses

import pytest
from genai_prices import Usage, calc_price

from deadreckon.client.control import ControlClient
from deadreckon.errors import ModelError
from deadreckon.schemas import values
from deadreckon.services.agent import providers
from deadreckon.services.agent.apis.chat import ChatReader
from deadreckon.services.projector.service import Projector
from support.asking import CHAT, MESSAGES, RESPONSES
from support.bench import simulated
from support.scripts import DONE, use, write

NAP = use("sleep", seconds=0)
USED = {"usage": {"input": 10_000, "cached": 6000, "cache_write": 1000, "output": 500, "reasoning": 300}}


def list_price(spec):
    usage = Usage(input_tokens=10_000, cache_read_tokens=6000, cache_write_tokens=1000, output_tokens=500)
    return float(calc_price(usage, spec.partition(":")[2]).total_price)


@pytest.mark.parametrize("spec", ["openai:gpt-5.5", RESPONSES, MESSAGES])
def test_each_reply_is_recorded_with_its_tokens_and_cost(agent, model, spec):
    model.script = [NAP | USED, [USED, DONE | USED]]

    task = agent.run(spec)

    assert (task.tokens, task.cached_tokens, task.reasoning_tokens) == ({"input": 30_000, "output": 1500}, 18_000, 900)
    assert task.cost == pytest.approx(3 * list_price(spec))


@pytest.mark.parametrize(
    ("name", "url", "provider"),
    [
        ("gpt-6.2-sol", "https://api.openai.com/v1", "openai"),
        ("anthropic/claude-sonnet-5-5", "http://127.0.0.1:4000", "anthropic"),
        ("deepseek-chat", "https://api.deepseek.com", "deepseek"),
        *((name, "http://127.0.0.1:11434/v1", None) for name in ("deepseek-r1:8b", "gpt-oss:20b", "mistral", "llama3")),
    ],
)
def test_a_model_on_your_own_machine_has_no_price(name, url, provider):
    listing = providers.find_listing(name, url)
    assert (listing and listing.provider.id) == provider


def test_a_limit_of_cost_is_refused_where_it_cannot_be_kept(agent, model):
    with pytest.raises(ModelError, match="no price is known for openai:local"):
        agent.run(CHAT, max_cost=1)
    model.script = [NAP | {"usage": None}, DONE]

    assert "reported no tokens" in agent.run("openai:gpt-5.5", max_cost=1).reason
    assert len(model.requests) == 1


@pytest.mark.slow
def test_the_limit_of_cost_holds_across_restarts_and_shows_everywhere(rig, model):
    model.script, each = [*(write(name, "1") | USED for name in "abcd"), DONE | USED], list_price(MESSAGES)
    run = rig.task(MESSAGES, "--max-cost", 2.5 * each, tools=None)
    rig.crash("after:model_replied:2", *run)

    assert "--max-cost USD" in rig.cli(*run, status=1).err
    rig.cli("resume", "t", status=1)
    assert model.answered == [1, 2, 3]
    assert "no price is known" in rig.cli("resume", "t", "--model", CHAT, status=1).err
    assert rig.cli("resume", "t", "--max-cost", "inf").out == "done\n"

    shown = rig.cli("show", "t").out
    assert f"cost       ${5 * each:.4f}" in shown and "(30000 cached)" in shown and "(1500 reasoning)" in shown
    assert rig.sql("SELECT cost, cached_tokens FROM tasks") == [
        {"cost": pytest.approx(5 * each), "cached_tokens": 30_000}
    ]
    assert rig.sql("SELECT DISTINCT cost FROM token_use") == [{"cost": pytest.approx(each)}]
    for bad in ("0", "-1", "nan"):
        rig.cli("resume", "t", "--max-cost", bad, status=2)


@pytest.mark.parametrize("spec", [RESPONSES, MESSAGES])
def test_caching_is_on_behind_an_address_of_your_own(agent, model, spec):
    model.counts, model.script = True, [NAP, DONE]
    agent.run(spec)

    first, second = (body["usage"] for body in agent.bodies("model_replied"))
    assert second["cached_tokens"] == first["input_tokens"]


def test_a_server_that_refuses_caching_is_asked_without_it(agent, model):
    model.takes_cache_control, model.script = False, [NAP, NAP, DONE]

    assert (agent.run(MESSAGES).answer, len(model.rejected)) == ("done", 1)


def test_the_common_options_of_chat_completions_hold_on_responses(agent, model):
    model.script = [DONE]
    agent.run(RESPONSES, model_options={"max_tokens": 900, "reasoning_effort": "low"})

    (sent,) = model.requests
    assert (sent["max_output_tokens"], sent["reasoning"], sent["store"]) == (900, {"effort": "low"}, False)


@pytest.mark.slow
@pytest.mark.parametrize("began_with_a_file", [True, False])
def test_resume_applies_changed_options(rig, model, began_with_a_file):
    config, model.script = rig.root / "deadreckon.toml", [[{"cut": True}] * 3 + [DONE], DONE]
    if began_with_a_file:
        config.write_text("[model_options]\ntemperature = 0")
    reason = rig.cli(*rig.task(MESSAGES, tools=None, workspace=False), status=1).json["reason"]
    assert "[model_options]" in reason
    model.script = [DONE]
    config.write_text("[model_options]\nmax_tokens = 60000")

    assert rig.cli("resume", "t").out == "done\n"
    assert (model.requests[-1]["max_tokens"], "temperature" in model.requests[-1]) == (60_000, False)


@simulated
async def test_the_metrics_have_the_tokens_and_the_cost(bench):
    answer = bench.answer

    async def priced(request, on_text):
        return dataclasses.replace(await answer(request, on_text), usage=values.Usage(100, 7, 40, 5, 2, 0.25))

    bench.answer = priced
    await bench.run([NAP, DONE])
    projectors = []
    await bench.world.start(bench.settings, lambda context: projectors.append(Projector(context)) or projectors[0].run)
    await ControlClient(bench.user.context).sql("FROM tasks")

    measured = {metric.name: metric.samples for metric in await projectors[0].measure()}
    assert measured["model_tokens"] == {"input": 200, "output": 14, "cached": 80, "cache_write": 10, "reasoning": 4}
    assert measured["model_cost_dollars"] == 0.5


def test_a_reply_with_its_tokens_and_no_ending_is_paid_for():
    reader = ChatReader(1)
    reader.take({"choices": [{"delta": {"content": "half"}}], "usage": {"prompt_tokens": 9, "completion_tokens": 2}})

    answer = reader.finish()

    assert (answer.ending, answer.usage.input_tokens) == ("broken", 9)
