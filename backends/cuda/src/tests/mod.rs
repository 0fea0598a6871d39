//! Tests that need a GPU. Without one they say that they are skipped, unless
//! `TERRACE_REQUIRE_GPU` is set.

mod agreement;
mod compile;
mod deferred;
mod delta_net;
mod fp4_linear;
mod fp8_linear;
mod hybrids;
mod linear;
mod long_contexts;
mod resume;
mod sampling;

use std::io::Write;

use serde_json::{Value, json};
use terrace_spec::{ModelSpec, Purpose};

use crate::Gpu;

/// Writes past the test harness, which hides what a passing test prints.
pub(crate) fn say_skipped(test: &str, why: &str) {
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {why}");
}

fn gpu() -> Option<Gpu> {
    let skip = |why: &crate::Unavailable| {
        assert!(std::env::var_os("TERRACE_REQUIRE_GPU").is_none(), "{why}");
        say_skipped(std::thread::current().name().unwrap_or_default(), &why.to_string());
    };
    Gpu::open(0).inspect_err(skip).ok()
}

/// A small model with none of its widths a power of two.
pub(crate) fn spec_with(changes: Value) -> ModelSpec {
    let mut config = json!({
        "model_type": "llama", "hidden_size": 576, "intermediate_size": 1184, "vocab_size": 5003,
        "num_hidden_layers": 6, "num_attention_heads": 9, "num_key_value_heads": 3,
        "max_position_embeddings": 4096, "tie_word_embeddings": true,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    ModelSpec::from_json(&config.to_string(), Purpose::Serve).unwrap()
}
