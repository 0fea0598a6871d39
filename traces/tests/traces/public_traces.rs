//! The real public traces give their reference figures.

use std::path::{Path, PathBuf};

use serde_json::Value;
use terrace_traces::catalog::PublicTrace;
use terrace_traces::read::{self, ReadOptions, Source};
use terrace_traces::stats::{Reuse, Stats};
use terrace_traces::{Edits, Trace};

use crate::{ideal_hit_ratio, rows};

fn shared() -> Option<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/traces");
    if folder.is_dir() {
        return Some(folder);
    }
    assert_ne!(std::env::var("CI").as_deref(), Ok("true"), "{} is missing", folder.display());
    eprintln!("skipped: {} is absent", folder.display());
    None
}

fn facts(folder: &Path) -> serde_json::Map<String, Value> {
    let facts: Value =
        serde_json::from_slice(&std::fs::read(folder.join("facts.json")).unwrap()).unwrap();
    facts["files"].as_object().unwrap().clone()
}

fn trace(path: &Path) -> Trace {
    read::read(Source::Path(path), &ReadOptions::default(), None).unwrap().0
}

#[track_caller]
fn assert_rounds_to(ours: Option<f64>, fact: &Value, decimals: i32, file: &str) {
    let scale = 10_f64.powi(decimals);
    assert_eq!(ours.map(|ours| (ours * scale).round() / scale), fact.as_f64(), "{file}");
}

#[test]
fn stats_reproduce_every_reference_figure() {
    let Some(folder) = shared() else { return };
    let facts = facts(&folder);
    assert!(facts.len() >= 18);
    for (file, fact) in &facts {
        let path = folder.join(file.replace("/* merged", ""));
        let stats =
            Stats::read(Source::Path(&path), &ReadOptions::default(), Some(1_000_000)).unwrap();
        assert_eq!(stats.requests, fact["requests"], "{file}");
        assert_eq!(stats.duration_s, fact["duration_s"].as_f64(), "{file}");
        for (total, lengths, fact) in [
            (stats.input_tokens, stats.input_length, &fact["input_tokens"]),
            (stats.output_tokens, stats.output_length, &fact["output_tokens"]),
        ] {
            assert_eq!(total, fact["total"], "{file}");
            assert_eq!(lengths.min, fact["min"], "{file}");
            assert_eq!(lengths.max, fact["max"], "{file}");
            assert_rounds_to(Some(lengths.mean), &fact["mean"], 3, file);
        }
        let at_once = stats.arrivals.map(|timing| timing.most_at_once as u64);
        assert_eq!(at_once, fact["max_requests_at_one_timestamp"].as_u64(), "{file}");
        assert_eq!(stats.block_size.map(u64::from), fact["block_size"].as_u64(), "{file}");
        assert_eq!(
            stats.distinct_blocks.map(|n| n as u64),
            fact["distinct_blocks"].as_u64(),
            "{file}"
        );
        assert_rounds_to(stats.ideal_hit_ratio, &fact["infinite"]["token_ratio"], 6, file);

        let Some(caches) = fact["lru"].as_object() else { continue };
        assert_rounds_to(stats.lru_hit_ratio, &caches["1000000"]["token_ratio"], 6, file);
        let reuse = Reuse::of(&trace(&path)).unwrap();
        for (size, cache) in caches {
            let hit_tokens = reuse.lru_hit_ratio(size.parse().unwrap()) * stats.input_tokens as f64;
            assert_eq!(hit_tokens.round() as u64, cache["hit_tokens"], "{file} at {size}");
        }
    }
}

#[test]
fn azure_and_vidur_agree_on_the_same_traffic() {
    let Some(folder) = shared() else { return };
    let azure = trace(&folder.join("azure/AzureLLMInferenceTrace_conv.csv"));
    assert_eq!(rows(&azure), rows(&trace(&folder.join("vidur/splitwise_conv.csv"))));
}

#[test]
fn the_hit_ratio_survives_shrinking_and_scaling() {
    let Some(folder) = shared() else { return };
    for file in ["mooncake/conversation_trace.jsonl", "weka"] {
        let slice =
            Edits { limit: Some(3000), ..Edits::default() }.apply(trace(&folder.join(file)));
        let slice = slice.unwrap();
        let before = ideal_hit_ratio(&slice);
        let shrunk = slice.clone().shrink_to(2048).unwrap();
        assert!(shrunk.longest_context() <= 2048);
        assert!((ideal_hit_ratio(&shrunk) - before).abs() < 0.005, "{file}");
        assert!((ideal_hit_ratio(&slice.scale(1.5, 1).unwrap()) - before).abs() < 0.02, "{file}");
    }
}

#[test]
fn the_catalog_has_the_checksums_of_the_real_files() {
    let Some(folder) = shared() else { return };
    let mut checked = 0;
    for (file, fact) in facts(&folder) {
        for public in PublicTrace::all().iter().filter(|public| file.ends_with(public.file_name()))
        {
            assert_eq!(
                (&fact["sha256"], &fact["bytes"]),
                (&public.sha256[..].into(), &public.bytes.into())
            );
            checked += 1;
        }
    }
    assert_eq!(checked, 4);
}
