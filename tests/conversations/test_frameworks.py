"""Agents written on openai-agents and LangGraph, through the adapters that the docs give."""

import json
import re

import pytest
from support import ROOT

from benchmarks.provider import Answer, completion

TOOL = '''
def cancel(order: int) -> str:
    """Cancel an order."""
    return f"cancelled {order}"
'''
APPS = {
    "openai-agents": f"""
import agents
agents.set_tracing_disabled(True)
{TOOL}
agent = agents.Agent(name="shop", model="m", tools=[agents.function_tool(cancel)])
""",
    "LangGraph": f"""
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.prebuilt import create_react_agent
{TOOL}
graph = create_react_agent(ChatOpenAI(model="m"), [cancel], checkpointer=InMemorySaver())
""",
}


def script(request):
    """Calls the tool when the user gives a number, and otherwise counts the user's messages."""
    items = request.json.get("messages") or request.json["input"]
    order = (
        items[-1].get("role") == "user"
        and items[-1]["content"].isdecimal()
        and items[-1]["content"]
    )
    text = f"heard {sum(item.get('role') == 'user' for item in items)}"
    call = {"name": "cancel", "arguments": json.dumps({"order": int(order)})}
    if "messages" in request.json:
        calls = [{"id": f"c{len(items)}", "type": "function", "function": call}]
        reply = completion(None, "tool_calls", tool_calls=calls) if order else completion(text)
        return Answer(reply | {"id": f"reply{len(items)}"})
    content = [{"type": "output_text", "text": text, "annotations": []}]
    item = {"type": "message", "role": "assistant", "content": content}
    item = {"type": "function_call", "call_id": f"c{len(items)}", **call} if order else item
    usage = {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120}
    usage |= {
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    output = [item | {"id": f"item{len(items)}", "status": "completed"}]
    return Answer(
        {"id": "r", "object": "response", "status": "completed", "output": output, "usage": usage}
    )


@pytest.mark.parametrize("framework", APPS)
def test_an_agent_is_read_priced_and_replayed(project, server, framework):
    page = (ROOT / "docs/conversations.md").read_text()
    adapter = re.search(rf"```py\n# {framework}\n(.*?)```", page, re.DOTALL)[1]
    assert len([line for line in adapter.splitlines() if line.strip()]) <= 5
    project.write("app.py", APPS[framework] + adapter)
    server.script = script
    scripts = [["hello"], ["hello", "7", "thanks"], ["1", "2"]]
    rows = [
        {"turns": turns, "expected": f"heard {len(turns)}"}
        | {
            "calls": [
                {"name": "cancel", "arguments": {"order": int(t)}} for t in turns if t.isdecimal()
            ]
        }
        for turns in scripts
    ]
    project.spec(
        dataset=rows,
        models={
            "m": {
                "name": "openai/m",
                "api_base": f"{server.url}/v1",
                "version": 1,
                "price": {"input": 1, "output": 2},
            }
        },
        target="app:reply",
        conversation={"turns": "turns"},
        evaluators={"exact_match": None, "tool_calls_match": {"inputs": {"expected": "calls"}}},
    )
    env = {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": "local-key",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
    }
    first, second = project.run(env=env), project.run(env=env)
    assert [figures["mean"] for figures in first.metrics.values()] == [1, 1]
    messages = json.loads(first.table("rows")["output"][1])["messages"]
    assert [(each["role"], each["content"]) for each in messages[2:6]] == [
        *(("user", "7"), ("assistant", None), ("tool", "cancelled 7"), ("assistant", "heard 2"))
    ]
    assert list(first.table("rows")["target_cost"]) == pytest.approx(
        [140e-6 * n for n in (1, 4, 4)]
    )
    assert (len(server.requests), second.run["requests"]) == (9, {"sent": 0, "replayed": 9})
    assert list(second.table("rows")["output"]) == list(first.table("rows")["output"])
