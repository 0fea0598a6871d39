//! Rows that are described by the turn before them give whole prompts, times and shared prefixes.

use serde_json::{Value, json};
use terrace_traces::Trace;
use terrace_traces::read::{self, Format, ReadOptions, Source};
use terrace_traces::stats::Stats;

use crate::{assert_says, blocks, error, mapped, read, read_with, rows, turns};

const AIPERF: &str = include_str!("../cases/aiperf-sessions.jsonl");
const TRACELAB: &str = include_str!("../cases/prefix-column.csv");

fn jsonl(lines: &[Value]) -> String {
    lines.iter().map(|line| format!("{line}\n")).collect()
}

fn prompts(trace: &Trace) -> Vec<u32> {
    trace.requests().iter().map(|request| request.input_tokens).collect()
}

/// The tokens that the prompts of two requests start with alike.
fn shared(trace: &Trace, one: usize, other: usize) -> u32 {
    let blocks = blocks(trace);
    let same = blocks[one].iter().zip(&blocks[other]).take_while(|(one, other)| one == other);
    same.count() as u32 * trace.block_size().unwrap()
}

fn after(request: usize, think_ms: u128) -> Option<(usize, Option<u128>)> {
    Some((request, Some(think_ms)))
}

#[test]
fn an_aiperf_row_holds_only_its_new_tokens() {
    let (trace, origin) = read(AIPERF);
    assert_eq!((origin.format, trace.is_timed()), (Format::Mooncake, false));
    assert_eq!(rows(&trace), [(0, 900, 50), (0, 1050, 50), (0, 1200, 50)]);
    assert_eq!(turns(&trace), [None, after(0, 3000), after(1, 3000)]);
    assert_eq!((shared(&trace, 0, 1), shared(&trace, 1, 2)), (896, 1040));

    let stats = Stats::read(Source::Bytes(AIPERF.as_bytes()), &ReadOptions::default(), None);
    let stats = stats.unwrap();
    assert_eq!((stats.input_tokens, stats.later_turns), (3150, 2));
    assert_eq!(stats.ideal_hit_ratio, Some((896.0 + 1040.0) / 3150.0));

    let csv =
        "session_id,delay,input_length,output_length\na,,900,50\na,3000,100,50\na,3000,100,50";
    assert_eq!(read(csv).0, trace);
    let whole = read_with(AIPERF, &mapped("input=input_length")).unwrap().0;
    assert_eq!((prompts(&whole), turns(&whole)), (vec![900, 100, 100], turns(&trace)));
}

#[test]
fn aiperfs_agent_sessions_have_a_time_and_shared_ids_only_in_their_first_turn() {
    let first = |session, at, ids: [u32; 2]| {
        json!({"session_id": session, "timestamp": at, "input_length": 1000, "output_length": 40,
               "hash_ids": ids})
    };
    let later = |session, delay, id: u32| {
        json!({"session_id": session, "delay": delay, "input_length": 200, "output_length": 10,
               "hash_ids": [id]})
    };
    let lines = [
        first("a", 0.0, [1, 2]),
        later("a", 2500.5, 3),
        first("b", 1000.5, [1, 4]),
        later("b", 9.0, 3),
    ];
    let (trace, _) = read(jsonl(&lines));
    assert_eq!(
        rows(&trace),
        [(0, 1000, 40), (1_000_500, 1000, 40), (1_009_500, 1240, 10), (2_500_500, 1240, 10)]
    );
    assert_eq!(turns(&trace), [None, None, after(1, 9), after(0, 2500)]);
    assert_eq!([(0, 1), (0, 3), (2, 3)].map(|(a, b)| shared(&trace, a, b)), [512, 992, 512]);

    let headless = jsonl(&[lines[0].clone(), lines[3].clone()]);
    assert_says(&error(headless), &["line 2", "the time is missing"]);
}

#[test]
fn sessions_may_interleave_and_follow_requests_that_stand_alone() {
    let turn = |session, input| json!({"session_id": session, "delay": 5, "input_length": input, "output_length": 1});
    let (trace, _) = read(jsonl(&[turn("a", 100), turn("b", 50), turn("a", 10), turn("b", 20)]));
    assert_eq!(prompts(&trace), [100, 50, 111, 71]);
    assert_eq!([(0, 1), (0, 2), (1, 3)].map(|(a, b)| shared(&trace, a, b)), [0, 96, 48]);

    let alone =
        json!({"timestamp": 0, "input_length": 600, "output_length": 1, "hash_ids": [1, 2]});
    let mut first = alone.clone();
    first["session_id"] = "a".into();
    let (trace, _) = read(jsonl(&[alone, first, turn("a", 500)]));
    assert_eq!(rows(&trace), [(0, 600, 1), (0, 600, 1), (5000, 1101, 1)]);
    assert_eq!(blocks(&trace), [vec![0, 1], vec![0], vec![0, 2]]);
}

#[test]
fn sessions_of_whole_prompts_stay_as_they_are() {
    let turn = |at, input, ids: &[u32]| {
        json!({"session_id": "a", "timestamp": at, "delay": 7, "input_length": input,
               "output_length": 50, "hash_ids": ids})
    };
    let (trace, _) = read(jsonl(&[turn(0, 900, &[1, 2]), turn(4000, 1100, &[1, 3, 4])]));
    assert_eq!(rows(&trace), [(0, 900, 50), (4_000_000, 1100, 50)]);
    assert_eq!(blocks(&trace), [vec![0, 1], vec![0, 2, 3]]);
    assert_eq!((trace.block_size(), turns(&trace)), (Some(512), vec![None, after(0, 7)]));

    let log = "session_id,timestamp,input_length,output_length\na,0,100,10\na,9,130,10\n";
    assert_says(&error(log), &["--time-unit"]);
    let seconds = ReadOptions { time_unit: Some("s".parse().unwrap()), ..ReadOptions::default() };
    assert_eq!(rows(&read_with(log, &seconds).unwrap().0), [(0, 100, 10), (9_000_000, 130, 10)]);
    let dated =
        log.replace("a,0,", "a,2026-01-01 00:00:00,").replace("9,130", "2026-01-01 00:00:09,30");
    assert_eq!(prompts(&read(dated).0), [100, 30]);
    let by_user = "user,input_length,output_length\na,100,10\na,30,10\n";
    assert_eq!(prompts(&read_with(by_user, &mapped("session=user")).unwrap().0), [100, 30]);
}

#[test]
fn a_tracelab_prompt_is_its_prefix_and_its_input_and_its_pause_follows_it() {
    let (trace, origin) = read(TRACELAB);
    assert_eq!((origin.format, origin.notes.len()), (Format::TraceLab, 0));
    assert_eq!(rows(&trace), [(0, 2000, 200), (300_000, 2500, 100), (450_000, 3400, 100)]);
    assert_eq!(turns(&trace), [None, after(0, 300), after(1, 150)]);
    assert_eq!((shared(&trace, 0, 1), shared(&trace, 1, 2)), (2000, 2496));

    let lines: Vec<&str> = TRACELAB.lines().collect();
    for variant in [
        TRACELAB.replace("session_id", "id").replace("\n0,100,", "\n0,100.250000,"),
        TRACELAB.replace("arrival_time", "arrival_time_ms"),
        [lines[0], lines[3], lines[1], lines[2]].join("\n"),
    ] {
        assert_eq!(read(&variant).0, trace, "{variant}");
    }
    let named = "time=arrival_time,session=session_id,prefix=prefix_len,input=input_len,\
                 output=output_len,think=tool_wait_after_ms";
    assert_eq!(read_with(TRACELAB, &mapped(named)).unwrap().0, trace);
    let renamed = TRACELAB.replace(lines[0], "s,at_ms,n,kept,new,out,tool_ms");
    let named = "time=at_ms,session=s,round=n,prefix=kept,input=new,output=out,wait=tool_ms";
    assert_eq!(read_with(renamed, &mapped(named)).unwrap().0, trace);
}

#[test]
fn a_prefix_shares_no_more_than_it_keeps_and_nothing_with_another_session() {
    let (trace, _) = read(
        "session_id,round_idx,prefix_len,input_len,output_len,tool_wait_after_ms\n\
         a,0,640,360,10,0\na,1,320,400,10,0\na,2,730,100,10,0\na,3,0,64,1,0\nb,0,640,360,10,0\n",
    );
    assert_eq!((prompts(&trace), trace.is_timed()), (vec![1000, 720, 830, 64, 1000], false));
    let pairs = [(0, 1), (1, 2), (0, 2), (2, 3), (0, 4)];
    assert_eq!(pairs.map(|(one, other)| shared(&trace, one, other)), [320, 720, 320, 0, 0]);
}

#[test]
fn a_prefix_continues_the_request_that_a_row_names() {
    let file = "me,parent,kept,new,out\n1,,0,64,16\n2,1,80,16,1\n3,1,32,64,1\n";
    let options = mapped("id=me,after=parent,prefix=kept,input=new,output=out");
    let (trace, _) = read_with(file, &options).unwrap();
    assert_eq!(prompts(&trace), [64, 96, 96]);
    assert_eq!((shared(&trace, 0, 1), shared(&trace, 0, 2)), (64, 32));
    let (alone, _) = read_with(file, &mapped("prefix=kept,input=new,output=out")).unwrap();
    assert_eq!((prompts(&alone), alone.block_size()), (vec![64, 96, 96], None));
}

#[test]
fn long_histories_get_larger_blocks_and_endless_ones_are_refused() {
    let file = format!("id,prefix_len,input_len,output_len\n{}", "0,16000000,1,1\n".repeat(600));
    let options = ReadOptions::default();
    let (trace, _) = read::read(Source::Bytes(file.as_bytes()), &options, Some(2)).unwrap();
    assert_eq!((trace.block_size(), shared(&trace, 0, 1)), (Some(256), 16_000_000));
    let small = ReadOptions { block_size: Some(16), ..options };
    assert_says(&read_with(file, &small).unwrap_err(), &["need over 500000000 blocks of 16"]);
    let growing = AIPERF.replace(": 100,", ": 9000000,");
    assert_says(&error(growing), &["line 3", "over the limit of 16777216"]);
}

#[test]
fn a_session_may_follow_a_row_that_stands_alone() {
    let (trace, _) = read(jsonl(&[
        json!({"input_length": 70, "output_length": 5}),
        json!({"session_id": "x", "input_length": 100, "output_length": 20}),
        json!({"session_id": "x", "delay": 1500, "input_length": 40, "output_length": 20}),
    ]));
    assert_eq!(prompts(&trace), [70, 100, 160]);
    assert_eq!(turns(&trace)[2], after(1, 1500));
}

#[test]
fn a_row_shorter_than_the_turn_before_is_not_taken_to_contain_it() {
    let (trace, _) = read(jsonl(&[
        json!({"session_id": "x", "input_length": 1000, "output_length": 20, "hash_ids": [1, 2]}),
        json!({"session_id": "x", "delay": 1500, "input_length": 600, "output_length": 20, "hash_ids": [1, 3]}),
    ]));
    assert_eq!(prompts(&trace), [1000, 1620]);
}

#[test]
fn a_conversation_in_one_record_is_not_flattened() {
    let turn = json!({"input_length": 100, "output_length": 5});
    for record in [json!({"turns": [turn, turn]}), json!({"session_id": "s", "rows": [turn, turn]})]
    {
        assert_says(&error(record.to_string()), &["one conversation", "session_id"]);
    }
}
