//! Models with windows or recurrent states come back from every tier with the answers of a cold server.
//!
//! `TERRACE_TEST_BACKEND` can put these on a GPU.

use std::path::Path;

use serde_json::{Value, json};

use crate::checkpoints::fixture;
use crate::client::{Answer, Client};
use crate::nixl::{has_nixl, read_bytes};
use crate::peers::prefill;
use crate::process::{Served, TINY, terrace};

const FAMILIES: [&str; 6] =
    ["qwen3_5", "qwen3_5_moe", "gemma4", "gemma4-moe", "gpt_oss", "mistral"];
/// A prompt of 330 tokens is kept up to here.
const KEPT: u64 = 320;

fn serve(name: &str, flags: &str) -> Served {
    let backend = std::env::var("TERRACE_TEST_BACKEND").unwrap_or("cpu".into());
    let device = if flags.contains("--kv-device") { "" } else { "--kv-device 1024tok" };
    let host = if flags.contains("--kv-host") { "" } else { "--kv-host 0" };
    let budget = if flags.contains("batched-tokens") { "" } else { "--max-num-batched-tokens 96" };
    Served::new(&format!(
        "{} --tokenizer {TINY} --backend {backend} --threads 1 --kv-load always \
         {budget} {device} {host} {flags}",
        fixture(name).display()
    ))
}

fn disk(folder: &Path) -> String {
    format!("--kv-disk 64MiB --kv-disk-dir {}", folder.display())
}

/// Bytes, which every tiny checkpoint has tokens for.
fn prompt(seed: u64, len: usize) -> Vec<u64> {
    crate::client::prompt(seed, len).into_iter().map(|token| token % 256).collect()
}

fn is_cpu() -> bool {
    std::env::var_os("TERRACE_TEST_BACKEND").is_none()
}

/// A server that has never seen a prompt gives the same tokens, with the same logprobs to within
/// rounding. On a CPU that is far less than 0.02, which a few wrong bytes of a block would pass.
async fn assert_as_if_cold(name: &str, server: &Client, prompt: &[u64], found: &Answer) {
    assert_near_cold(name, server, (prompt, found), is_cpu()).await;
}

async fn assert_near_cold(
    name: &str,
    server: &Client,
    (prompt, found): (&[u64], &Answer),
    is_exact: bool,
) {
    let cold =
        server.answer_with(prompt, json!({"cache_salt": format!("cold {}", prompt.len())})).await;
    assert_eq!(cold.hits, [0; 4]);
    let entries = |answer: &Answer| -> Vec<(String, Value)> {
        let steps = answer.tokens.as_array().unwrap().iter();
        steps.flat_map(|step| step.as_object().unwrap().clone()).collect()
    };
    for ((token, found), (expected_token, expected)) in
        entries(found).into_iter().zip(entries(&cold))
    {
        let difference = (found.as_f64().unwrap() - expected.as_f64().unwrap()).abs();
        assert!(difference < if is_exact { 1e-4 } else { 0.02 }, "{name}: {found} for {expected}");
        // A GPU rounds by the size of its batch, which may turn a near tie.
        if token != expected_token {
            return assert!(!is_exact, "{name}");
        }
    }
}

/// Sends a conversation's second turn, of which the first 330 tokens were its first.
async fn assert_returns_from(name: &str, server: &Client, tier: usize) {
    let found = server.answer(&prompt(0, 400)).await;
    let mut hits = [0; 4];
    hits[tier] = KEPT;
    assert_eq!(found.hits, hits, "{name}");
    assert_as_if_cold(name, server, &prompt(0, 400), &found).await;
    server.until_settled().await;
}

/// Fills the device with other conversations.
async fn push_out(server: &Client) {
    for seed in 1..4 {
        server.answer(&prompt(seed, 505)).await;
    }
    server.until_settled().await;
}

#[tokio::test]
async fn a_conversation_returns_from_the_host() {
    for name in FAMILIES {
        for flags in ["", "--kv-write back", "--kv-cache-dtype fp8"] {
            let server = serve(name, &format!("--kv-device 512tok --kv-host 64MiB {flags}"));
            server.answer(&prompt(0, 330)).await;
            push_out(&server).await;
            assert_returns_from(name, &server, 1).await;
        }
    }
}

#[tokio::test]
async fn a_conversation_returns_from_the_disk_after_a_restart() {
    for name in FAMILIES {
        let folder = tempfile::tempdir().unwrap();
        let first = serve(name, &disk(folder.path()));
        first.answer(&prompt(0, 330)).await;
        first.until_settled().await;
        drop(first);
        assert_returns_from(name, &serve(name, &disk(folder.path())), 3).await;
    }
}

#[tokio::test]
async fn a_conversation_returns_from_a_lender_and_is_prefetched() {
    for name in FAMILIES {
        let lender = serve(name, "--kv-device 65MiB --kv-remote 64MiB");
        let server = serve(name, &format!("--kv-device 512tok --kv-peer {}", lender.url));
        let has_room = async || server.metric("terrace_kv_blocks remote").await > 0.0;
        crate::client::until("the peer lends", has_room).await;
        server.answer(&prompt(0, 330)).await;
        push_out(&server).await;
        assert_returns_from(name, &server, 2).await;

        assert_eq!(server.kv("lookup", &prompt(1, 510)).await, [0, 0, 496, 0], "{name}");
        assert_eq!(server.kv("prefetch", &prompt(1, 510)).await, [496, 0, 0, 0], "{name}");
    }
}

#[tokio::test]
async fn a_conversation_moves_on_to_a_server_whose_peer_has_it() {
    for name in FAMILIES {
        let peer = serve(name, "--kv-device 512tok --kv-host 64MiB");
        peer.answer(&prompt(0, 330)).await;
        push_out(&peer).await;
        assert_returns_from(name, &serve(name, &format!("--kv-peer {}", peer.url)), 2).await;
    }
}

#[tokio::test]
async fn a_damaged_checkpoint_or_tail_costs_a_recompute() {
    for name in FAMILIES {
        let folder = tempfile::tempdir().unwrap();
        let server = serve(name, &disk(folder.path()));
        server.answer_with(&prompt(0, 330), json!({"max_tokens": 1})).await;
        server.until_settled().await;
        drop(server);
        // The last slot has the last block of the resume set.
        let file = crate::tiers::pool_file(folder.path());
        let mut bytes = std::fs::read(&file).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        std::fs::write(file, bytes).unwrap();

        let server = serve(name, &disk(folder.path()));
        let found = server.answer(&prompt(0, 400)).await;
        assert_eq!(server.metric("terrace_kv_transfer_failures_total disk").await, 1.0, "{name}");
        assert!(found.hits.iter().sum::<u64>() < KEPT, "{name}");
        assert_as_if_cold(name, &server, &prompt(0, 400), &found).await;
    }
}

#[tokio::test]
async fn the_next_turn_resumes_within_the_answer() {
    // A GPU rounds a decode and a prefill differently. In steps of one token the two are the same.
    let flags = if is_cpu() { "" } else { "--max-num-batched-tokens 1" };
    for name in FAMILIES {
        let (server, first) = (serve(name, flags), prompt(0, 330));
        server.answer_with(&first, json!({"max_tokens": 60, "logit_bias": {"65": 100}})).await;
        let second = [first, vec![65; 60], prompt(1, 20)].concat();
        let found = server.answer(&second).await;
        assert_eq!(found.hits, [384, 0, 0, 0], "{name}");
        assert_near_cold(name, &server, (&second, &found), true).await;
    }
}

#[tokio::test]
async fn a_conversation_passes_between_pools() {
    for name in FAMILIES {
        for mode in ["pull", "push", "layerwise"] {
            let pools = format!("--prefill-workers 1 --decode-workers 1 --kv-transfer {mode}");
            let (server, mut moved) = (serve(name, &pools), 0.0);
            for (len, cached) in [(330, 0), (400, KEPT)] {
                let found = server.answer(&prompt(0, len)).await;
                assert_eq!(found.hits, [cached, 0, 0, 0], "{name} {mode}");
                let before = std::mem::replace(
                    &mut moved,
                    server.metric("terrace_kv_handoff_blocks_total").await,
                );
                assert!(moved > before, "{name} {mode}");
                assert_as_if_cold(name, &serve(name, ""), &prompt(0, len), &found).await;
            }
        }
    }
}

#[tokio::test]
async fn a_conversation_passes_between_processes() {
    assert_passes_between_processes("tcp").await;
}

#[tokio::test]
async fn a_conversation_passes_between_processes_over_nixl() {
    if has_nixl() {
        assert_passes_between_processes("nixl").await;
    }
}

async fn assert_passes_between_processes(connector: &str) {
    for name in FAMILIES {
        let prefiller = serve(name, &format!("--kv-connector {connector} --role prefill"));
        let flags = format!("--kv-connector {connector} --role decode --kv-peer {}", prefiller.url);
        let decoder = serve(name, &flags);
        let mut moved = 0.0;
        for len in [330, 400] {
            let params = prefill(&prefiller, &prompt(0, len)).await;
            let found = decoder.answer_with(&prompt(0, len), params).await;
            let before = std::mem::replace(
                &mut moved,
                decoder.metric("terrace_kv_handoff_blocks_total").await,
            );
            assert!(moved > before, "{name}");
            assert_as_if_cold(name, &decoder, &prompt(0, len), &found).await;
        }
        assert_eq!(decoder.metric("terrace_kv_transfer_failures_total").await, 0.0);
        let bytes = decoder.metric("terrace_kv_moved_bytes_total handoff").await;
        assert_eq!(read_bytes(&decoder).await, if connector == "nixl" { bytes } else { 0.0 });
        assert_eq!(prefiller.metric("terrace_kv_hit_tokens_total").await, KEPT as f64);
        prefiller.until_settled().await;
    }
}

#[test]
fn the_cost_of_an_fp8_cache_can_be_evaluated() {
    for name in ["qwen3_5", "gemma4", "gpt_oss-bf16"] {
        let flags = "--load-format dummy --backend cpu --text LICENSE --window 100 --windows 1";
        let command = format!("eval {} {flags} --kv-cache-dtype fp8", fixture(name).display());
        let kl = crate::quality::report(&command)["kl"].as_f64().unwrap();
        assert!(0.0 < kl && kl < 0.1, "{name}: {kl}");
    }
}

#[tokio::test]
async fn the_simulator_gets_the_hits_and_moves_the_bytes_of_the_server() {
    let folder = tempfile::tempdir().unwrap();
    // Three conversations take turns after one system prompt, each growing by two blocks of 64.
    let turn = |(turn, owner): (u64, u64)| {
        let own = (0..2 * turn + 1).map(|block| 100 * owner + block);
        let ids: Vec<_> = [1, 2].into_iter().chain(own).collect();
        let (input, timestamp) = (64 * ids.len(), 400 * (3 * turn + owner));
        json!({"timestamp": timestamp, "input_length": input, "output_length": 40, "hash_ids": ids})
    };
    let turns = (0..3).flat_map(|index| (1..4).map(move |owner| turn((index, owner))));
    // A simulation ends with its last request, so that one has nothing to store.
    let last = json!({"timestamp": 9000, "input_length": 4, "output_length": 9, "hash_ids": [9]});
    let (turns, trace) = (turns.chain([last]), folder.path().join("trace.jsonl"));
    std::fs::write(&trace, turns.map(|row| format!("{row}\n")).collect::<String>()).unwrap();
    let load = format!("{} --trace-block-size 64 --concurrency 1 --json", trace.display());

    for name in FAMILIES {
        // With a window in every layer, a far smaller pool would hold all three conversations.
        let sizes =
            format!("--kv-device {}tok --kv-host 64MiB", if name == "mistral" { 128 } else { 512 });
        let report = |command: String| -> Value {
            let output = terrace(&command).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            serde_json::from_slice(&output.stdout).unwrap()
        };
        let server = serve(name, &sizes);
        let real = report(format!("replay {load} --url {}", server.url));
        server.until_settled().await;
        let simulated = report(format!(
            "simulate {load} --model {} --hardware h100 --kv-load always --max-num-batched-tokens 96 {sizes}",
            fixture(name).display()
        ));
        assert_eq!(real["cached_tokens"], simulated["cached_tokens"], "{name}");
        assert!(real["hit_tokens"]["host"].as_u64() > Some(0), "{name}: {real}");
        let per_token = simulated["deployment"]["pools"][0]["kv_bytes_per_token"].as_f64().unwrap();
        // When a copy ends decides which few blocks are still on the device.
        for (direction, tokens, slack) in
            [("store", "stored_tokens", 0.0), ("load", "loaded_tokens", 0.1)]
        {
            let moved =
                server.metric(&format!("terrace_kv_moved_bytes_total host {direction}")).await;
            let tokens = simulated["tiers"]["host"][tokens].as_f64().unwrap();
            assert!(
                (tokens * per_token - moved).abs() <= slack * moved,
                "{name} {direction}: {moved}, {tokens}"
            );
        }
    }
}
