"""The agent: providers' wires, limits and steering."""

import anyio
import pytest

from deadreckon import tool
from support.bench import simulated
from support.rig import ledger
from support.scripts import DONE, call, turn, use, write


@pytest.mark.slow
def test_t7_openai_reasoning_and_unknown_fields_go_back_as_they_came(rig, model):
    detail = {"type": "reasoning.text", "index": 0, "format": "v1"}
    deltas = [
        {"reasoning_content": "thi", "reasoning_details": [detail | {"text": "a"}], "novel": {"n": 2**70}},
        {"reasoning_content": "nk", "reasoning_details": [detail | {"text": "b", "signature": "s=="}]},
    ]
    extra = {"extra_content": {"vendor": {"thought_signature": "abc"}}}
    model.script = [{"deltas": deltas, "calls": [{"tool": "sleep", "args": '{ "seconds":0 }', "extra": extra}]}, DONE]
    run = rig.task("openai:m", tools=None, workspace=False)
    rig.crash("after:model_replied:1", *run)

    rig.cli(*run)

    function = {"name": "sleep", "arguments": '{ "seconds":0 }'}
    assert model.requests[1]["messages"][2] == {
        "role": "assistant",
        "content": None,
        "reasoning_content": "think",
        "reasoning_details": [detail | {"text": "ab", "signature": "s=="}],
        "novel": {"n": 2**70},
        "tool_calls": [{"id": "call_1_0", "type": "function", "function": function, **extra}],
    }


@pytest.mark.slow
def test_t7_anthropic_signed_blocks_and_unknown_fields_go_back_as_they_came(rig, model):
    thinking = [{"type": "thinking_delta", "thinking": part} for part in ("let me ", "see")]
    blocks = [
        ({"type": "thinking", "thinking": ""}, [*thinking, {"type": "signature_delta", "signature": "s=="}]),
        ({"type": "redacted_thinking", "data": "x" * 50_000}, []),
        ({"type": "novel", "with": [1, None]}, []),
    ]
    model.script = [{"blocks": blocks, "calls": [call("sleep", seconds=0) | {"extra": {"caller": "direct"}}]}, DONE]
    run = rig.task("anthropic:m", tools=None, workspace=False)
    rig.crash("after:model_replied:1", *run)

    assert rig.cli(*run).json["tokens"] == {"input": 200, "output": 20}
    assert model.requests[1]["messages"][1]["content"] == [
        {"type": "thinking", "thinking": "let me see", "signature": "s=="},
        blocks[1][0],
        blocks[2][0],
        {"type": "tool_use", "id": "toolu_1_0", "name": "sleep", "input": {"seconds": 0}, "caller": "direct"},
    ]


def test_t8_calls_that_cannot_run(rig, service, model):
    arguments = [
        '{"text": "a',
        "[1]",
        '{"text": NaN}',
        '{"text": "\\ud800"}',
        '{"text": ' + "[" * 5000 + "]" * 5000 + "}",
    ]
    calls = [{"tool": "bare", "args": text} for text in arguments] + [call("bare", text=1), call("no such", text="a")]
    model.script = [turn(*calls), DONE]

    task = rig.cli(*rig.task("openai:m")).json

    assert (service.requests, model.rejected) == ([], [])
    assert [(state, attempts) for _, state, attempts in ledger(task)] == [("cancelled", 0)] * 7
    reasons = ["not valid JSON", "JSON object", "nan", "Unicode", "not valid JSON", "Expected `str`", "no tool named"]
    assert [reason in told for reason, told in zip(reasons, model.results(), strict=True)] == [True] * 7


@pytest.mark.slow
def test_a_reply_streams_live_and_only_a_complete_one_is_recorded(rig, model):
    model.script, model.faults, gate = [{"text": "the whole answer"}], [(429, "slow down"), "cut"], model.hold(1)
    run = rig.start(*rig.task("openai:m", tools=None, workspace=False))
    run.says("the whole answer")
    assert "model_replied" not in [event["type"] for event in rig.events()]
    gate.open()

    assert run.wait().json["turns"] == 1
    assert len(model.requests) == 3


@simulated
async def test_the_turn_limit_survives_restarts(bench):
    assert await bench.run([use("sleep", seconds=0)] * 3 + [DONE], max_turns=2) == "failed"
    assert await bench.restart() == "failed"
    assert len(bench.requests) == 2
    assert "--max-turns" in bench.standing.reason
    assert bench.inbox[0].commands == ["deadreckon resume t --max-turns N"]


@pytest.mark.slow
def test_the_token_limit_survives_restarts_and_can_be_raised(rig, model):
    model.script, run = [write("a", "1"), write("b", "2"), DONE], rig.task("openai:m", "--max-tokens", 200, tools=None)
    rig.crash("after:model_replied:1", *run)

    assert "220 tokens are used" in rig.cli(*run, status=1).err
    assert model.answered == [1, 2]
    assert rig.cli("resume", "t", "--max-tokens", 999).out == "done\n"


@simulated
async def test_a_message_sent_while_the_model_answers_comes_after_that_answer(bench):
    async def slow(_):
        await bench.command("send", text="one more thing")
        return {"text": "first"}

    assert await bench.run([slow, {"text": "second"}, {"text": "third"}]) == "completed"
    assert [getattr(message, "text", message) for message in bench.requests[1][1]] == [
        "do it",
        "first",
        "one more thing",
    ]

    await bench.command("send", text="and another")
    assert (await bench.rest(), bench.task.life.answer.value) == ("completed", "third")


@simulated
async def test_reads_run_side_by_side_and_side_effects_one_at_a_time(bench):
    running, overlaps = set(), []

    async def work(name: str):
        running.add(name)
        await anyio.sleep(1)
        overlaps.append("".join(sorted(running)))
        running.remove(name)

    read, act = tool(effect="none", name="read")(work), tool(name="act")(work)
    calls = [call(kind, name=name) for kind, name in zip(["read", "read", "act", "act", "read"], "abcde", strict=True)]
    await bench.run([turn(*calls), DONE], read, act)

    assert overlaps == ["ab", "b", "c", "d", "e"]
