//! Tests of the trace crate through its public interface.

mod editing;
mod formats;
mod logs;
mod messy_files;
mod properties;
mod public_traces;
mod recording;
mod sessions;
mod synthesis;

use terrace_traces::Trace;
use terrace_traces::read::{Origin, ReadOptions, Source};
use terrace_traces::stats::Reuse;
use terrace_traces::write::Export;

fn read_with(bytes: impl AsRef<[u8]>, options: &ReadOptions) -> Result<(Trace, Origin), String> {
    terrace_traces::read::read(Source::Bytes(bytes.as_ref()), options, None)
        .map_err(|error| error.to_string())
}

fn read(bytes: impl AsRef<[u8]>) -> (Trace, Origin) {
    read_with(bytes, &ReadOptions::default()).unwrap()
}

fn mapped(columns: &str) -> ReadOptions<'static> {
    ReadOptions { columns: columns.parse().unwrap(), ..ReadOptions::default() }
}

fn error(bytes: impl AsRef<[u8]>) -> String {
    read_with(bytes, &ReadOptions::default()).unwrap_err()
}

fn written(export: &Export) -> Vec<u8> {
    let mut bytes = Vec::new();
    export.write(&mut bytes).unwrap();
    bytes
}

/// Each request's arrival in microseconds, and its two lengths.
fn rows(trace: &Trace) -> Vec<(u128, u32, u32)> {
    let requests = trace.requests().iter();
    requests.map(|r| (r.arrival.as_micros(), r.input_tokens, r.output_tokens)).collect()
}

fn blocks(trace: &Trace) -> Vec<Vec<usize>> {
    let requests = trace.requests().iter();
    requests.map(|request| request.blocks.iter().map(|block| block.index()).collect()).collect()
}

/// The request that each one follows, and its think time in milliseconds.
fn turns(trace: &Trace) -> Vec<Option<(usize, Option<u128>)>> {
    let follows = trace.requests().iter().map(|request| request.follows);
    follows.map(|f| f.map(|f| (f.request, f.think.map(|think| think.as_millis())))).collect()
}

fn ideal_hit_ratio(trace: &Trace) -> f64 {
    Reuse::of(trace).unwrap().ideal_hit_ratio()
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}
