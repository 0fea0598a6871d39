//! What holds for any input.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::json;
use terrace_traces::read::{ReadOptions, Source, TimeUnit};
use terrace_traces::stats::{Reuse, Stats};
use terrace_traces::write::Export;
use terrace_traces::{BlockId, Edits, Trace};

use crate::{read, read_with, written};

/// A small valid file of each format.
const SEEDS: &[&str] = &[
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68,374,44\n11/17/23 6:15 PM,3,1\n",
    "Timestamp;Session ID;Elapsed time;Request tokens;Response tokens\n5,5;a;2;1.000;1\n9;a;1;7;0\n",
    "arrived_at\tnum_prefill_tokens\tnum_decode_tokens\n0.0\t374\t44\n4.3\t\"396\"\t109\n",
    "{\"timestamp\":0,\"input_length\":600,\"output_length\":5,\"hash_ids\":[0,1],\"delay\":3}\n",
    "[{\"chat_id\":1,\"parent_chat_id\":-1,\"timestamp\":0.5,\"input_length\":17,\"output_length\":1,\
     \"hash_ids\":[4,5]},\n{\"chat_id\":2,\"parent_chat_id\":1,\"timestamp\":2,\"input_length\":3,\
     \"output_length\":1,\"hash_ids\":[4]}]",
    "{\"block_size\":2,\"requests\":[{\"t\":0,\"in\":5,\"out\":1,\"hash_ids\":[1,2],\"api_time\":1},\n\
     {\"t\":3,\"requests\":[{\"t\":0,\"in\":2,\"out\":1,\"hash_ids\":[1],\"think_time\":0}]}]}",
    "id,arrival_time,round_idx,prefix_len,input_len,output_len,tool_wait_after_ms\n\
     0,1.5,1,40,9,2,0\n0,1.5,0,0,38,2,7\n",
    "[{\"conversations\":[{\"from\":\"human\",\"value\":\"h\\u00e9\"},{\"from\":\"gpt\",\"value\":\"yo\"}]}]",
    "{\"custom_id\":\"a\",\"body\":{\"messages\":[{\"role\":\"user\",\"content\":[{\"text\":\"x\"}]}]}}",
    "{\"terrace_trace\":1,\"block_size\":2}\n{\"arrival_s\":1,\"input_tokens\":3,\"output_tokens\":1,\
     \"id\":0,\"blocks\":[7]}\n{\"arrival_s\":2,\"input_tokens\":4,\"output_tokens\":1,\"after\":0}\n",
];

/// Further arrangements of those formats.
const MORE_SEEDS: &[&str] = &[
    "{\"session_id\":1,\"timestamp\":0,\"input_length\":40,\"output_length\":5,\"hash_ids\":[0]}\n\
     {\"session_id\":1,\"delay\":3,\"input_length\":9,\"output_length\":5}\n",
    "{\"n\":1,\"data\":[{\"input_length\":4,\"output_length\":5},\n\
     {\"input_length\":6,\"output_length\":7}]}",
];

/// Pieces that steer a parser into its corners.
const PIECES: &[&str] = &[
    "",
    "\"",
    "\n",
    "\r",
    ",",
    ";",
    "{",
    "}",
    "[",
    "]",
    "\\",
    "-",
    ".",
    "0",
    "e",
    "é",
    "\0",
    "null",
    "1e308",
    "99999",
    "16777216",
    "18446744073709551616",
    "+23:59",
    "9999-12-31",
    " PM",
    "#",
];

fn damaged_file() -> impl Strategy<Value = Vec<u8>> {
    let piece = prop_oneof![4 => select(PIECES).prop_map(Vec::from), 1 => vec(any::<u8>(), 0..4)];
    (select([SEEDS, MORE_SEEDS].concat()), vec((any::<Index>(), 0..3_usize, piece), 0..4)).prop_map(
        |(seed, changes)| {
            let mut bytes = Vec::from(seed);
            for (at, removed, piece) in changes {
                let at = at.index(bytes.len());
                bytes.splice(at..bytes.len().min(at + removed), piece);
            }
            bytes
        },
    )
}

fn noise() -> impl Strategy<Value = Vec<u8>> {
    let starts: &[&[u8]] = &[b"", b"{", b"[", b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xff\xfe"];
    (select(starts), vec(any::<u8>(), 0..200)).prop_map(|(start, rest)| [start, &rest].concat())
}

/// A trace whose prompts often share prefixes and whose requests often follow one another.
fn trace() -> impl Strategy<Value = Trace> {
    let think = prop::option::of(0..1_000_000_000_u64);
    let after = prop::option::of(any::<Index>());
    let micros = prop_oneof![0..3_u64, 0..3_000_000_000_000_000_u64];
    let request = (micros, vec(0..3_u8, 0..6), 0..20_u32, 0..500_u32, after, think);
    (any::<bool>(), 1..9_u32, vec(request, 1..30)).prop_map(|(timed, size, requests)| {
        let mut file = json!({"terrace_trace": 1, "timed": timed, "block_size": size}).to_string();
        for (id, (micros, blocks, tail, output, after, think)) in requests.into_iter().enumerate() {
            let line = json!({
                "arrival_s": micros as f64 / 1e6,
                "input_tokens": (blocks.len() as u32 * size + tail).saturating_sub(size - 1),
                "output_tokens": output,
                "blocks": blocks,
                "id": id,
                "after": after.map(|after| after.index(id + 1)),
                "think_s": think.map(|micros| micros as f64 / 1e6),
            });
            file += &format!("\n{line}");
        }
        read(file).0
    })
}

/// The hit tokens of an LRU cache, simulated in the plainest way.
fn simulated_hit_tokens(trace: &Trace, slots: usize) -> u32 {
    let mut cache: Vec<BlockId> = Vec::new();
    let mut hit_tokens = 0;
    for request in trace.requests() {
        let hits = request.blocks.iter().take_while(|block| cache.contains(block)).count() as u32;
        hit_tokens += request.input_tokens.min(hits * trace.block_size().unwrap());
        cache.retain(|block| !request.blocks.contains(block));
        cache.splice(0..0, request.blocks.iter().copied());
        cache.truncate(slots);
    }
    hit_tokens
}

#[test]
fn the_seeds_are_valid_and_of_different_formats() {
    let mut formats: Vec<String> =
        SEEDS.iter().map(|seed| read(seed).1.format.to_string()).collect();
    formats.sort();
    formats.dedup();
    assert_eq!(formats.len(), SEEDS.len());
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_bytes_make_a_reader_panic(
        files in vec(prop_oneof![4 => damaged_file(), 1 => noise()], 16),
        skip_bad_rows: bool,
        time_unit in prop::option::of(select(&[TimeUnit::Days, TimeUnit::Nanos][..])),
    ) {
        let options = ReadOptions { skip_bad_rows, time_unit, ..ReadOptions::default() };
        for file in files {
            let stats = Stats::read(Source::Bytes(&file), &options, Some(100));
            let requests = read_with(&file, &options).map(|(trace, _)| trace.requests().len() as u64);
            prop_assert_eq!(stats.map(|stats| stats.requests).map_err(|e| e.to_string()), requests);
        }
    }

    #[test]
    fn our_format_round_trips(trace in trace()) {
        prop_assert_eq!(read(written(&Export::terrace(trace.clone()))).0, trace);
    }

    #[test]
    fn any_edit_gives_a_trace_that_round_trips(
        one in trace(),
        other in trace(),
        scale in prop::option::of(0.5..3.0),
        rate in prop::option::of(0.1..100.0),
        speed in prop::option::of(3.0..10.0),
        shrink_to in prop::option::of(2..600_u32),
    ) {
        let edits = Edits { scale, rate, speed, shrink_to, ..Edits::default() };
        let merged = Trace::merge(vec![one.clone(), other]).unwrap_or(one);
        if let Ok(edited) = edits.apply(merged) {
            prop_assert!(edited.longest_context() <= shrink_to.unwrap_or(u32::MAX));
            prop_assert_eq!(read(written(&Export::terrace(edited.clone()))).0, edited);
        }
    }

    #[test]
    fn a_slice_is_the_same_from_the_rows_that_it_needs_as_from_all(
        times in vec(0..20_u32, 1..30),
        from_s in prop::option::of(0.0..10.0),
        to_s in prop::option::of((1..20_u32).prop_map(f64::from)),
        limit in prop::option::of(1..10_usize),
        drop_empty: bool,
    ) {
        let rows = times.iter().enumerate().map(|(row, time)| format!("{time},{row},1\n"));
        let file = format!("arrived_at,num_prefill_tokens,num_decode_tokens\n{}", rows.collect::<String>());
        let edits = Edits { drop_empty, from_s, to_s, limit, ..Edits::default() };
        let options = ReadOptions { until: edits.time_needed(), ..ReadOptions::default() };
        let source = Source::Bytes(file.as_bytes());
        let (needed, _) = terrace_traces::read::read(source, &options, edits.requests_needed())?;
        prop_assert_eq!(edits.apply(needed).ok(), edits.apply(read(&file).0).ok());
    }

    #[test]
    fn the_hit_curve_is_that_of_a_simulated_cache(trace in trace(), slots in 0..40_usize) {
        if let Some((reuse, size)) = Reuse::of(&trace).zip(trace.block_size()) {
            let input: u32 = trace.requests().iter().map(|request| request.input_tokens).sum();
            let hit_tokens = reuse.lru_hit_ratio(slots as u64 * u64::from(size)) * f64::from(input);
            prop_assert_eq!(hit_tokens.round() as u32, simulated_hit_tokens(&trace, slots));
        }
    }
}
