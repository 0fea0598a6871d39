"""Schemas and tool calls through the official client, on a real model."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import openai
import pytest
from pydantic import BaseModel, ConfigDict, Field


class Pet(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    kind: Literal["cat", "dog", "owl"]
    tame: bool


class Person(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    name: str = Field(max_length=16)
    age: int = Field(ge=0, le=120)
    pets: list[Pet] = Field(max_length=2)


class Weather(BaseModel):
    """Gives the temperature in a city."""

    city: str = Field(max_length=24)


QUESTION: Any = {"role": "user", "content": "What is the temperature in Paris?"}
TOOL = openai.pydantic_function_tool(Weather, name="weather")


@pytest.fixture(scope="module")
def client(serve: Callable[..., Any]) -> openai.OpenAI:
    url = serve("--api-key sesame").url + "/v1"
    return openai.OpenAI(base_url=url, api_key="sesame", _strict_response_validation=True)


def test_100_sampled_answers_all_parse_and_validate(client: openai.OpenAI) -> None:
    def sample(seed: int) -> Person | None:
        reply = client.chat.completions.parse(
            model="smol",
            messages=[{"role": "user", "content": "Invent a person."}],
            response_format=Person,
            temperature=1,
            seed=seed,
        )
        assert reply.choices[0].finish_reason == "stop"
        return reply.choices[0].message.parsed

    with ThreadPoolExecutor(50) as pool:
        people = list(pool.map(sample, range(100)))
    assert all(isinstance(person, Person) for person in people)
    assert len({repr(person) for person in people}) > 50


def test_json_mode_gives_an_object(client: openai.OpenAI) -> None:
    reply = client.chat.completions.create(
        model="smol",
        messages=[{"role": "user", "content": "Give the name and age of one person, as JSON."}],
        response_format={"type": "json_object"},
        temperature=0,
        max_tokens=200,
    )
    assert isinstance(json.loads(reply.choices[0].message.content or ""), dict)


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_tool_call_makes_the_round_trip(client: openai.OpenAI, choice: Any) -> None:
    ask: dict[str, Any] = {"model": "smol", "tools": [TOOL], "temperature": 0, "max_tokens": 80}
    first = client.chat.completions.create(**ask, messages=[QUESTION], tool_choice=choice)
    [call] = first.choices[0].message.tool_calls
    assert (first.choices[0].finish_reason, call.function.name) == ("tool_calls", "weather")
    assert "Paris" in Weather.model_validate_json(call.function.arguments).city

    with client.chat.completions.stream(**ask, messages=[QUESTION], tool_choice=choice) as stream:
        pieces = sum(event.type == "tool_calls.function.arguments.delta" for event in stream)
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls or []
    assert streamed.function.arguments == call.function.arguments and pieces > 2

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees in Paris."}
    messages = [QUESTION, first.choices[0].message, result]
    second = client.chat.completions.create(**ask, messages=messages)
    assert "23" in second.choices[0].message.content


def test_a_wrong_key_is_the_clients_authentication_error(client: openai.OpenAI) -> None:
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").models.list()
