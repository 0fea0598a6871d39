//! Branches, tags and commits.

use std::fs;

use serde_json::Value;

use super::hub::{COMMIT, Fault, Files, MODEL, tiny};
use super::user::{User, fails, succeeds};
use super::{ALWAYS, AT_ONCE, SHARD};
use crate::process::{Served, TINY};

const OTHER: &str = "2222222222222222222222222222222222222222";

/// The model with other weights in one shard.
fn retrained() -> Files {
    let mut files = tiny();
    let shard = files.get_mut(SHARD).unwrap();
    let end = shard.len();
    shard[end - 20_000..].fill(0);
    files
}

fn perplexity(command: std::process::Command) -> f64 {
    serde_json::from_str::<Value>(&succeeds(command)[0]).unwrap()["perplexity"].as_f64().unwrap()
}

#[test]
fn a_branch_a_tag_or_a_commit_gives_its_own_weights_with_or_without_the_hub() {
    let user = User::new();
    user.hub.publish("v1.0", OTHER, retrained());
    user.hub.publish("refs/pr/7", OTHER, retrained());
    let (main, other) = (perplexity(user.eval("")), perplexity(user.eval("--revision v1.0")));
    assert_ne!(main, other);
    assert_eq!(user.hub.downloads().len(), tiny().len() + 1, "the revisions share their blobs");
    for (revision, expected) in [("refs/pr/7", other), (OTHER, other), (COMMIT, main)] {
        let flag = format!("--revision {revision}");
        assert_eq!(perplexity(user.eval(&flag)), expected);
        assert_eq!(perplexity(user.offline(&flag)), expected);
    }
    assert_eq!(fs::read_to_string(user.path("refs/refs/pr/7")).unwrap(), OTHER);
    assert!(!user.path("refs").join(OTHER).exists());
    assert_eq!(perplexity(user.offline("")), main);

    fails(user.eval("--revision nope"), &["no branch, tag or commit `nope`"]);
    fails(user.eval("--revision ../../x"), &["not the name of a branch"]);
    fails(user.command(&format!("bench {TINY} --revision v1.0")), &["needs a hub id"]);
}

#[test]
fn every_command_that_takes_a_model_takes_a_revision() {
    let load = "--hardware h100 --isl 8 --osl 2 --requests 2 --rate 1";
    let small = "--backend cpu --threads 1 --kv-device 1024tok --max-num-seqs 2 --max-num-batched-tokens 32";
    // There is no main branch to fall back on.
    let without_main = || {
        let user = User::new();
        user.hub.state().refs.clear();
        user.hub.publish("v1.0", COMMIT, tiny());
        user
    };
    let user = without_main();
    let home = user.home.path().display();
    fs::write(
        user.home.path().join("t.jsonl"),
        r#"{"timestamp":0,"input_length":8,"output_length":2}"#,
    )
    .unwrap();
    for command in [
        format!("bench {MODEL} --revision v1.0 {small} --prompt 4 --gen 1 --repeat 1"),
        format!("calibrate --measure {MODEL} --revision v1.0 {small} --output {home}"),
        format!("simulate --model {MODEL} --revision v1.0 {load}"),
        format!("compare --model {MODEL} {load} --vary revision=v1.0,{COMMIT}"),
        format!("plan --model {MODEL} --revision v1.0 {load} --ttft-ms 1000 --simulations 2"),
        format!("quantize {MODEL} --revision v1.0 --quant fp8 --output {home}/fp8"),
        format!("trace stats {home}/t.jsonl --time-unit ms --tokenizer {MODEL}@v1.0"),
    ] {
        succeeds(user.command(&command));
    }
    let eval = format!("eval {home}/fp8 --text LICENSE --window 16 --windows 1 --backend cpu");
    assert!(succeeds(user.command(&eval))[1].contains("the reference is org/tiny@v1.0"));
    for backend in [small, "--backend timing --hardware h100"] {
        let user = without_main();
        Served::spawn(user.command(&format!("serve {MODEL} --revision v1.0 --port 0 {backend}")));
    }
}

#[test]
fn the_cached_commit_stays_in_use_until_a_new_one_is_whole() {
    let user = User::with_model();
    let old = perplexity(user.offline(""));
    user.hub.publish("main", OTHER, retrained());
    let load = "--hardware h100 --isl 8 --osl 2 --requests 2 --rate 1";
    succeeds(user.command(&format!("simulate --model {MODEL} {load}")));
    user.hub.fail("GET", SHARD, Fault::Status(500, AT_ONCE), ALWAYS);
    assert_eq!([perplexity(user.eval("")), perplexity(user.offline(""))], [old; 2]);

    user.hub.reset();
    let new = perplexity(user.eval(""));
    assert!(new != old && perplexity(user.offline("")) == new);
}
