//! KV events, as a router meets them.

mod subscriber;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::{Value, json};
use zeromq::{Socket, SubSocket};

use self::subscriber::{Mirror, Subscriber, endpoint, replay};
use crate::checkpoints::fixture;
use crate::client::{prompt, until, with};
use crate::process::{Served, TINY, shape, terrace};
use crate::starting::assert_refused;

/// The flag, on free ports.
fn events(more: Value) -> String {
    let config = json!({"enable_kv_cache_events": true, "endpoint": "tcp://127.0.0.1:0"});
    format!("--kv-events-config {}", with(config, more))
}

fn with_replay(more: Value) -> String {
    events(with(json!({"replay_endpoint": "tcp://*:0"}), more))
}

/// Waits until the mirror has each prompt where the server says that it is.
async fn until_mirrored(server: &Served, subscriber: &Subscriber, prompts: &[Vec<u64>]) {
    server.until_settled().await;
    for prompt in prompts {
        let what = format!("the mirror has {:?}", server.kv("lookup", prompt).await);
        until(&what, async || {
            server.kv("lookup", prompt).await == subscriber.mirror().lookup(prompt)
        })
        .await;
    }
}

/// The same, and it has as many blocks in each tier as the server.
async fn until_equal(server: &Served, subscriber: &Subscriber, prompts: &[Vec<u64>]) {
    until_mirrored(server, subscriber, prompts).await;
    for (tier, medium) in [("device", "GPU"), ("host", "CPU"), ("disk", "STORAGE")] {
        let query = format!("terrace_kv_blocks {tier} cached");
        until(&query, async || {
            server.metric(&query).await == subscriber.mirror().count(medium) as f64
        })
        .await;
    }
}

#[tokio::test]
async fn a_mirror_follows_evictions_loads_deletes_and_resets_in_every_tier() {
    let folder = tempfile::tempdir().unwrap();
    let server = Served::dummy(&format!(
        "--kv-device 512tok --kv-host 768tok --kv-disk 2MiB --kv-disk-dir {} {}",
        folder.path().display(),
        events(json!({"topic": "kv@here"}))
    ));
    let subscriber = Subscriber::new(&server, 0, "kv@").await;
    // Each answer fills one more block.
    let prompts: Vec<_> =
        (0..24).map(|seed| [prompt(99, 32), prompt(seed, 140)].concat()).collect();
    for prompt in prompts.iter().chain(prompts.iter().rev().take(12)) {
        server.answer(prompt).await;
        until_equal(&server, &subscriber, std::slice::from_ref(prompt)).await;
    }
    until_equal(&server, &subscriber, &prompts).await;
    for medium in ["GPU", "CPU", "STORAGE"] {
        let mirror = subscriber.mirror();
        assert!(mirror.count(medium) > 0 && mirror.removed.contains(medium), "{medium}");
    }

    server.post("/v1/kv/delete", json!({"prompt": prompts[12]})).await;
    until_equal(&server, &subscriber, &prompts).await;
    server.post("/reset_prefix_cache", json!({})).await;
    until_equal(&server, &subscriber, &prompts).await;
    assert!(subscriber.mirror().count("STORAGE") > 0 && subscriber.mirror().clears == 0);
    server.post("/reset_prefix_cache?reset_external=true", json!({})).await;
    until("all is cleared", async || subscriber.mirror().clears == 1).await;
    until_equal(&server, &subscriber, &prompts).await;
}

#[tokio::test]
async fn blocks_from_a_disk_or_a_peer_are_published_once_their_tokens_are_known() {
    let folder = tempfile::tempdir().unwrap();
    let disk = format!("--kv-disk 64MiB --kv-disk-dir {}", folder.path().display());
    let prompts = [0, 1, 2, 3].map(|seed| prompt(seed, 165));
    let (writer, peer) = (Served::dummy(&format!("--kv-device 256tok {disk}")), Served::dummy(""));
    for prompt in &prompts[..3] {
        writer.answer(prompt).await;
        writer.kv("demote", prompt).await;
    }
    peer.answer(&prompts[3]).await;
    let server = Served::dummy(&format!("{disk} --kv-peer {} {}", peer.url, events(json!({}))));
    let subscriber = Subscriber::new(&server, 0, "").await;

    assert_eq!(server.answer(&prompts[0]).await.hits, [0, 0, 0, 160]);
    assert_eq!(server.kv("prefetch", &prompts[1]).await, [160, 0, 0, 0]);
    assert_eq!(server.answer(&prompts[3]).await.hits, [0, 0, 160, 0]);
    until_mirrored(&server, &subscriber, &[0, 1, 3].map(|index| prompts[index].clone())).await;
    server.post("/reset_prefix_cache", json!({})).await;
    until_mirrored(&server, &subscriber, &prompts[..2]).await;
    assert_eq!(subscriber.mirror().lookup(&prompts[0]), [0, 0, 0, 160]);
    assert_eq!(server.kv("lookup", &prompts[2]).await, [0, 0, 0, 160]);
    assert_eq!(subscriber.mirror().lookup(&prompts[2]), [0; 4]);
}

#[tokio::test]
async fn the_blocks_of_an_answer_are_published_also_when_a_step_yields_several_tokens() {
    let ngram = r#"--speculative-config {"method":"ngram","num_speculative_tokens":6}"#;
    let server = Served::dummy(&format!("{ngram} {}", events(json!({}))));
    let subscriber = Subscriber::new(&server, 0, "").await;
    let sevens = json!({"max_tokens": 100, "logit_bias": {"7": 100}, "logprobs": null});
    server.answer_with(&[7; 20], sevens).await;
    assert!(server.metric("vllm:spec_decode_num_accepted_tokens_total").await > 0.0);
    until_equal(&server, &subscriber, &[vec![7; 120]]).await;
    assert_eq!(subscriber.mirror().lookup(&[7; 120]), [112, 0, 0, 0]);
}

#[tokio::test]
async fn nothing_of_a_salted_prompt_is_published() {
    let server = Served::dummy(&format!("--kv-host 4096tok {}", events(json!({}))));
    let subscriber = Subscriber::new(&server, 0, "").await;
    for length in [10, 165] {
        let salted = json!({"prompt": prompt(0, length), "cache_salt": "a", "max_tokens": 40});
        server.complete(salted.clone()).await;
        server.post("/v1/kv/demote", with(salted, json!({"wait": true}))).await;
    }
    let open = prompt(1, 20);
    server.answer(&open).await;
    until_mirrored(&server, &subscriber, std::slice::from_ref(&open)).await;
    assert_eq!(Vec::from_iter(subscriber.mirror().children.keys()), [&(None, open[..16].into())]);
}

#[tokio::test]
async fn a_hybrid_model_publishes_each_row_once_and_each_worker_on_its_own_socket() {
    let model = format!(
        "{} --tokenizer {TINY} --threads 2 --kv-device 1024tok",
        fixture("qwen3_5").display()
    );
    let server =
        Served::new(&format!("{model} --workers 2 --routing round-robin {}", events(json!({}))));
    let subscribers =
        [Subscriber::new(&server, 0, "").await, Subscriber::new(&server, 1, "").await];
    let prompts = [0, 1].map(|seed| Vec::from_iter(prompt(seed, 75).iter().map(|it| it % 50)));
    for prompt in &prompts {
        server.complete(json!({"prompt": prompt, "max_tokens": 1})).await;
    }
    let mut found = Vec::new();
    for subscriber in &subscribers {
        until("it has the rows", async || subscriber.mirror().count("GPU") >= 4).await;
        assert_eq!(subscriber.mirror().count("GPU"), 4);
        found.push(prompts.iter().position(|it| subscriber.mirror().lookup(it) == [64, 0, 0, 0]));
    }
    found.sort();
    assert_eq!(found, [Some(0), Some(1)]);
}

#[tokio::test]
async fn replay_gives_the_batches_that_were_published_and_a_late_subscriber_a_snapshot() {
    let server = Served::dummy(&with_replay(json!({"buffer_steps": 5, "topic": "kv"})));
    let early = Subscriber::new(&server, 0, "kv").await;
    let address = endpoint(&server, 0, "replays");
    assert!(address.starts_with("tcp://127.0.0.1:"), "{address}");
    assert_eq!(replay(&address, 0).await.len(), 0);
    let prompts: Vec<_> = (0..8).map(|seed| [prompt(99, 32), prompt(seed, 20)].concat()).collect();
    for prompt in &prompts {
        server.answer(prompt).await;
    }
    until_mirrored(&server, &early, &prompts).await;
    let all = early.mirror().messages.clone();
    assert_eq!(all.len(), 8);
    assert_eq!(replay(&address, 0).await, all[3..]);
    assert_eq!(replay(&address, 6).await, all[6..]);
    assert_eq!(replay(&address, u64::MAX).await.len(), 0);

    // The batch with the common prefix has left the buffer, and all else depends on it.
    let late = Subscriber::new(&server, 0, "kv").await;
    until_mirrored(&server, &late, &prompts).await;
    server.answer(&prompt(8, 20)).await;
    for subscriber in [&early, &late] {
        until_mirrored(&server, subscriber, &[prompt(8, 20)]).await;
    }
    let counts = [late.mirror(), early.mirror()].map(|it| (it.messages.len(), it.clears));
    assert_eq!(counts, [(2, 1), (9, 0)]);
}

/// A peer that has shaken hands as a SUB socket, and reads nothing unless its test does.
fn raw_subscriber(address: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address.trim_start_matches("tcp://")).unwrap();
    let mut greeting = b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL".to_vec();
    greeting.resize(64, 0);
    stream.write_all(&greeting).unwrap();
    stream.write_all(b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03SUB\0\x01\x01").unwrap();
    stream.read_exact(&mut [0; 64 + 27]).unwrap();
    stream
}

fn read_frame(stream: &mut TcpStream) -> Vec<u8> {
    let mut read = |count: usize| {
        let mut bytes = vec![0; count];
        stream.read_exact(&mut bytes).unwrap();
        bytes
    };
    let digits = if read(1)[0] & 2 == 0 { 1 } else { 8 };
    let length = read(digits).iter().fold(0, |length, &byte| length << 8 | usize::from(byte));
    read(length)
}

#[tokio::test]
async fn a_stalled_lost_or_confused_subscriber_holds_up_no_one_and_is_put_right_when_it_reads() {
    let model = shape(json!({"vocab_size": 100_000, "max_position_embeddings": 32_768}));
    let server = Served::new(&format!(
        "{} --backend timing --hardware gb300 --kv-device 65536tok {}",
        model.path().display(),
        events(json!({"hwm": 8}))
    ));
    let (healthy, address) =
        (Subscriber::new(&server, 0, "").await, endpoint(&server, 0, "publishes"));
    let [mut stalled, lost, mut confused] = [(); 3].map(|()| raw_subscriber(&address));
    drop(lost);
    // This is the start of a frame that no memory could hold.
    confused.write_all(b"\x02\x10\0\0\0\0\0\0\0").unwrap();
    assert_eq!(confused.read(&mut [0]).unwrap(), 0);

    // Their events are more than the buffers of a socket take.
    let long = |seed| Vec::from_iter(prompt(seed, 32_001).iter().map(|token| token + 90_000));
    for seed in 0..40 {
        server.complete(json!({"prompt": long(seed), "max_tokens": 1})).await;
    }
    until_mirrored(&server, &healthy, &[long(0), long(39)]).await;
    let (last, mut late) = (healthy.mirror().messages.pop().unwrap(), Mirror::default());
    while late.messages.last().is_none_or(|message| message[1] != last[1]) {
        late.apply((0..3).map(|_| read_frame(&mut stalled)).collect(), 0);
    }
    assert!(late.clears > 0, "it got no snapshot");
    assert_eq!(
        (late.count("GPU"), late.lookup(&long(39))),
        (healthy.mirror().count("GPU"), [32_000, 0, 0, 0])
    );
}

#[tokio::test]
async fn a_subscriber_that_listens_is_connected_to_when_it_comes_up() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let server = Served::dummy(&events(json!({"endpoint": format!("tcp://localhost:{port}")})));
    server.answer(&prompt(0, 40)).await;
    let mut socket = SubSocket::new();
    socket.subscribe("").await.unwrap();
    socket.bind(&format!("tcp://127.0.0.1:{port}")).await.unwrap();
    until_mirrored(&server, &Subscriber::reading(socket, 0), &[prompt(0, 40)]).await;
}

#[test]
fn events_are_off_unless_asked_for_and_a_config_that_cannot_work_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let at_taken = json!({"endpoint": format!("tcp://{}", taken.local_addr().unwrap())});
    for off in [json!({"enable_kv_cache_events": false}), json!({"publisher": "null"})] {
        let server = Served::dummy(&events(with(at_taken.clone(), off)));
        assert!(server.log().contains("no KV events are published"));
    }
    let on = events(json!({}));
    assert_refused(&format!("{TINY} {}", events(at_taken)), "--kv-events-config: cannot listen on");
    assert_refused(&format!("{TINY} {on} --api-key a --api-key b"), "--share-cache-across-keys");
    assert_refused(&format!("{TINY} {on} --no-enable-prefix-caching"), "cached prefixes");
    for (flag, cause) in [
        (events(json!({"endpiont": "a"})), "unknown field `endpiont`"),
        (events(json!({"endpoint": "ipc:///tmp/kv"})), "is not tcp://HOST:PORT"),
        (events(json!({"replay_endpoint": "tcp://*:70000"})), "replay_endpoint: "),
        (events(json!({"publisher": "kafka"})), "expected `null` or `zmq`"),
        (events(json!({"hwm": -1})), "hwm: "),
        ("--kv-events-config true".into(), "must be a JSON object"),
    ] {
        let output = terrace(&format!("serve {TINY} {flag}")).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && log.contains(cause), "{log}");
    }
}
