//! Operators delete, pin and list what is cached.

use std::path::Path;

use serde_json::{Value, json};

use crate::client::{Client, prompt, tiers, until, with};
use crate::process::{Served, terrace};
use crate::tiers::pool_file;

const NONE: [u64; 4] = [0; 4];

fn tiered(folder: &Path, flags: &str) -> Served {
    let disk = format!("--kv-disk 64MiB --kv-disk-dir {}", folder.display());
    Served::dummy(&format!("--kv-host 4096tok {disk} {flags}"))
}

/// The fields that name a prompt of 10 blocks.
fn named(seed: u64, salt: Option<&str>) -> Value {
    json!({"prompt": prompt(seed, 165), "cache_salt": salt})
}

async fn compute(client: &Client, named: &Value) {
    client.complete(with(named.clone(), json!({"max_tokens": 1}))).await;
}

async fn cached(client: &Client, named: &Value) -> [u64; 4] {
    tiers(&client.post("/v1/kv/lookup", named.clone()).await["cached"])
}

fn cache_command(arguments: &str, folder: &Path) -> Value {
    let command = format!("cache {arguments} --kv-disk-dir {} --json", folder.display());
    serde_json::from_slice(&terrace(&command).output().unwrap().stdout).unwrap()
}

#[tokio::test]
async fn a_deleted_prompt_leaves_every_tier_and_every_server_and_no_byte_on_the_disk() {
    let folder = tempfile::tempdir().unwrap();
    let (server, other) = (tiered(folder.path(), ""), tiered(folder.path(), ""));
    compute(&server, &named(0, None)).await;
    until("it is shared", async || cached(&other, &named(0, None)).await == [0, 0, 0, 160]).await;
    compute(&server, &named(1, None)).await;
    assert_eq!(server.post("/v1/kv/delete", named(0, None)).await["deleted_blocks"], 30);

    let first_ten = 64..64 + 10 * (64 + 16 * 1024);
    assert!(
        std::fs::read(pool_file(folder.path())).unwrap()[first_ten].iter().all(|&byte| byte == 0)
    );
    assert_eq!(cached(&server, &named(0, None)).await, NONE);
    assert_eq!(cached(&server, &named(1, None)).await, [160, 0, 0, 0]);
    until("it is gone", async || cached(&other, &named(0, None)).await == NONE).await;
    for body in [json!({}), json!({"promt": "a"}), json!({"all": true, "cache_salt": "a"})] {
        server.refused(400, "/v1/kv/delete", body).await;
    }
}

#[tokio::test]
async fn a_namespace_is_deleted_after_a_restart_too_and_only_by_its_own_key() {
    let (folder, keys) = (tempfile::tempdir().unwrap(), "--api-key one --api-key two");
    let clients =
        |server: &Served| ["one", "two"].map(|key| server.authorized(&format!("Bearer {key}")));
    let prompts = [named(0, None), named(0, Some("a")), named(1, Some("a")), named(0, Some("b"))];
    let first = tiered(folder.path(), keys);
    for (client, named) in
        clients(&first).iter().flat_map(|it| prompts.iter().map(move |named| (it, named)))
    {
        compute(client, named).await;
    }
    first.until_settled().await;
    drop(first);

    let server = tiered(folder.path(), keys);
    let [one, two] = clients(&server);
    let kept = async |client: &Client| {
        let found = futures::future::join_all(prompts.iter().map(|named| cached(client, named)));
        found.await.into_iter().map(|tiers| tiers != NONE).collect::<Vec<_>>()
    };
    server.refused(401, "/v1/kv/delete", json!({"all": true})).await;
    server.refused(401, "/reset_prefix_cache", json!({})).await;
    assert_eq!(one.post("/v1/kv/delete", json!({"cache_salt": "a"})).await["deleted_blocks"], 20);
    assert_eq!(kept(&one).await, [true, false, false, true]);
    one.post("/v1/kv/delete", json!({"all": true})).await;
    assert_eq!((kept(&one).await, kept(&two).await), (vec![false; 4], vec![true; 4]));
    assert_eq!(cache_command("list", folder.path())["models"][0]["blocks"], 40);
}

#[tokio::test]
async fn a_reset_empties_the_memory_tiers_and_the_disk_only_if_asked() {
    let folder = tempfile::tempdir().unwrap();
    let server = tiered(folder.path(), "");
    compute(&server, &named(0, Some("a"))).await;
    server.until_settled().await;
    for (query, left) in
        [("", [0, 0, 0, 160]), ("?reset_running_requests=true&reset_external=True", NONE)]
    {
        let reset = server.http.post(format!("{}/reset_prefix_cache{query}", server.url)).send();
        assert_eq!(reset.await.unwrap().status(), 200);
        assert_eq!(cached(&server, &named(0, Some("a"))).await, left);
    }
    server.refused(400, "/reset_prefix_cache?reset_external=maybe", json!({})).await;
}

#[tokio::test]
async fn a_pin_outlasts_other_prompts_within_each_keys_quota() {
    let server = Served::dummy("--kv-device 512tok --kv-host 2048tok --api-key one --api-key two");
    let [one, two] = ["one", "two"].map(|key| server.authorized(&format!("Bearer {key}")));
    let for_s = |seed, ttl_s: u32| with(named(seed, None), json!({"ttl_s": ttl_s}));
    for client in [&one, &two] {
        compute(client, &named(0, None)).await;
        assert_eq!(client.post("/v1/kv/pin", for_s(0, 600)).await["pinned_tokens"], 160);
    }
    compute(&one, &named(1, None)).await;
    let refusal = one.refused(429, "/v1/kv/pin", for_s(1, 600)).await;
    assert!(
        refusal["message"].as_str().unwrap().contains("320 tokens, and the quota is 256"),
        "{refusal}"
    );
    one.refused(400, "/v1/kv/pin", named(1, None)).await;

    // A pin is known by its prompt, also when more of that has been cached since.
    let longer = |ttl_s: u32| json!({"prompt": prompt(0, 200), "ttl_s": ttl_s});
    assert_eq!(two.post("/v1/kv/pin", longer(600)).await["pinned_tokens"], 160);
    two.answer(&prompt(0, 200)).await;
    two.post("/v1/kv/pin", longer(0)).await;
    assert_eq!(two.post("/v1/kv/pin", for_s(0, 0)).await["pinned_tokens"], 0);
    for seed in 2..12 {
        one.answer(&prompt(seed, 400)).await;
    }
    assert_eq!(cached(&one, &named(0, None)).await, [0, 160, 0, 0]);
    assert_eq!(cached(&two, &named(0, None)).await, NONE);
    one.post("/v1/kv/delete", named(0, None)).await;
    server.until_settled().await;
}

#[tokio::test]
async fn the_disk_is_listed_and_cleared_by_model_whether_in_use_or_not() {
    let folder = tempfile::tempdir().unwrap();
    let [stopped, running] = ["--quant fp8", ""].map(|flags| tiered(folder.path(), flags));
    for server in [&stopped, &running] {
        compute(server, &named(0, None)).await;
        server.until_settled().await;
    }
    drop(stopped);
    let listed = cache_command("list", folder.path());
    let models = listed["models"].as_array().unwrap();
    assert!(models.iter().all(|it| it["blocks"] == 10 && it["bytes"].as_u64() >= Some(160 << 10)));
    let unused = models.iter().find(|it| it["in_use"] == false).unwrap()["model"].as_str().unwrap();

    assert_eq!(
        cache_command(&format!("clear {unused}"), folder.path())["models"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    assert_eq!(cache_command("list", folder.path())["models"][0]["blocks"], 10);
    let again = terrace(&format!("cache clear {unused} --kv-disk-dir {}", folder.path().display()))
        .output();
    assert!(String::from_utf8_lossy(&again.unwrap().stderr).contains("has no blocks of"));
    cache_command("clear", folder.path());
    running.until_metric("terrace_kv_blocks disk cached", 0.0).await;
    assert_eq!(cache_command("list", folder.path())["models"][0]["blocks"], 0);
}
