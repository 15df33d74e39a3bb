"""LangGraph on SQLite. The argument is `reducer` or `delta`."""

import operator
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Annotated, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph

from comparison import work

JOB = work.Job.given()
CHANNELS = {"reducer": operator.add, "delta": DeltaChannel(lambda state, writes: list(chain(state, *writes)))}


class State(TypedDict):
    conversation: Annotated[list[str], CHANNELS[sys.argv[1]]]


def turns(state: State) -> int:
    return len(state["conversation"]) // 2


builder = StateGraph(State)
builder.add_node("model", lambda state: {"conversation": [work.model(state["conversation"])]})
builder.add_node("tool", lambda state: {"conversation": [JOB.act(state["conversation"][0], turns(state))]})
builder.add_edge(START, "model")
builder.add_edge("model", "tool")
builder.add_conditional_edges("tool", lambda state: "model" if turns(state) < JOB.turns else END)
database = sqlite3.connect(f"{JOB.area}/langgraph.db", check_same_thread=False)
database.execute("PRAGMA synchronous = FULL")  # the saver turns WAL on
saver = SqliteSaver(database)
graph = builder.compile(checkpointer=saver)


def agent(task_id: str) -> None:
    config = {"configurable": {"thread_id": task_id}, "recursion_limit": 2 * JOB.turns + 10}
    graph.invoke(None if saver.get_tuple(config) else {"conversation": [task_id]}, config, durability="sync")


with ThreadPoolExecutor(JOB.tasks) as threads:
    list(threads.map(agent, JOB.ids))
print("complete", flush=True)
