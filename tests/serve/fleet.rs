//! Replicas that use each other's caches, through a folder or as peers.

use std::path::Path;

use crate::client::{Client, prompt, until};
use crate::process::{Served, assert_same};
use crate::tiers::pool_file;

fn on_disk(folder: &Path, size: &str) -> Served {
    Served::dummy(&format!("--kv-disk {size} --kv-disk-dir {}", folder.display()))
}

async fn until_on_disk(server: &Client, prompt: &[u64], tokens: u64) {
    until("the other's blocks are seen", async || server.kv("lookup", prompt).await[3] == tokens)
        .await;
}

#[tokio::test]
async fn two_servers_use_each_others_blocks_on_disk_under_one_limit_and_outlive_each_other() {
    let folder = tempfile::tempdir().unwrap();
    let servers = [(); 2].map(|()| on_disk(folder.path(), "640tok"));
    for seed in 0..12 {
        let (writer, reader) = (&servers[seed as usize % 2], &servers[1 - seed as usize % 2]);
        let expected = writer.answer(&prompt(seed, 165)).await.tokens;
        until_on_disk(reader, &prompt(seed, 165), 160).await;
        let found = reader.answer(&prompt(seed, 165)).await;
        assert_eq!(found.hits, [0, 0, 0, 160]);
        assert_same(&found.tokens, &expected);
    }
    assert_eq!(pool_file(folder.path()).metadata().unwrap().len(), 64 + 40 * (64 + 16 * 1024));

    // One is killed while it writes.
    let [killed, survivor] = servers;
    killed.answer(&prompt(20, 600)).await;
    drop(killed);
    let expected = survivor.answer(&prompt(21, 325)).await.tokens;
    survivor.until_settled().await;
    let found = on_disk(folder.path(), "640tok").answer(&prompt(21, 325)).await;
    assert_eq!(found.hits, [0, 0, 0, 320]);
    assert_same(&found.tokens, &expected);
}

#[tokio::test]
async fn a_prefix_comes_from_any_tier_of_a_peer_as_a_remote_hit() {
    let folder = tempfile::tempdir().unwrap();
    let disk = format!("--kv-disk 64MiB --kv-disk-dir {}", folder.path().display());
    let plain = Served::dummy("");
    for (tier, flags) in [(0, ""), (1, "--kv-host 4096tok"), (3, &disk)] {
        let (empty, peer) = (Served::dummy(""), Served::dummy(flags));
        let server = Served::dummy(&format!("--kv-peer {} --kv-peer {}", empty.url, peer.url));
        server.answer(&prompt(0, 50)).await;
        peer.answer(&prompt(0, 325)).await;
        if tier > 0 {
            assert_eq!(peer.kv("demote", &prompt(0, 325)).await[tier], 320);
        }
        let found = server.answer(&prompt(0, 400)).await;
        assert_eq!(found.hits, [48, 0, 272, 0], "tier {tier}");
        assert_same(&found.tokens, &plain.answer(&prompt(0, 400)).await.tokens);
        peer.until_settled().await;

        peer.answer(&prompt(1, 325)).await;
        drop(peer);
        assert_eq!(server.answer(&prompt(1, 400)).await.hits, [0; 4]);
    }
}
