//! Several workers in one process.

use crate::client::prompt;
use crate::process::{Served, assert_same};
use crate::tiers::converse;

#[tokio::test]
async fn every_handoff_mode_gives_the_answers_of_one_worker() {
    let plain = Served::dummy("");
    for mode in ["pull", "push", "layerwise"] {
        let server = Served::dummy(&format!(
            "--prefill-workers 2 --decode-workers 2 --kv-transfer {mode} --kv-device 1000tok \
             --kv-host 8192tok --max-num-batched-tokens 100"
        ));
        assert!(converse(&server, &plain).await[1] > 0);
        assert!(server.metric("terrace_kv_handoff_blocks_total").await >= 32.0 * 9.0, "{mode}");
        assert_eq!(server.metric("terrace_kv_transfer_failures_total").await, 0.0);
    }
}

#[tokio::test]
async fn a_handoff_moves_what_is_lacking_and_a_short_prompt_has_none() {
    let server = Served::dummy("--prefill-workers 1 --decode-workers 1 --kv-transfer layerwise");
    for (len, moved, cached) in [(165, 10, 0), (165, 10, 160), (200, 10, 160), (330, 18, 160)] {
        assert_eq!(server.answer(&prompt(0, len)).await.hits, [cached, 0, 0, 0]);
        assert_eq!(server.metric("terrace_kv_handoff_blocks_total").await, f64::from(moved));
    }
}

#[tokio::test]
async fn workers_share_the_memory_that_they_lend() {
    let server = Served::dummy("--workers 2 --kv-remote 1024tok --routing round-robin");
    let first = server.answer(&prompt(0, 165)).await;
    server.until_settled().await;
    let second = server.answer(&prompt(0, 165)).await;
    assert_same(&second.tokens, &first.tokens);
    assert_eq!(second.hits, [0, 0, 160, 0]);
    assert_eq!(server.metric("terrace_kv_blocks device").await, 2.0 * (512.0 - 64.0));
}
