"""Real clients each complete a tool loop, streamed and not.

The model's tokens are scripted, under whatever grammar the client's request asks for. It calls the tool until
its prompt has the result.
"""

import asyncio
import json

import pytest

from tests.pipeline.server.running import anthropic_client

QUESTION, RESULT, ANSWER = "Rain in Oslo?", "Oslo: wet", "Take a coat."
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


_LOOP = asyncio.Runner(loop_factory=asyncio.new_event_loop)
"""The Agents SDK keeps its connections from one run to the next, so all runs share a loop."""


def weather(city: str) -> str:
    """Give a city's weather."""
    return f"{city}: wet"


def openai_chat(server, stream):
    completions, messages = server.client.chat.completions, [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    while True:
        asked = {"model": "tiny", "messages": messages, "tools": tools}
        if stream:
            with completions.stream(**asked) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = completions.create(**asked).choices[0].message
        if not message.tool_calls:
            return message.content
        (call,) = message.tool_calls
        result = weather(**json.loads(call.function.arguments))
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]


def openai_responses(server, stream):
    responses, items = server.client.responses, [{"role": "user", "content": QUESTION}]
    while True:
        asked = {
            "model": "tiny",
            "input": items,
            "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}],
        }
        if stream:
            with responses.stream(**asked) as events:
                response = events.get_final_response()
        else:
            response = responses.create(**asked)
        if (call := response.output[-1]).type != "function_call":
            return response.output_text
        result = weather(**json.loads(call.arguments))
        items += [
            *response.output,
            {"type": "function_call_output", "call_id": call.call_id, "output": result},
        ]


def anthropic_runner(server, stream):
    from anthropic import beta_tool

    runner = anthropic_client(server).beta.messages.tool_runner(
        model="tiny",
        max_tokens=4096,
        thinking={"type": "adaptive"},
        tools=[beta_tool(weather)],
        messages=[{"role": "user", "content": QUESTION}],
        stream=stream,
    )
    return runner.until_done().content[-1].text


def agents_sdk(server, stream):
    """It is used as it comes: it finds the server in the environment, and makes its tools strict."""
    from agents import Agent, Runner, function_tool

    async def run():
        agent = Agent("helper", instructions="Help.", model="tiny", tools=[function_tool(weather)])
        if not stream:
            return (await Runner.run(agent, QUESTION)).final_output
        result = Runner.run_streamed(agent, QUESTION)
        raw = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        assert "".join(e.delta for e in raw if e.type == "response.output_text.delta") == result.final_output
        return result.final_output

    return _LOOP.run(run())


def langchain_loop(model, stream):
    from langchain.agents import create_agent

    agent, asked = create_agent(model, [weather]), {"messages": [("user", QUESTION)]}
    if not stream:
        return agent.invoke(asked)["messages"][-1].text
    chunks = [chunk for chunk, _ in agent.stream(asked, stream_mode="messages")]
    said = [chunk.text for chunk in chunks if chunk.type == "AIMessageChunk"]
    return "".join(said)


def langchain_chat(server, stream, **options):
    from langchain_openai import ChatOpenAI

    return langchain_loop(ChatOpenAI(model="tiny", base_url=f"{server.url}/v1", **options), stream)


def langchain_responses(server, stream):
    return langchain_chat(server, stream, use_responses_api=True)


CLIENTS = [
    openai_chat,
    openai_responses,
    anthropic_runner,
    *(
        pytest.param(each, marks=pytest.mark.slow)
        for each in (agents_sdk, langchain_chat, langchain_responses)
    ),
]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_completes_a_tool_loop(server, script, monkeypatch, client, stream):
    environment = {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": "none",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        **dict.fromkeys(("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"), "false"),
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)

    def reply(prompt):
        assert len(prompts) <= 2, "The client asks again and again."
        return ANSWER if RESULT in prompt else f"<think>\nHm.\n</think>\n\n{CALL}"

    prompts = script(reply)
    assert client(server, stream) == ANSWER
    assert len(prompts) == 2 and '{"name": "weather", "arguments": {"city": "Oslo"}}' in prompts[1]
