"""One agent on each framework, against the model server. The frameworks are imported late, since that takes seconds.

Each is `await program(task, url, functions, contracts, prompt, streamed)`, and gives the texts of its conversation.
"""


def _pydantic_agent(url, functions, contracts):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from deadreckon.adapters.pydantic_ai import Durability

    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=url, api_key="k"))
    return Agent(model, tools=functions, capabilities=[Durability(contracts=contracts)])


async def pydantic_ai(task, url, functions, contracts, prompt, streamed):
    agent = _pydantic_agent(url, functions, contracts)
    if streamed:
        async with agent.run_stream(prompt) as result:
            await result.get_output()
    else:
        result = await agent.run(prompt)
    return [part.content for message in result.all_messages() for part in message.parts if hasattr(part, "content")]


async def openai_agents(task, url, functions, contracts, prompt, streamed):
    import agents

    from deadreckon.adapters.openai_agents import TaskSession, durable

    agents.set_tracing_disabled(True)
    provider = agents.OpenAIProvider(base_url=url, api_key="k", use_responses=False)
    agent = agents.Agent("agent", model="m", tools=list(map(agents.function_tool, functions)))
    options = {"run_config": agents.RunConfig(model_provider=provider), "session": TaskSession(task)}
    with durable(task, contracts=contracts):
        if streamed:
            result = agents.Runner.run_streamed(agent, prompt, **options)
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, prompt, **options)
    told = [item["output"] for item in result.to_input_list() if item.get("type") == "function_call_output"]
    return [result.input, *told, result.final_output]


def _graph(task, url, functions, contracts, streamed):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    from deadreckon.adapters.langgraph import durable, ledgered, recorded

    chat = recorded(ChatOpenAI(model="m", base_url=url, api_key="k", max_retries=0, streaming=streamed))
    return durable(create_agent(chat, ledgered(functions, contracts)), task)


async def langgraph(task, url, functions, contracts, prompt, streamed):
    state = await _graph(task, url, functions, contracts, streamed).ainvoke({"messages": prompt})
    return [message.content for message in state["messages"] if message.content]


def blocking_pydantic_ai(task, url, functions, contracts, prompt):
    return _pydantic_agent(url, functions, contracts).run_sync(prompt).output


def blocking_langgraph(task, url, functions, contracts, prompt):
    return _graph(task, url, functions, contracts, False).invoke({"messages": prompt})["messages"][-1].content


ALL = [pydantic_ai, openai_agents, langgraph]
BLOCKING = [blocking_pydantic_ai, blocking_langgraph]
"""These give only the answer."""
