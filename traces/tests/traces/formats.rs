//! Each format is recognised by its content and means what its makers say.

use std::sync::Arc;

use serde_json::json;
use terrace_traces::read::{self, Format, ReadOptions, Source, TimeUnit};
use terrace_traces::stats::Stats;

use crate::{assert_says, blocks, error, mapped, read, read_with, rows, turns};

#[test]
fn mooncake_keeps_close_arrivals_and_large_ids_apart() {
    let line = |ms, id: u64| json!({"timestamp": ms, "input_length": 9, "output_length": 1, "hash_ids": [id]});
    let lines = [line(1, 1), line(2, (1 << 32) + 1), line(9, u64::MAX), line(11, 1)];
    let (trace, origin) = read(lines.map(|line| line.to_string()).join("\n"));
    assert_eq!(origin.format, Format::Mooncake);
    assert_eq!(rows(&trace), [(0, 9, 1), (1000, 9, 1), (8000, 9, 1), (10_000, 9, 1)]);
    assert_eq!(blocks(&trace), [[0], [1], [2], [0]]);
}

#[test]
fn azure_2024_has_zones_and_rows_without_a_fraction() {
    let (trace, origin) = read(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n\
         2024-05-12 00:00:00.001163+00:00,10,1\n2024-05-12 00:00:01+00:00,20,2\n",
    );
    assert_eq!(origin.format, Format::Azure);
    assert_eq!(rows(&trace), [(0, 10, 1), (998_837, 20, 2)]);
}

#[test]
fn burstgpt_has_sessions_and_failed_requests() {
    let (trace, origin) = read(
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n\
         5,a,2,ChatGPT,100,10,110,Conversation log\n6,,1,GPT-4,50,0,50,API log\n\
         7,,1,GPT-4,60,6,66,API log\n15,a,3,ChatGPT,130,20,150,Conversation log\n",
    );
    assert_eq!(origin.format, Format::BurstGpt);
    assert_eq!(rows(&trace)[1], (1_000_000, 50, 0));
    assert_eq!(turns(&trace), [None, None, None, Some((0, Some(8000)))]);
    assert_says(&origin.notes[0], &["no answer", ": 1, the first at line 3"]);
}

#[test]
fn a_bailian_id_does_not_imply_its_prefix() {
    let line = |id, parent, at, ids: [u32; 2]| {
        json!({"chat_id": id, "parent_chat_id": parent, "timestamp": at, "input_length": 30,
               "output_length": 4, "type": "text", "turn": 1, "hash_ids": ids})
    };
    let lines = [line(7, -1, 0.5, [1, 2]), line(8, 99, 1.0, [3, 2]), line(9, 7, 61.114, [1, 2])];
    let (trace, origin) = read(lines.map(|line| line.to_string()).join("\n"));
    assert_eq!((origin.format, trace.block_size()), (Format::Bailian, Some(16)));
    assert_eq!(rows(&trace)[2].0, 60_614_000);
    assert_eq!(blocks(&trace), [[0, 1], [2, 3], [0, 1]]);
    assert_eq!(turns(&trace), [None, None, Some((0, None))]);
    assert_says(&origin.notes[0], &["follow no earlier request", ": 1"]);
}

#[test]
fn vidur_may_have_no_times() {
    let (trace, origin) = read("num_prefill_tokens,num_decode_tokens,pd_ratio\n30,3,10\n20,4,5\n");
    assert_eq!((origin.format, trace.is_timed()), (Format::Vidur, false));
    assert_eq!(rows(&trace), [(0, 30, 3), (0, 20, 4)]);
}

fn weka_conversation() -> String {
    let request = |t, ids: &[u32], think| {
        json!({"t": t, "type": "n", "in": 64 * ids.len() + 5, "out": 7, "hash_ids": ids,
               "api_time": 2.0, "think_time": think})
    };
    let inner = [request(0.0, &[9], 0.0), request(5.0, &[9, 10], 3.0)];
    let sub_agent = json!({"t": 3.5, "type": "subagent", "requests": inner});
    let requests = [request(0.0, &[1], 0.0), sub_agent, request(6.0, &[1, 2], 4.0)];
    let conversation = json!({"block_size": 64, "hash_id_scope": "local", "requests": requests});
    serde_json::to_string_pretty(&conversation).unwrap()
}

#[test]
fn weka_sub_agents_run_beside_their_parent() {
    let (trace, origin) = read(weka_conversation());
    assert_eq!((origin.format, origin.notes.len()), (Format::Weka, 0));
    let arrivals: Vec<_> = rows(&trace).iter().map(|row| row.0 / 1000).collect();
    assert_eq!(arrivals, [0, 3500, 6000, 8500]);
    let after = |request, ms| Some((request, Some(ms)));
    assert_eq!(turns(&trace), [None, after(0, 1500), after(0, 4000), after(1, 3000)]);
}

#[test]
fn a_weka_sub_agent_may_keep_the_conversations_clock() {
    let (trace, _) = read(include_str!("../cases/weka-absolute-times.jsonl"));
    let arrivals: Vec<_> = rows(&trace).iter().map(|row| row.0 / 1_000_000).collect();
    assert_eq!(arrivals, [0, 990, 1000, 1005, 1010]);
    // Each pause counts from the answer that it was measured from, so a replay keeps these times.
    let after = |request, s: u128| Some((request, Some(1000 * s)));
    assert_eq!(turns(&trace), [None, after(0, 988), after(1, 8), after(2, 3), after(3, 3)]);
}

#[test]
fn nested_weka_agents_each_have_a_clock_of_either_kind() {
    let request = |t| json!({"t": t, "in": 1, "out": 1});
    for times in [[10, 12, 13], [0, 2, 1], [0, 2, 13], [10, 12, 1]] {
        let inner = json!({"t": times[1], "requests": [request(times[2])]});
        let outer = json!({"t": 10, "requests": [request(times[0]), inner]});
        let (trace, _) =
            read(json!({"block_size": 64, "requests": [request(0), outer]}).to_string());
        let arrivals: Vec<_> = rows(&trace).iter().map(|row| row.0 / 1_000_000).collect();
        assert_eq!(arrivals, [0, 10, 13], "{times:?}");
    }
}

#[test]
fn the_files_of_a_weka_folder_share_no_block() {
    let folder = tempfile::tempdir().unwrap();
    let read_folder = || read::read(Source::Path(folder.path()), &ReadOptions::default(), None);
    assert_says(&read_folder().unwrap_err().to_string(), &["no .json files"]);
    for name in ["a.json", "b.json", "README.md"] {
        std::fs::write(folder.path().join(name), weka_conversation()).unwrap();
    }
    let (trace, origin) = read_folder().unwrap();
    assert_eq!((trace.requests().len(), trace.distinct_blocks()), (8, 8));
    assert_says(&origin.notes[0], &["README.md"]);

    let broken = weka_conversation().replacen("\"out\": 7", "\"out\": -7", 1);
    std::fs::write(folder.path().join("c.json"), broken).unwrap();
    assert_says(&read_folder().unwrap_err().to_string(), &["c.json: line 9, column 14 (out)"]);
}

fn bytes(text: &str) -> Result<Vec<u32>, String> {
    Ok(text.bytes().map(u32::from).collect())
}

#[test]
fn each_sharegpt_answer_is_a_turn_after_its_history() {
    let say = |from, letter: &str, count| json!({"from": from, "value": letter.repeat(count)});
    let first =
        [say("human", "a", 20), say("gpt", "b", 10), say("human", "c", 5), say("gpt", "d", 3)];
    let second = [say("human", "a", 17), say("gpt", "e", 2), say("human", "f", 9)];
    let file = json!([{"id": "x", "conversations": first}, {"id": "y", "conversations": second}]);
    let options = ReadOptions { encode: Some(Arc::new(bytes)), ..ReadOptions::default() };
    let (trace, origin) = read_with(file.to_string(), &options).unwrap();
    assert_eq!(origin.format, Format::ShareGpt);
    assert_eq!(rows(&trace), [(0, 20, 10), (0, 35, 3), (0, 17, 2)]);
    assert_eq!(blocks(&trace), [vec![0], vec![0, 1], vec![0]]);
    assert_eq!(turns(&trace), [None, Some((0, None)), None]);
    assert_says(&origin.notes[1], &["unanswered", ": 1"]);

    let (estimated, origin) = read(file.to_string());
    assert_eq!(rows(&estimated)[0], (0, 5, 3));
    assert_says(&origin.notes[0], &["estimated", "--tokenizer"]);
}

#[test]
fn a_batch_has_chats_and_completions() {
    let line = |url, body| {
        json!({"custom_id": "1", "method": "POST", "url": url, "body": body}).to_string()
    };
    let system = json!({"role": "system", "content": "s".repeat(16)});
    let parts = json!([{"type": "text", "text": "hello"}, {"type": "image_url", "image_url": {}}]);
    let chat = "/v1/chat/completions";
    let lines = [
        line(
            chat,
            json!({"messages": [system, {"role": "user", "content": "hi"}], "max_tokens": 7}),
        ),
        line(chat, json!({"messages": [system, {"role": "user", "content": parts}]})),
        line("/v1/completions", json!({"prompt": [1, 2, 3], "max_completion_tokens": 9})),
    ];
    let options = ReadOptions { encode: Some(Arc::new(bytes)), ..ReadOptions::default() };
    let (trace, origin) = read_with(lines.join("\n"), &options).unwrap();
    assert_eq!(origin.format, Format::OpenAiBatch);
    assert_eq!(rows(&trace), [(0, 18, 7), (0, 21, 256), (0, 3, 9)]);
    assert_eq!(blocks(&trace), [vec![0], vec![0], vec![]]);
    assert_says(&origin.notes.join("\n"), &["images", "--assume-output"]);
    assert_says(
        &error(line("/v1/embeddings", json!({"input": "x"}))),
        &["(url)", "generates text"],
    );
}

#[test]
fn any_file_is_read_with_a_column_mapping() {
    let jsonl = r#"{"ts_ms": 1700000000000, "user": "u", "usage": {"in": 5, "out": 1}}
                   {"ts_ms": 1700000000250, "user": "u", "usage": {"in": 9, "out": 2}}"#;
    assert_says(&error(jsonl), &["ts_ms, user, usage", "--columns"]);
    let options = mapped("time=ts_ms,input=usage.in,output=usage.out,session=user");
    let (trace, _) = read_with(jsonl, &options).unwrap();
    assert_eq!(rows(&trace), [(0, 5, 1), (250_000, 9, 2)]);
    assert_eq!(turns(&trace), [None, Some((0, None))]);

    let csv = "when,a,b\n10,5,1\n12,9,2\n";
    let options = mapped("time=when,input=a,output=b");
    assert_says(
        &read_with(csv, &options).unwrap_err(),
        &["line 2, column 1 (when)", "--time-unit"],
    );
    let options = ReadOptions { time_unit: Some(TimeUnit::Seconds), ..options };
    assert_eq!(rows(&read_with(csv, &options).unwrap().0), [(0, 5, 1), (2_000_000, 9, 2)]);
    assert_says(
        &read_with(csv, &mapped("input=a,output=c")).unwrap_err(),
        &["output=c names no column"],
    );
}

#[test]
fn a_path_may_index_a_list() {
    let file = include_str!("../cases/time-in-list.jsonl");
    let at = |time: &str| read_with(file, &mapped(&format!("time={time},input=in,output=out")));
    for path in ["events.0.at", "events.-1.at"] {
        assert_eq!(rows(&at(path).unwrap().0), [(0, 3000, 90), (11_000_000, 3400, 40)]);
    }
    for path in ["events.1.at", "events.-2.at", "events.first.at", "events.0.at.0"] {
        assert_says(&at(path).unwrap_err(), &[path, "names no column"]);
    }
    let nested = "{\"n\": [[7, 5], [1]]}\n{\"n\": [[7, 6], []]}";
    let options = mapped("input=n.0.1,output=n.1.0");
    assert_eq!(rows(&read_with(nested.lines().next().unwrap(), &options).unwrap().0), [(0, 5, 1)]);
    assert_says(&read_with(nested, &options).unwrap_err(), &["line 2", "(n.1.0)", "missing"]);
}

#[test]
fn a_named_key_need_not_be_in_the_first_row_but_must_be_in_some() {
    let file =
        "{\"s\": 1, \"in\": 5, \"out\": 1}\n{\"s\": 1, \"in\": 9, \"out\": 1, \"gap_ms\": 40}";
    let think =
        |name| read_with(file, &mapped(&format!("session=s,input=in,output=out,think={name}")));
    assert_eq!(turns(&think("gap_ms").unwrap().0), [None, Some((0, Some(40)))]);
    assert_says(&think("gap_s").unwrap_err(), &["think=gap_s names no key"]);
}

#[test]
fn version_1_of_our_format_stays_readable_and_later_ones_are_refused() {
    let file = r#"{"terrace_trace":1,"timed":true,"block_size":4}
{"arrival_s":0.0,"input_tokens":9,"output_tokens":2,"id":0,"blocks":[0,1]}
{"arrival_s":1.5,"input_tokens":20,"output_tokens":3,"after":0,"think_s":0.25,"blocks":[0,1,2]}
"#;
    let (trace, origin) = read(file);
    assert_eq!((origin.format, origin.notes.len()), (Format::Terrace, 0));
    assert_eq!(rows(&trace), [(0, 9, 2), (1_500_000, 20, 3)]);
    assert_eq!(turns(&trace), [None, Some((0, Some(250)))]);
    assert_says(&error(file.replace("trace\":1", "trace\":2")), &["version 2", "upgrade"]);
    assert_says(&error(file.repeat(2)), &["second trace starts at line 4"]);
}

#[test]
fn stats_of_a_small_trace_are_those_worked_out_by_hand() {
    let csv =
        "arrived_at,num_prefill_tokens,num_decode_tokens\n0,10,1\n0,20,1\n0.5,30,1\n4,100,5\n";
    let stats = Stats::read(Source::Bytes(csv.as_bytes()), &ReadOptions::default(), None).unwrap();
    let (input, timing) = (stats.input_length, stats.arrivals.unwrap());
    assert_eq!((input.mean, input.min, input.p50, input.p90, input.max), (40.0, 10, 20, 100, 100));
    assert_eq!((timing.requests_per_s, timing.input_tokens_per_s), (1.0, 40.0));
    assert_eq!((timing.most_at_once, timing.most_in_a_second, timing.most_in_a_minute), (2, 3, 4));
    // The gaps are 0, 0.5 and 3.5 seconds: a mean of 4/3 and a variance of 43/18.
    assert!((timing.gap_cv - (43.0_f64 / 18.0).sqrt() * 0.75).abs() < 1e-12);
    assert_eq!((timing.longest_gap_s, stats.ideal_hit_ratio), (3.5, None));
}

#[test]
fn a_limit_keeps_the_earliest_requests_wherever_they_stand() {
    let lines = (0..50).rev().map(|at| format!("{at},{},1\n", at + 1));
    let csv =
        format!("arrived_at,num_prefill_tokens,num_decode_tokens\n{}", lines.collect::<String>());
    let (trace, _) =
        read::read(Source::Bytes(csv.as_bytes()), &ReadOptions::default(), Some(2)).unwrap();
    assert_eq!(rows(&trace), [(0, 1, 1), (1_000_000, 2, 1)]);
}
