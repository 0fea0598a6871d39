//! What one API key can learn of another, and servers that must not come up open.

use std::process::Command;

use serde_json::{Value, json};

use crate::client::{Client, prompt};
use crate::process::{Served, TINY, shape, terrace};

const TWO_KEYS: &str = "--api-key ann --api-key bob";
const NOWHERE: [u64; 4] = [0; 4];
const ON_DEVICE: [u64; 4] = [64, 0, 0, 0];

fn ann_and_bob(server: &Served) -> [Client; 2] {
    ["Bearer ann", "Bearer bob"].map(|key| server.authorized(key))
}

#[tokio::test]
async fn a_key_neither_finds_nor_moves_nor_reuses_the_blocks_of_another() {
    let server = Served::dummy(&format!("{TWO_KEYS} --kv-host 1024tok"));
    let ([ann, bob], tokens) = (ann_and_bob(&server), prompt(1, 70));
    ann.answer(&tokens).await;
    for route in ["lookup", "prefetch", "demote"] {
        assert_eq!(bob.kv(route, &tokens).await, NOWHERE, "{route}");
    }
    let hold = json!({"prompt": tokens, "ttl_s": 60, "wait": true});
    assert_eq!(bob.post("/v1/kv/prefetch", hold).await["held_tokens"], 0);
    assert_eq!(ann.kv("lookup", &tokens).await, ON_DEVICE);
    assert_eq!(bob.answer(&tokens).await.hits, NOWHERE);
    for client in [&ann, &bob] {
        assert_eq!(client.answer(&tokens).await.hits, ON_DEVICE);
    }

    let salted = json!({"cache_salt": ""});
    for (client, hits) in [(&ann, NOWHERE), (&bob, NOWHERE), (&ann, ON_DEVICE)] {
        assert_eq!(client.answer_with(&tokens, salted.clone()).await.hits, hits);
    }
    let chat = json!({"messages": [{"role": "user", "content": "a".repeat(60)}], "max_tokens": 1});
    for (client, cached) in [(&ann, 0), (&bob, 0), (&ann, 64)] {
        let found = client.post("/v1/kv/lookup", chat.clone()).await;
        let reply = client.post("/v1/chat/completions", chat.clone()).await;
        assert_eq!(found["cached"]["device"], cached);
        assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], cached);
    }
}

#[tokio::test]
async fn keys_share_the_cache_if_the_operator_says_so() {
    let server = Served::dummy(&format!("{TWO_KEYS} --share-cache-across-keys"));
    let ([ann, bob], tokens) = (ann_and_bob(&server), prompt(1, 70));
    ann.answer(&tokens).await;
    assert_eq!(bob.answer(&tokens).await.hits, ON_DEVICE);
}

#[tokio::test]
async fn a_disk_cache_outlives_changes_to_the_other_keys() {
    let (model, disk) = (shape(json!({})), tempfile::tempdir().unwrap());
    let (shared, own) = (prompt(1, 70), prompt(2, 70));
    let start = |keys: &str| {
        let flags = format!("--kv-disk 4096tok --kv-disk-dir {} {keys}", disk.path().display());
        Served::new(&Served::dummy_flags(model.path(), &flags))
    };
    for (keys, tokens) in [("", &shared), (TWO_KEYS, &own)] {
        let mut server = start(keys);
        let ann = server.authorized("Bearer ann");
        ann.answer(tokens).await;
        assert_eq!(ann.kv("demote", tokens).await, [0, 0, 0, 64]);
        server.terminate();
        assert_eq!(server.exit_code().await, Some(0));
    }
    for (keys, key, expected) in [
        ("--api-key ann", "ann", [64, 0]),
        ("--api-key ann --api-key ann", "ann", [64, 0]),
        ("--api-key bob --api-key ann", "ann", [0, 64]),
        ("--api-key cy --api-key ann --api-key di", "ann", [0, 64]),
        ("--api-key bob --api-key ann", "bob", [0, 0]),
    ] {
        let server = start(keys);
        let client = server.authorized(&format!("Bearer {key}"));
        let found = [client.kv("lookup", &shared).await[3], client.kv("lookup", &own).await[3]];
        assert_eq!(found, expected, "{key} with {keys}");
    }
}

#[tokio::test]
async fn pools_hand_over_within_a_key_and_not_across_keys() {
    let prefill = Served::dummy(&format!("--role prefill {TWO_KEYS}"));
    let start = |keys| Served::dummy(&format!("--role decode {keys} --kv-peer {}", prefill.url));
    let (decode, lone) = (start("--api-key bob --api-key ann"), start("--api-key ann"));
    let hand_over = async |seed, to: &Served, key| {
        let (tokens, params) = (prompt(seed, 70), json!({"do_remote_decode": true}));
        let request = json!({"prompt": tokens, "max_tokens": 1, "kv_transfer_params": params});
        let reply = prefill.authorized("Bearer ann").complete(request).await;
        let params = json!({"kv_transfer_params": reply["kv_transfer_params"]});
        to.authorized(key).answer_with(&tokens, params).await;
        let lease = reply["kv_transfer_params"]["remote_block_ids"][0].as_u64().unwrap();
        (to.metric("terrace_kv_handoff_blocks_total").await, lease)
    };
    let (across, first_lease) = hand_over(1, &decode, "Bearer bob").await;
    let (within, next_lease) = hand_over(2, &decode, "Bearer ann").await;
    assert_eq!((across, within), (0.0, 4.0));
    assert!(first_lease.abs_diff(next_lease) > 1000, "one lease gives the next away");

    assert_eq!(hand_over(3, &lone, "Bearer ann").await.0, 0.0);
    assert!(lone.log().contains("same API keys") && !decode.log().contains("same API keys"));
}

#[tokio::test]
async fn a_recording_shows_no_sharing_between_keys() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.jsonl");
    let server = Served::dummy(&format!("{TWO_KEYS} --record {}", path.display()));
    let [ann, bob] = ann_and_bob(&server);
    for client in [&ann, &bob, &ann] {
        client.answer(&prompt(1, 70)).await;
    }
    let text = std::fs::read_to_string(path).unwrap();
    let first_block = |line: &str| line.parse::<Value>().unwrap()["blocks"][0].as_u64().unwrap();
    let blocks: Vec<_> = text.lines().skip(1).map(first_block).collect();
    assert!(blocks[0] != blocks[1] && blocks[0] == blocks[2], "{text}");
}

/// `terrace serve`, with those variables of the image that are Terrace's.
fn as_in_the_image() -> Command {
    let lines = include_str!("../../Dockerfile").lines().filter_map(|l| l.strip_prefix("ENV "));
    let variables = lines.flat_map(str::split_whitespace).filter_map(|pair| pair.split_once('='));
    let mut command = terrace(&format!("serve {TINY} --backend cpu --port 0"));
    command.envs(variables.filter(|(name, _)| name.starts_with("TERRACE_")));
    command
}

#[tokio::test]
async fn the_image_comes_up_open_only_if_its_user_says_so() {
    for (name, value, status) in [
        ("TERRACE_API_KEY", "ann", 401),
        ("VLLM_API_KEY", "ann", 401),
        ("TERRACE_REQUIRE_API_KEY", "false", 200),
        ("TERRACE_HOST", "127.0.0.1", 200),
    ] {
        let mut command = as_in_the_image();
        command.env(name, value);
        let server = Served::spawn(command);
        let stranger = Client::new(server.url.replace("0.0.0.0", "127.0.0.1"));
        assert_eq!(stranger.get("/v1/models").await.status(), status, "{name}");
    }
    // A server that got past the check would stop at the missing file, with another error.
    let output = as_in_the_image().args(["--chat-template", "missing"]).output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && error.contains("set TERRACE_API_KEY"), "{error}");
}
