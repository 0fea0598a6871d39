"""KV events as libzmq's sockets and the real vllm-router take them."""

import json
import time
from types import SimpleNamespace

import msgpack
import openai
import pytest
import zmq
from probes import eventually, free_port


def replica(serve, **config):
    live, replay = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
    config |= {"enable_kv_cache_events": True, "endpoint": live, "replay_endpoint": replay}
    events = json.dumps(config, separators=(",", ":"))
    url = serve(f"--threads 1 --kv-host 4096tok --kv-events-config {events}").url
    return SimpleNamespace(url=url, live=live, replay=replay)


def client(url):
    return openai.OpenAI(base_url=url + "/v1", api_key="none", max_retries=0)


@pytest.fixture
def connect():
    context = zmq.Context()
    sockets = []

    def open_socket(kind, endpoint, **options):
        sockets.append(context.socket(kind))
        for name, value in {"rcvtimeo": 60_000, **options}.items():
            setattr(sockets[-1], name, value)
        sockets[-1].connect(endpoint)
        return sockets[-1]

    yield open_socket
    context.destroy(linger=0)


def test_libzmq_subscribes_with_heartbeats_and_replays_the_same_bytes(serve, connect):
    server = replica(serve, topic="kv@smol")
    beating = {"heartbeat_ivl": 100, "heartbeat_timeout": 1000}
    live = connect(zmq.SUB, server.live, subscribe=b"kv@", **beating)
    losses = live.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    other = connect(zmq.SUB, server.live, subscribe=b"other")
    time.sleep(2)
    prompts = [list(range(start, start + 40)) for start in [100, 200]]
    for prompt in prompts:
        client(server.url).completions.create(model="smol", prompt=prompt, max_tokens=1)

    messages, stored = [], []
    while len(stored) < 2:
        messages.append(live.recv_multipart())
        topic, sequence, payload = messages[-1]
        seconds, events, rank = msgpack.unpackb(payload)
        assert (topic, int.from_bytes(sequence), rank) == (b"kv@smol", len(messages) - 1, 0)
        assert seconds == pytest.approx(time.time(), abs=600)
        stored += [event for event in events if event["medium"] == "GPU"]
    for event, prompt in zip(stored, prompts, strict=True):
        assert len(event.pop("block_hashes")) == 2
        assert event == {
            "type": "BlockStored",
            "parent_block_hash": None,
            "token_ids": prompt[:32],
            "block_size": 16,
            "lora_id": None,
            "medium": "GPU",
            "lora_name": None,
            "group_idx": 0,
        }
    assert not losses.poll(0) and not other.poll(0)

    dealer = connect(zmq.DEALER, server.replay, **beating)
    dealer.send_multipart([b"", b"not a number"])
    for first in [0, 1]:
        dealer.send_multipart([b"", first.to_bytes(8)])
        replayed = list(iter(dealer.recv_multipart, [b"", b"", b"\xff" * 8, b""]))
        assert replayed[: len(messages) - first] == [[b"", *each] for each in messages[first:]]


def chat(url, topic):
    """The share of its prompt that a request finds cached."""
    messages = [{"role": "system", "content": f"{topic} is all that you talk about. " * 12}]
    reply = client(url).chat.completions.create(model="smol", messages=messages, max_tokens=1)
    return reply.usage.prompt_tokens_details.cached_tokens / reply.usage.prompt_tokens


def complete(url, topic):
    prompt = f"{topic} and more of it, " * 20
    reply = client(url).completions.create(model="smol", prompt=prompt, max_tokens=1)
    return reply.usage.prompt_tokens_details.cached_tokens / reply.usage.prompt_tokens


@pytest.mark.parametrize("replays", [True, False])
def test_the_router_finds_each_prompt_even_if_it_was_cached_before_the_router_started(
    serve, route, replays
):
    replicas = [replica(serve, buffer_steps=1000 if replays else 0) for _ in range(2)]
    # In this order, taking turns or keeping to one replica would miss.
    homes = {"rivers": 0, "bread": 0, "chess": 1, "owls": 1, "glass": 0, "maps": 1}
    for topic, home in homes.items():
        assert max(ask(replicas[home].url, topic) for ask in [chat, complete]) < 0.5
    flags = (
        f"--policy kv_aware --kv-event-model smol --worker-urls {replicas[0].url} {replicas[1].url}"
    )
    for each in replicas:
        flags += f" --kv-event-source {each.url}={each.live}"
        flags += f" --kv-event-replay-source {each.url}={each.replay}" if replays else ""
    url = route(flags)
    eventually(lambda: chat(url, "nothing"))
    # The router asks for a replay when it sees a gap, so each replica must have news.
    for topic in ["tides", "salt"]:
        for each in replicas:
            chat(each.url, topic)
        time.sleep(1)

    for ask in [chat, complete]:
        assert min(ask(url, topic) for topic in homes) > 0.8
    for topic in ["clocks", "ferns", "kites"]:
        assert chat(url, topic) < 0.5
        time.sleep(0.5)
        assert chat(url, topic) > 0.8
