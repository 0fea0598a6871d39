//! The server as its clients and operators meet it: over HTTP, and from the command line.

mod access;
mod agents;
mod checkpoints;
mod client;
mod dialects;
mod downloads;
mod draining;
mod fairness;
mod families;
mod fleet;
mod formats;
mod fp8_cache;
mod gpu_choice;
mod guarding;
mod hybrid;
mod kv_events;
mod leaving;
mod limits;
mod nixl;
mod peers;
mod pools;
mod process;
mod quality;
mod quantizing;
mod reference;
mod refusals;
mod relay;
mod released;
mod render;
mod sampling;
mod schemas;
mod scripted;
mod settings;
mod speculation;
mod stalling;
mod starting;
mod steering;
mod structured;
mod text;
mod tiers;
mod tolerance;
mod tools;
mod vllm;

use std::io::Write;

/// Says that a test cannot run here, which in CI is a failure.
fn skip(why: impl std::fmt::Display) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{why}");
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    // This writes past the test harness, which hides what a passing test prints.
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {why}");
}

/// The folder of SmolLM2-135M-Instruct, which is downloaded once.
async fn smol() -> Option<String> {
    let parts = terrace_hub::Parts { tokenizer: true, weights: true };
    let folder = terrace_hub::locate("HuggingFaceTB/SmolLM2-135M-Instruct", parts).await;
    folder.map(|folder| folder.display().to_string()).map_err(skip).ok()
}
