"""LangGraph's own suite for checkpointers, on a real stack. Nothing is skipped."""

import pytest

pytestmark = [pytest.mark.conformance, pytest.mark.anyio]

REQUIRED = ["put", "put_writes", "get_tuple", "list", "delete_thread"]
OPTIONAL = ["delete_for_runs", "copy_thread", "prune"]


@pytest.mark.parametrize("capability", REQUIRED + OPTIONAL)
async def test_the_checkpointer_conforms(client, task_id, capability):
    from langgraph.checkpoint.conformance import checkpointer_test, validate
    from langgraph.checkpoint.conformance.capabilities import Capability

    from deadreckon.adapters.langgraph import Checkpointer

    assert {each.value for each in Capability} == {*REQUIRED, *OPTIONAL}

    @checkpointer_test(name="deadreckon")
    async def checkpointer():
        async with client.task(task_id) as task:
            yield Checkpointer(task)

    result = (await validate(checkpointer, capabilities={capability})).results[capability]
    assert (result.failures, result.tests_skipped, result.passed) == ([], 0, True)
    assert result.tests_passed > 0
    print(capability, result.tests_passed)
