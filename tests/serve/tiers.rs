//! Real bytes leave the device and come back.

use std::path::{Path, PathBuf};
use std::process::Command;

use futures::future::join_all;
use serde_json::json;

use crate::client::{Answer, prompt, tiers};
use crate::process::{Served, assert_same, shape};

fn disk(folder: &Path) -> String {
    format!("--kv-disk 64MiB --kv-disk-dir {}", folder.display())
}

pub(crate) fn pool_file(folder: &Path) -> PathBuf {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let pools: Vec<_> = paths.filter(|path| path.extension() == Some("kv".as_ref())).collect();
    assert_eq!(pools.len(), 1);
    pools[0].clone()
}

/// A server with the flags of one lower tier, and the lender that it may need.
async fn with_tier(tier: usize, folder: &Path, flags: &str) -> (Served, Option<Served>) {
    let dtype = if flags.contains("fp8") { "--kv-cache-dtype fp8" } else { "" };
    let lender = (tier == 2)
        .then(|| Served::dummy(&format!("--kv-device 17000tok --kv-remote 16384tok {dtype}")));
    let tier = match &lender {
        Some(lender) => format!("--kv-peer {}", lender.url),
        None if tier == 1 => "--kv-host 16384tok".into(),
        None => disk(folder),
    };
    let server = Served::dummy(&format!("{tier} {flags}"));
    if lender.is_some() {
        server.until_metric("terrace_kv_blocks remote", 1024.0).await;
    }
    (server, lender)
}

/// Has 32 clients hold conversations of three turns, 10,000 tokens in all, and compares every
/// answer with `plain`'s, which never hits its cache. Returns the hits.
pub(crate) async fn converse(server: &Served, plain: &Served) -> [u64; 4] {
    let client = async |seed: u64| {
        let mut hits = [0; 4];
        for len in [150, 230, 310] {
            let prompt = prompt(seed, len);
            let Answer { tokens, hits: more } = server.answer(&prompt).await;
            let expected = plain
                .answer_with(&prompt, json!({"cache_salt": format!("{}{len}", server.url)}))
                .await;
            assert_eq!(expected.hits, [0; 4]);
            assert_same(&tokens, &expected.tokens);
            hits = std::array::from_fn(|tier| hits[tier] + more[tier]);
        }
        hits
    };
    let all = join_all((0..32).map(client)).await;
    server.until_settled().await;
    std::array::from_fn(|tier| all.iter().map(|hits| hits[tier]).sum())
}

#[tokio::test]
async fn with_a_tenth_of_the_working_set_on_the_device_every_tier_gives_the_same_answers() {
    let plain = Served::dummy("");
    let policies = ["--prefetch none", "--kv-write back --kv-eviction lru", "--prefetch next-turn"];
    for (tier, policy) in (1..4).flat_map(|tier| policies.map(|policy| (tier, policy))) {
        let folder = tempfile::tempdir().unwrap();
        let (server, _lender) =
            with_tier(tier, folder.path(), &format!("--kv-device 1000tok {policy}")).await;
        let hits = converse(&server, &plain).await;
        assert_eq!(hits.iter().sum::<u64>(), 32 * (144 + 224), "tier {tier} {policy}: {hits:?}");
        assert!(hits[tier] > 0, "tier {tier} {policy}: {hits:?}");
        assert_eq!(server.metric("terrace_kv_transfer_failures_total").await, 0.0);
    }
}

#[tokio::test]
async fn hints_move_a_prompt_to_each_tier_and_back_bit_for_bit() {
    for (tier, (dtype, bytes)) in
        (1..4).flat_map(|tier| [("auto", 1024.0), ("fp8", 512.0)].map(|d| (tier, d)))
    {
        let (folder, prompt) = (tempfile::tempdir().unwrap(), prompt(0, 1605));
        let (server, _lender) =
            with_tier(tier, folder.path(), &format!("--kv-cache-dtype {dtype}")).await;
        let mut below = [0; 4];
        below[tier] = 1600;
        server.answer(&prompt).await;
        let on_device = server.answer(&prompt).await;
        assert_eq!(server.kv("lookup", &prompt).await, [1600, 0, 0, 0]);
        assert_eq!(server.kv("demote", &prompt).await, below);
        // Other contents take the blocks that were freed.
        server.answer(&crate::client::prompt(1, 1605)).await;
        let loaded = server.answer(&prompt).await;
        assert_eq!((&loaded.tokens, loaded.hits), (&on_device.tokens, below));

        server.kv("demote", &prompt).await;
        assert_eq!(server.kv("prefetch", &prompt).await, [1600, 0, 0, 0]);
        let prefetched = server.answer(&prompt).await;
        assert_eq!((prefetched.tokens, prefetched.hits), (on_device.tokens, on_device.hits));
        let name = ["host", "remote", "disk"][tier - 1];
        let metric = async |query: &str| server.metric(&format!("terrace_kv_{query} {name}")).await;
        assert_eq!(metric("moved_bytes_total load").await, 2.0 * 1600.0 * bytes);
        assert_eq!(metric("hit_tokens_total").await, 1600.0);
        assert_eq!(metric("prefetched_blocks_total used").await, 200.0);
        assert!(metric("transfer_microseconds_total").await > 0.0);
    }
}

#[tokio::test]
async fn a_hold_keeps_a_chat_on_the_device_and_a_salt_keeps_it_apart() {
    let server = Served::dummy("--kv-device 512tok --kv-host 4096tok");
    let messages = json!([{"role": "user", "content": "x".repeat(150)}]);
    let chat = json!({"messages": messages, "cache_salt": "a", "max_tokens": 1, "ttl_s": 600, "wait": true});
    server.post("/v1/chat/completions", chat.clone()).await;
    assert_eq!(server.post("/v1/kv/prefetch", chat.clone()).await["held_tokens"], 160);
    for seed in 0..4 {
        server.answer(&prompt(seed, 300)).await;
    }
    let found = server.post("/v1/kv/lookup", chat.clone()).await;
    assert_eq!((&found["tokens"], tiers(&found["cached"])), (&json!(167), [160, 0, 0, 0]));
    assert_eq!(
        tiers(&server.post("/v1/kv/lookup", json!({"messages": messages})).await["cached"]),
        [0; 4]
    );
    assert_eq!(tiers(&server.post("/v1/kv/demote", chat).await["cached"]), [0, 160, 0, 0]);
    server.until_settled().await;
}

#[tokio::test]
async fn the_disk_outlives_a_kill_and_serves_only_the_same_model_and_formats() {
    let (folder, prompt) = (tempfile::tempdir().unwrap(), prompt(0, 165));
    let first = Served::dummy(&disk(folder.path()));
    let expected = first.answer(&prompt).await.tokens;
    first.until_settled().await;
    drop(first);

    for other in ["--quant fp8", "--kv-cache-dtype fp8", "--block-size 32"] {
        let server = Served::dummy(&format!("{} {other}", disk(folder.path())));
        assert_eq!(server.answer(&prompt).await.hits, [0; 4], "{other}");
    }
    let other_model = shape(json!({"rope_theta": 5000}));
    let server = Served::new(&Served::dummy_flags(other_model.path(), &disk(folder.path())));
    assert_eq!(server.answer(&prompt).await.hits, [0; 4]);

    let found = Served::dummy(&disk(folder.path())).answer(&prompt).await;
    assert_same(&found.tokens, &expected);
    assert_eq!(found.hits, [0, 0, 0, 160]);
}

#[tokio::test]
async fn a_corrupt_or_shortened_file_costs_a_recompute_and_is_written_again() {
    let damages: [fn(&mut Vec<u8>); 2] = [|file| file[60_000] ^= 1, |file| file.truncate(60_000)];
    for damage in damages {
        let (folder, prompt) = (tempfile::tempdir().unwrap(), prompt(0, 165));
        let server = Served::dummy(&disk(folder.path()));
        let expected = server.answer(&prompt).await.tokens;
        server.kv("demote", &prompt).await;
        let mut bytes = std::fs::read(pool_file(folder.path())).unwrap();
        damage(&mut bytes);
        std::fs::write(pool_file(folder.path()), bytes).unwrap();
        for hits in [48, 160] {
            let found = server.answer(&prompt).await;
            assert_same(&found.tokens, &expected);
            assert_eq!(found.hits, [0, 0, 0, hits]);
            server.kv("demote", &prompt).await;
        }
        server.until_settled().await;
    }
}

#[cfg(unix)]
#[tokio::test]
async fn a_full_disk_loses_only_the_blocks_that_it_cannot_take() {
    let (folder, model, prompt) = (tempfile::tempdir().unwrap(), shape(json!({})), prompt(0, 165));
    let mut command = Command::new("bash");
    let flags = Served::dummy_flags(model.path(), &disk(folder.path()));
    // A limit on the size of files, in KiB, stands in for the end of the disk.
    let script = format!("ulimit -f 60; exec \"$0\" serve --port 0 {flags}");
    command.args(["-c", &script, env!("CARGO_BIN_EXE_terrace")]);
    let server = Served::spawn(command);
    let expected = server.answer(&prompt).await.tokens;
    let found = server.kv("demote", &prompt).await;
    assert_eq!(found.iter().sum::<u64>(), 160, "what was not written stays on the device");
    assert_same(&server.answer(&prompt).await.tokens, &expected);
    server.until_settled().await;
    assert!(server.metric("terrace_kv_transfer_failures_total disk store").await > 0.0);
}

#[tokio::test]
async fn an_automatic_host_pool_follows_a_small_device_pool() {
    let server = Served::dummy("--kv-device 512tok --kv-host auto");
    assert_eq!(server.metric("terrace_kv_blocks host").await, 4.0 * 32.0);
}
