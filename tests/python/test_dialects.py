"""The official clients of the Responses and the Messages API against a real model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import anthropic
import openai
import pydantic
import pytest

QUESTION = "What is the capital of France?"
GREEDY = {"temperature": 0}
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
MESSAGE: dict[str, Any] = {
    "model": "smol",
    "max_tokens": 60,
    "messages": [{"role": "user", "content": QUESTION}],
    "extra_body": GREEDY,
}
RESPONSE: dict[str, Any] = {"model": "smol", "max_output_tokens": 60, "input": QUESTION, **GREEDY}


class City(pydantic.BaseModel):
    name: Literal["Paris", "Rome"]


# Strict validation fails on any reply that does not match the client's types.
def responses_of(url: str) -> Any:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", _strict_response_validation=True)
    return client.responses


def messages_of(url: str, key: str = "key") -> Any:
    return anthropic.Anthropic(base_url=url, api_key=key, _strict_response_validation=True).messages


@pytest.fixture(scope="module")
def url(serve: Callable[..., Any]) -> str:
    return str(serve("--api-key key").url)


def test_a_response_is_alike_whole_streamed_and_retrieved(url: str) -> None:
    responses = responses_of(url)
    whole = responses.create(**RESPONSE)
    assert "Paris" in whole.output_text
    with responses.stream(**RESPONSE) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == whole.output_text
    assert responses.retrieve(whole.id) == whole
    responses.delete(whole.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(whole.id)


def test_a_response_calls_a_function_and_goes_on_from_the_cache(url: str) -> None:
    responses = responses_of(url)
    ask = {**RESPONSE, "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}]}
    with responses.stream(**ask, tool_choice={"type": "function", "name": "weather"}) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert (call.name, call.status) == ("weather", "completed") and "Paris" in call.arguments
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    by_id = responses.create(**{**ask, "input": [result]}, previous_response_id=first.id)
    assert by_id.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 17
    items = [{"role": "user", "content": QUESTION}, call, result]
    assert responses.create(**{**ask, "input": items}).output_text == by_id.output_text


def test_both_clients_parse_structured_output(url: str) -> None:
    assert isinstance(responses_of(url).parse(**RESPONSE, text_format=City).output_parsed, City)
    assert isinstance(messages_of(url).parse(**MESSAGE, output_format=City).parsed_output, City)


def test_a_message_is_alike_whole_and_streamed_and_its_tokens_are_counted(url: str) -> None:
    messages = messages_of(url)
    whole = messages.create(**MESSAGE)
    assert "Paris" in whole.content[0].text
    with messages.stream(**MESSAGE) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
        streamed = stream.get_final_message()
    assert streamed.stop_reason == whole.stop_reason
    count = messages.count_tokens(model="smol", messages=MESSAGE["messages"]).input_tokens
    assert streamed.usage.input_tokens + streamed.usage.cache_read_input_tokens == count


def test_a_message_uses_a_tool_and_goes_on_from_the_cache(url: str) -> None:
    messages = messages_of(url)
    ask = {**MESSAGE, "tools": [{"name": "forecast", "input_schema": SCHEMA}]}
    with messages.stream(**ask, tool_choice={"type": "any"}) as stream:
        first = stream.get_final_message()
    (use,) = first.content
    assert (first.stop_reason, use.name, use.input) == ("tool_use", "forecast", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Sunny"}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    second = messages.create(**{**ask, "messages": [*MESSAGE["messages"], *turns]})
    prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens > prompt - 17


def test_errors_become_anthropics_exceptions(url: str) -> None:
    with pytest.raises(anthropic.AuthenticationError):
        messages_of(url, "wrong").create(**MESSAGE)
    with pytest.raises(anthropic.BadRequestError, match="stop_sequences"):
        messages_of(url).create(**MESSAGE, stop_sequences=[""])


def test_both_clients_stream_reasoning(serve: Callable[..., Any]) -> None:
    template = Path(__file__).parents[1] / "serve/fixtures/templates/xml.jinja"
    url = serve(f"--chat-template {template}").url
    with responses_of(url).stream(**{**RESPONSE, "max_output_tokens": 5}) as stream:
        *_, last = stream
    with messages_of(url).stream(**{**MESSAGE, "max_tokens": 5}) as stream:
        thinking = stream.get_final_message().content[0].thinking
    assert thinking and thinking == last.response.output[0].content[0].text
