"""The official `openai` and `anthropic` packages against a real model.

The OpenAI client checks every reply against its types.
"""

import json
from typing import Literal

import anthropic
import numpy as np
import openai
import pydantic
import pytest
from server_support import Server, cued, user

QUESTION = [user("What is the capital of France?")]
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Tokyo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = [user("What is the weather in Paris?")]
RESULT = "It is 23 degrees and sunny in Paris."


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome", "Tokyo"]
    is_large: bool


def openai_client(server):
    url = f"{server.url}/v1"
    return openai.OpenAI(
        base_url=url, api_key="key", max_retries=0, _strict_response_validation=True
    )


def anthropic_client(server):
    return anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0)


@pytest.fixture(scope="module")
def server(kamerton, smollm2):
    flags = ["-a", "smol", "--api-key", "key", "-n", 100]
    with Server(kamerton, "-m", smollm2("Q8_0"), "-c", 1024, *flags) as running:
        yield running


@pytest.fixture
def gpt(server):
    with openai_client(server) as client:
        yield client


@pytest.fixture
def claude(server):
    with anthropic_client(server) as client:
        yield client


def test_openai_chat_is_the_same_cold_cached_and_streamed(gpt):
    assert [model.id for model in gpt.models.list()] == ["smol"]
    options = {"messages": QUESTION, "stop": "."} | GREEDY
    cold = gpt.chat.completions.create(**options)
    assert "Paris" in cold.choices[0].message.content
    with gpt.chat.completions.stream(stream_options={"include_usage": True}, **options) as stream:
        cached = stream.get_final_completion()
    assert cached.choices[0].message.content == cold.choices[0].message.content
    assert cached.usage.prompt_tokens_details.cached_tokens >= cold.usage.prompt_tokens - 1


def test_openai_text_completion(gpt):
    reply = gpt.completions.create(prompt="1, 2, 3, 4,", max_tokens=6, logprobs=1, **GREEDY)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" 5, 6,", "length")


def test_openai_errors(gpt):
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError) as caught:
        gpt.chat.completions.create(messages=[user("word " * 2000)], stream=True, **GREEDY)
    assert caught.value.code == "context_length_exceeded"


def test_structured_output(gpt, claude):
    chat = gpt.chat.completions.parse(messages=QUESTION, response_format=Capital, **GREEDY)
    response = gpt.responses.parse(input=QUESTION, text_format=Capital, **GREEDY)
    message = claude.messages.parse(
        messages=QUESTION, output_format=Capital, max_tokens=100, **GREEDY
    )
    for parsed in [chat.choices[0].message.parsed, response.output_parsed, message.parsed_output]:
        assert parsed.city == "Paris"


def test_openai_tool_round_trip(gpt):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    options = {"tools": tools, "parallel_tool_calls": False} | GREEDY
    with gpt.chat.completions.stream(messages=WEATHER, tool_choice="required", **options) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    messages = [*WEATHER, choice.message, result, user("How many degrees is it?")]
    reply = gpt.chat.completions.create(messages=messages, tool_choice="none", **options)
    assert "23" in reply.choices[0].message.content


def test_responses_tool_round_trip(gpt):
    tool = {"type": "function", "name": "weather"}
    options = {"tools": [tool | {"parameters": CITY}], "parallel_tool_calls": False} | GREEDY
    with gpt.responses.stream(input=WEATHER, tool_choice=tool, **options) as stream:
        (call,) = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})

    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    items = [*WEATHER, call, result, user("How many degrees is it?")]
    assert "23" in gpt.responses.create(input=items, tool_choice="none", **options).output_text


def test_anthropic_tool_round_trip(claude):
    options = {"tools": [{"name": "weather", "input_schema": CITY}], "max_tokens": 100} | GREEDY
    choice = {"type": "any", "disable_parallel_tool_use": True}
    with claude.messages.stream(messages=WEATHER, tool_choice=choice, **options) as stream:
        message = stream.get_final_message()
    (call,) = message.content
    assert (message.stop_reason, call.name, call.input) == (
        "tool_use",
        "weather",
        {"city": "Paris"},
    )

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    question = {"type": "text", "text": "How many degrees is it?"}
    messages = [*WEATHER, {"role": "assistant", "content": [call]}, user([result, question])]
    reply = claude.beta.messages.create(messages=messages, tool_choice={"type": "none"}, **options)
    assert "23" in reply.content[0].text


def test_anthropic_counts_continues_and_overflows(claude):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    reply = claude.messages.create(messages=messages, max_tokens=1, **GREEDY)
    assert (reply.content[0].text, reply.stop_reason) == (" Paris", "max_tokens")
    count = claude.messages.count_tokens(model="any", messages=messages).input_tokens
    assert count == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 1024"):
        claude.messages.create(messages=[user("word " * 2000)], max_tokens=1, **GREEDY)


@pytest.mark.real_model
def test_embeddings(kamerton, download, tmp_path):
    patterns = ["*.json", "model.safetensors", "vocab.txt"]
    folder = download("sentence-transformers/all-MiniLM-L6-v2", patterns)
    kamerton("convert", folder, tmp_path / "model.gguf", "F16")
    texts = ["A cat sleeps.", "The kitten is napping.", "Interest rates rose."]
    with Server(kamerton, "-m", tmp_path / "model.gguf") as server:
        # The package asks for base64, which its own types do not allow.
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0) as client:

            def embed(**options):
                reply = client.embeddings.create(model="any", input=texts, **options)
                return np.array([item.embedding for item in reply.data])

            packed, plain, short = embed(), embed(encoding_format="float"), embed(dimensions=8)
        assert "embeddings" in server.refusal("/completion", {"prompt": "Hi"})
    assert packed.shape == (3, 384) and np.allclose(packed, plain)
    assert packed[0] @ packed[1] > 0.5 > packed[0] @ packed[2]
    start = packed[:, :8]
    assert np.allclose(short, start / np.linalg.norm(start, axis=1, keepdims=True), atol=1e-6)


def test_the_packages_assemble_streamed_reasoning(scripted_server):
    options = {"model": "any", "extra_body": cued("@think@")}
    with anthropic_client(scripted_server) as client:
        with client.messages.stream(messages=QUESTION, max_tokens=99, **options) as stream:
            thinking, text = stream.get_final_message().content
        assert (thinking.thinking, text.text) == ("Add </think> them", "It is four")
    with openai_client(scripted_server) as client:
        with client.responses.stream(input="Hi", **options) as stream:
            response = stream.get_final_response()
        assert response.output[0].content[0].text == "Add </think> them"
        assert response.output_text == "It is four"
