//! `--kv-connector nixl` with the real library, over UCX on loopback.
//!
//! `TERRACE_NIXL_DIR` names the folder that its wheel was installed to.

use std::process::Command;

use serde_json::json;

use crate::client::{Client, prompt, until};
use crate::peers::prefill;
use crate::process::{Served, TINY, assert_same, shape, signal, terrace};
use crate::relay::{Fault, Relay};

const BLOCK_BYTES: f64 = 16_384.0;

pub(crate) fn has_nixl() -> bool {
    let has = std::env::var_os("TERRACE_NIXL_DIR").is_some();
    if !has {
        crate::skip("run `pip install --no-deps --target DIR nixl-cu13`, and set TERRACE_NIXL_DIR");
    }
    has
}

pub(crate) async fn read_bytes(server: &Client) -> f64 {
    server.metric("terrace_kv_nixl_read_bytes_total").await
}

/// The small model, with a change to its command.
fn serve_with(flags: &str, change: impl FnOnce(&mut Command) -> &mut Command) -> Served {
    let model = shape(json!({}));
    let flags = Served::dummy_flags(model.path(), flags);
    let mut command = terrace(&format!("serve {flags} --port 0 --kv-connector nixl"));
    change(&mut command);
    Served::spawn(command)
}

fn serve(flags: &str) -> Served {
    serve_with(flags, |command| command)
}

/// Hands a new prompt over, checks the answer, and returns the blocks that NIXL brought.
async fn hand_over(from: &Client, to: &Client, plain: &Client, seed: u64) -> f64 {
    let (prompt, before) = (prompt(seed, 165), read_bytes(to).await);
    let found = to.answer_with(&prompt, prefill(from, &prompt).await).await;
    assert_same(&found.tokens, &plain.answer(&prompt).await.tokens);
    (read_bytes(to).await - before) / BLOCK_BYTES
}

#[test]
fn without_the_library_the_error_says_how_to_install_it() {
    let empty = tempfile::tempdir().unwrap();
    let flags =
        format!("serve {TINY} --port 0 --kv-connector nixl --nixl-dir {}", empty.path().display());
    let output = terrace(&flags).output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1));
    assert!(error.contains("pip install --no-deps --target DIR nixl-cu13"), "{error}");
    assert!(error.contains(empty.path().to_str().unwrap()), "{error}");
}

#[tokio::test]
async fn a_handoff_of_several_buffers_arrives_whole_and_both_servers_end_cleanly() {
    if !has_nixl() {
        return;
    }
    // 32 of its blocks fill a buffer on a CPU.
    let model = shape(json!({"num_key_value_heads": 4, "head_dim": 128}));
    let serve = |flags: &str| Served::new(&Served::dummy_flags(model.path(), flags));
    let (plain, mut first) = (serve(""), serve("--kv-connector nixl --role prefill"));
    let mut second = serve(&format!("--kv-connector nixl --role decode --kv-peer {}", first.url));
    let prompt = prompt(0, 70 * 16 + 5);
    let found = second.answer_with(&prompt, prefill(&first, &prompt).await).await;
    assert_same(&found.tokens, &plain.answer(&prompt).await.tokens);
    assert_eq!(read_bytes(&second).await, 70.0 * 8.0 * BLOCK_BYTES);
    for server in [&mut first, &mut second] {
        server.until_settled().await;
        server.terminate();
        assert_eq!(server.exit_code().await, Some(0));
    }
}

#[tokio::test]
async fn a_prefix_comes_from_any_tier_of_a_peer() {
    if !has_nixl() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let disk = format!("--kv-disk 64MiB --kv-disk-dir {}", folder.path().display());
    let expected = Served::dummy("").answer(&prompt(0, 400)).await.tokens;
    for (tier, flags) in [(0, ""), (1, "--kv-host 4096tok"), (3, &disk)] {
        let peer = serve(flags);
        let server = serve(&format!("--kv-peer {}", peer.url));
        server.until_logged("blocks move over NIXL").await;
        peer.answer(&prompt(0, 325)).await;
        if tier > 0 {
            assert_eq!(peer.kv("demote", &prompt(0, 325)).await[tier], 320);
        }
        let found = server.answer(&prompt(0, 400)).await;
        assert_eq!((found.hits, read_bytes(&server).await), ([0, 0, 320, 0], 20.0 * BLOCK_BYTES));
        assert_same(&found.tokens, &expected);
        peer.until_settled().await;
    }
}

#[tokio::test]
async fn lent_memory_is_filled_and_read_back() {
    if !has_nixl() {
        return;
    }
    let lender = serve("--kv-remote 1024tok");
    let (server, prompt) = (serve(&format!("--kv-peer {}", lender.url)), prompt(0, 165));
    server.until_metric("terrace_kv_blocks remote", 64.0).await;
    let expected = server.answer(&prompt).await.tokens;
    assert_eq!(server.kv("demote", &prompt).await, [0, 0, 160, 0]);
    let found = server.answer(&prompt).await;
    assert_same(&found.tokens, &expected);
    assert_eq!(found.hits, [0, 0, 160, 0]);
    assert_eq!([read_bytes(&lender).await, read_bytes(&server).await], [10.0 * BLOCK_BYTES; 2]);
}

#[tokio::test]
async fn if_one_side_has_no_nixl_blocks_move_over_tcp_and_the_log_says_so() {
    if !has_nixl() {
        return;
    }
    let plain = Served::dummy("");
    for (from, to, who) in [("tcp", "nixl", "it"), ("nixl", "tcp", "this server")] {
        let first = Served::dummy(&format!("--kv-connector {from} --role prefill"));
        let second = Served::dummy(&format!("--kv-connector {to} --kv-peer {}", first.url));
        second.until_logged(&format!("over TCP, as {who} has no --kv-connector nixl")).await;
        assert_eq!(hand_over(&first, &second, &plain, 0).await, 0.0);
        assert_eq!(second.metric("terrace_kv_handoff_blocks_total").await, 10.0);
    }
}

#[tokio::test]
async fn other_bytes_or_an_unconfirmed_read_never_reach_the_pool() {
    if !has_nixl() {
        return;
    }
    let (plain, first) = (Served::dummy(""), serve("--role prefill"));
    let relay = Relay::to(&first).await;
    let second = serve(&format!("--role decode --kv-peer {}", relay.url));
    second.until_logged("blocks move over NIXL").await;
    let faults = [
        (Fault::None, 10.0),
        (Fault::Misdirect(4), 0.0),
        (Fault::Misdirect(u64::MAX), 0.0),
        (Fault::Unconfirmed, 0.0),
        (Fault::Rename, 0.0),
        (Fault::None, 10.0),
        (Fault::Misdirect(1 << 40), 0.0),
    ];
    for (seed, (fault, blocks)) in (0..).zip(faults) {
        relay.set(fault);
        assert_eq!(hand_over(&first, &second, &plain, seed).await, blocks, "{fault:?}");
    }
    second.until_logged("fails its checksum").await;

    // NIXL itself refused the last, so TCP takes over for a while.
    second.until_logged("over TCP, as a read over NIXL has failed").await;
    let before = second.metric("terrace_kv_handoff_blocks_total").await;
    assert_eq!(hand_over(&first, &second, &plain, 10).await, 0.0);
    assert_eq!(second.metric("terrace_kv_handoff_blocks_total").await, before + 10.0);
    second.until_settled().await;
    first.until_settled().await;
}

#[tokio::test]
async fn a_read_that_ends_after_its_timeout_spoils_nothing_and_nixl_is_tried_again() {
    if !has_nixl() {
        return;
    }
    // Unlike shared memory, UCX's TCP needs the other process to run.
    let serve = |flags: &str| serve_with(flags, |command| command.env("UCX_TLS", "tcp,cuda_copy"));
    let (plain, frozen, other) =
        (Served::dummy(""), serve("--role prefill"), serve("--role prefill"));
    let relay = Relay::to(&frozen).await;
    let server = serve(&format!("--kv-peer {} --kv-peer {}", relay.url, other.url));
    until("both are up", async || server.log().matches("blocks move over NIXL").count() == 2).await;

    relay.set(Fault::Freeze(frozen.id()));
    assert_eq!(hand_over(&frozen, &server, &plain, 0).await, 0.0);
    server.until_logged("a read over NIXL did not finish").await;
    assert_eq!(hand_over(&other, &server, &plain, 1).await, 10.0);

    relay.set(Fault::None);
    signal(frozen.id(), libc::SIGCONT);
    until("NIXL is back", async || server.log().matches("blocks move over NIXL").count() > 2).await;
    assert_eq!(hand_over(&frozen, &server, &plain, 2).await, 10.0);
    for seed in 0..3 {
        let found = server.answer(&prompt(seed, 165)).await;
        assert_eq!(found.hits, [160, 0, 0, 0]);
        assert_same(&found.tokens, &plain.answer(&prompt(seed, 165)).await.tokens);
    }
    server.until_settled().await;
}

#[tokio::test]
async fn a_peer_that_dies_during_a_read_costs_a_recompute_and_its_successor_is_used() {
    if !has_nixl() {
        return;
    }
    let serve = |flags: &str| serve_with(flags, |command| command.env("UCX_TLS", "tcp,cuda_copy"));
    let (plain, first) = (Served::dummy(""), serve("--role prefill"));
    let relay = Relay::to(&first).await;
    let server = serve(&format!("--role decode --kv-peer {}", relay.url));
    server.until_logged("blocks move over NIXL").await;
    let (prompt, port) = (prompt(0, 165), first.url.rsplit(':').next().unwrap().to_owned());
    let params = prefill(&first, &prompt).await;
    relay.set(Fault::Freeze(first.id()));
    let (found, ()) = tokio::join!(server.answer_with(&prompt, params), async {
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        drop(first);
    });
    assert_same(&found.tokens, &plain.answer(&prompt).await.tokens);
    assert_eq!(read_bytes(&server).await, 0.0);

    relay.set(Fault::None);
    let successor = Served::dummy(&format!("--kv-connector nixl --role prefill --port {port}"));
    until("it is up", async || server.log().matches("blocks move over NIXL").count() > 1).await;
    assert_eq!(hand_over(&successor, &server, &plain, 1).await, 10.0);
    server.until_settled().await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn without_a_secret_ucx_listens_only_on_loopback() {
    if !has_nixl() {
        return;
    }
    let server = serve_with("", |command| command.env_remove("UCX_NET_DEVICES"));
    let files = std::fs::read_dir(format!("/proc/{}/fd", server.id())).unwrap();
    let files: Vec<_> =
        files.filter_map(|file| std::fs::read_link(file.ok()?.path()).ok()).collect();
    let table = |name| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default();
    let table = table("tcp") + &table("tcp6");
    let listeners = table.lines().filter_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let is_its = files.contains(&format!("socket:[{}]", fields[9]).into());
        (is_its && fields[3] == "0A").then(|| fields[1].split(':').next())?
    });
    // The server's own port, and UCX's.
    assert_eq!(listeners.collect::<Vec<_>>(), ["0100007F"; 2]);
}
