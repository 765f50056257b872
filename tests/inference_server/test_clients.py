"""Agent frameworks with their default settings, against a served model and against one in training."""

import json
from typing import Literal

import agents
import openai
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.bigram import ANSWER, REASONING, bigram_model
from tests.support.episodes import folder
from tests.support.runners import exported, whole_run

QUESTION = "How is the weather?"
WEATHER_TOOL = {"name": "get_weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}


class Wind(BaseModel):
    speed: int
    gusts: bool | None = None


class Report(BaseModel):
    """The weather."""

    city: str
    sky: Literal["clear", "grey"]
    winds: list[Wind]


@pytest.fixture
async def mesh(mesh, tmp_path):
    agents.set_tracing_disabled(True)
    mesh.settings["EVOMESH_MODEL_ALIASES"] = {"bigram": bigram_model(tmp_path / "bigram")}
    await mesh.start("coordinator", "worker", "inference")
    return mesh


@pytest.fixture
async def client(mesh, monkeypatch):
    """The frameworks find the endpoint as they would find OpenAI's."""
    settings = {"algorithm": "baseline", "eval_tasks": 1, "horizon": 1}
    await whole_run(mesh, "run", environment="fetch", base_model="bigram", **settings)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{mesh.coordinator.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "any")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    async with AsyncOpenAI() as client:
        yield client


@pytest.fixture
def get_weather():
    def get_weather(city: str) -> str:
        """The weather in a city."""
        get_weather.cities.append(city)
        return "sunny"

    get_weather.cities = []
    return get_weather


async def test_openai_with_chat_completions(client):
    asked = {"model": "run", "messages": [{"role": "user", "content": QUESTION}]}
    stream = await client.chat.completions.create(**asked, stream=True, reasoning_effort="low")
    deltas = [chunk.choices[0].delta async for chunk in stream]
    assert [delta.content for delta in deltas if delta.content] == ["It", " is", " sunny", " in Troms", "ø."]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == REASONING

    tools = [{"type": "function", "function": WEATHER_TOOL}]
    async with client.chat.completions.stream(**asked, tools=tools) as stream:
        reply = (await stream.get_final_completion()).choices[0].message
    assert not reply.content
    assert json.loads(reply.tool_calls[0].function.arguments) == {"city": "Oslo"}

    parsed = await client.chat.completions.parse(**asked, response_format=Report, n=8)
    assert all(isinstance(choice.message.parsed, Report) for choice in parsed.choices)
    assert len({choice.message.content for choice in parsed.choices}) > 1
    named = {"type": "function", "function": {"name": "Report"}}
    forced = await client.chat.completions.parse(
        **asked, tools=[openai.pydantic_function_tool(Report)], tool_choice=named
    )
    assert isinstance(forced.choices[0].message.tool_calls[0].function.parsed_arguments, Report)
    any_object = await client.chat.completions.create(**asked, response_format={"type": "json_object"}, seed=0)
    assert isinstance(json.loads(any_object.choices[0].message.content), dict)
    cut = await client.chat.completions.create(**asked, tools=tools, tool_choice="required", max_tokens=9)
    assert cut.choices[0].finish_reason == "length"
    assert not cut.choices[0].message.tool_calls


async def test_openai_with_responses(client, mesh):
    async with client.responses.stream(model="run", input=QUESTION, reasoning={"effort": "low"}) as stream:
        deltas = [event.delta async for event in stream if event.type == "response.output_text.delta"]
        response = await stream.get_final_response()
    assert len(deltas) == 5
    assert "".join(deltas) == response.output_text == ANSWER
    assert response.output[0].content[0].text == REASONING
    assert (response.model, response.usage.output_tokens) == ("run", 10)

    tools = [WEATHER_TOOL | {"type": "function"}]
    history = [{"role": "user", "content": [{"type": "input_text", "text": QUESTION}]}]
    (call,) = (await client.responses.create(model="run", input=history, tools=tools)).output
    history += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}]
    assert (await client.responses.create(model="run", input=history, tools=tools)).output_text == ANSWER
    assert isinstance((await client.responses.parse(model="run", input="Hi", text_format=Report)).output_parsed, Report)
    cut = await client.responses.create(model="run", input="Hi", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "It is")

    # The client builds its objects without validating them.
    for fields in ({"reasoning": {"effort": "low"}}, {"tools": tools}):
        body = {"model": "run", "input": QUESTION} | fields
        Response.model_validate((await mesh.coordinator.http.post("/v1/responses", json=body)).json())
        lines = (await mesh.coordinator.http.post("/v1/responses", json=body | {"stream": True})).text.splitlines()
        events = [
            TypeAdapter(ResponseStreamEvent).validate_json(line[5:]) for line in lines if line.startswith("data:")
        ]
        assert [event.sequence_number for event in events] == list(range(len(events)))

    for wrong, words in (
        ({"previous_response_id": response.id}, "send the whole conversation"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "send the whole conversation"),
        ({"tools": [{"type": "web_search"}]}, "only tools of type `function`"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input.0.content.0"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input.0.call_id"),
        ({"truncation": "auto", "store": True}, "store, truncation"),
        ({"tool_choice": {"type": "function", "name": "other"}, "tools": tools}, "not in `tools`"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            await client.responses.create(**{"model": "run", "input": "Hi"} | wrong)


async def test_openai_agents(client, get_weather):
    agent = agents.Agent("Forecaster", instructions="Help.", model="run", tools=[agents.function_tool(get_weather)])
    run = agents.Runner.run_streamed(agent, QUESTION)
    events = [event.data async for event in run.stream_events() if event.type == "raw_response_event"]
    assert len([event for event in events if event.type == "response.output_text.delta"]) == 5
    assert run.final_output == ANSWER
    assert get_weather.cities == ["Oslo"]

    for tools in ([], agent.tools):
        for _ in range(3):
            run = await agents.Runner.run(agent.clone(output_type=Report, tools=tools), QUESTION, max_turns=40)
            assert isinstance(run.final_output, Report)
    assert len(get_weather.cities) >= 4, "a schema leaves the model free to call a tool first"


async def test_pydantic_ai(client, get_weather):
    agent = pydantic_ai.Agent("openai:run", instructions="Help.")
    async with agent.run_stream(QUESTION) as run:
        deltas = [delta async for delta in run.stream_text(delta=True, debounce_by=None)]
    assert len(deltas) == 5
    assert "".join(deltas) == ANSWER
    assert (await pydantic_ai.Agent("openai:run", tools=[get_weather]).run(QUESTION)).output == ANSWER
    assert get_weather.cities == ["Oslo"]

    for output_type in (Report, Report, Report, pydantic_ai.NativeOutput(Report)):
        run = await agent.run(QUESTION, output_type=output_type)
        assert isinstance(run.output, Report)
        assert run.usage.requests == 1, "it needed no retry"


async def test_langchain(client, get_weather):
    model = ChatOpenAI(model="run")
    deltas = [chunk.text async for chunk in model.astream(QUESTION) if chunk.text]
    assert len(deltas) == 5
    assert "".join(deltas) == ANSWER
    state = await create_agent(model, [get_weather]).ainvoke({"messages": [QUESTION]})
    assert state["messages"][-1].text == ANSWER
    assert get_weather.cities == ["Oslo"]

    for options in ({}, {"method": "function_calling"}):
        reports = await model.with_structured_output(Report, **options).abatch([QUESTION] * 3)
        assert all(isinstance(report, Report) for report in reports)
    state = await create_agent(model, response_format=Report).ainvoke({"messages": [QUESTION]})
    assert isinstance(state["structured_response"], Report)


async def test_pydantic_ai_is_trained_through_responses_under_its_schema(mesh, outsider, runners):
    class Choice(BaseModel):
        colour: Literal["red", "green", "blue", "white"]

    async with AsyncOpenAI(api_key="none", max_retries=0) as shared:

        async def painter(task, context):
            client = shared.with_options(base_url=context.base_url, api_key=context.api_key)
            model = OpenAIResponsesModel("gpt-4o", provider=OpenAIProvider(openai_client=client))
            settings = {"temperature": 0.2, "top_p": 0.5}
            run = await pydantic_ai.Agent(model, output_type=Choice, model_settings=settings).run(f"Paint {task}.")
            return run.output.colour == "white"

        await mesh.start("publisher")
        await runners.start(painter, max_new_tokens=100)
        settings = {"steps": 6, "batch_size": 2, "learning_rate": 0.02, "eval_tasks": 8, "validate_every": 0}
        status = await whole_run(mesh, "run", base_model="bigram", merge=True, **settings)

    assert status["status"] == "completed", status["error_message"]
    assert (status["baseline_success_rate"], status["task_success_rate"]) == (0, 1)
    assert status["metrics"].get("sampler_gap", 0) < 1e-3
    (warning,) = [warning for warning in status["warnings"] if "don't apply" in warning]
    assert warning.endswith(": temperature, top_p")
    first = next(row for row in await exported(mesh, "run") if row["split"] == "train")
    assert sum(first["logprobs"][0]) == pytest.approx(-1.386, abs=0.01), "only one of four colours was to choose"
    card = (folder((await outsider.wait("model.published"))["model_url"]) / "README.md").read_text()
    assert "The model was tested under a schema" in card
    assert '"tool_choice": "required"' in card.partition("### A request")[2]
