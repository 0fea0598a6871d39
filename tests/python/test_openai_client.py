"""The official client against a real model."""

import openai
import pytest

ASK = {
    "model": "smol",
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "max_completion_tokens": 60,
}


@pytest.fixture(scope="module")
def client(serve):
    # Strict validation fails on any reply that does not match the client's types.
    return openai.OpenAI(
        base_url=serve().url + "/v1", api_key="none", _strict_response_validation=True
    )


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == ["smol"]
    assert client.models.retrieve("smol").owned_by == "terrace"


def test_a_chat_is_answered_alike_whole_and_streamed(client):
    reply = client.chat.completions.create(**ASK)
    assert "Paris" in reply.choices[0].message.content
    *chunks, last = client.chat.completions.create(
        **ASK, stream=True, stream_options={"include_usage": True}
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == reply.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == reply.choices[0].finish_reason
    assert last.usage.total_tokens == reply.usage.total_tokens


def test_an_answer_can_be_sent_back_and_is_found_in_the_cache(client):
    first = client.chat.completions.create(**ASK)
    follow_up = {"role": "user", "content": [{"type": "text", "text": "And of Italy?"}]}
    messages = [*ASK["messages"], first.choices[0].message, follow_up]
    second = client.chat.completions.create(**{**ASK, "messages": messages})
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 17


def test_logprobs_spell_out_the_answer(client):
    choice = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=2).choices[0]
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode()
    assert spelled.removesuffix("<|im_end|>") == choice.message.content
    assert all(entry.top_logprobs[0].token == entry.token for entry in choice.logprobs.content)


def test_a_completion_ends_at_its_stop_string(client):
    reply = client.completions.create(
        model="smol", prompt="1, 2, 3, 4,", temperature=0, stop=" 7", max_tokens=30, n=2
    )
    assert [(c.text, c.finish_reason) for c in reply.choices] == [(" 5, 6,", "stop")] * 2


def test_errors_become_the_clients_exceptions(client):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(**ASK, top_p=7)
    assert raised.value.param == "top_p"
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(**{**ASK, "model": "other"})
