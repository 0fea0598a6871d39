//! What the commands print, how they exit, and what they leave behind.

use std::io::Read;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::{Desk, Running, assert_says, wait_until};

#[test]
fn the_report_has_the_keys_that_scripts_rely_on_and_the_rows_add_up_to_it() {
    let desk = Desk::new();
    let server = desk.serve("");
    let report = desk.json(&format!(
        "replay --isl 40 --osl 8 --requests 6 --rate 50 --ttft-ms 600000 --rows rows.csv --url {}",
        server.url
    ));
    for (key, value) in [
        ("version", 1),
        ("requests", 6),
        ("completed", 6),
        ("failed", 0),
        ("input_tokens", 240),
        ("output_tokens", 48),
        ("cached_tokens", 0),
    ] {
        assert_eq!(report[key], value, "{key}");
    }
    let number = |value: &Value| value.as_f64().unwrap();
    for (rate, total) in [("output_tokens_per_s", 48.0), ("goodput_rps", 6.0)] {
        assert!((number(&report[rate]) * number(&report["duration_s"]) - total).abs() < 1e-6);
    }
    for latency in ["ttft_ms", "tpot_ms", "itl_ms", "e2e_ms", "send_lag_ms"] {
        let [mean, p50, p90, p99, max] =
            ["mean", "p50", "p90", "p99", "max"].map(|key| number(&report[latency][key]));
        assert!([p50, p90, p99, max].is_sorted() && mean <= max, "{latency}");
    }
    let table = desk.read("rows.csv");
    let rows: Vec<Vec<&str>> = table.lines().map(|line| line.split(',').collect()).collect();
    let column = rows[0].iter().position(|&name| name == "ttft_ms").unwrap();
    let total_ms: f64 = rows[1..].iter().map(|row| row[column].parse::<f64>().unwrap()).sum();
    assert!((total_ms / 6.0 - number(&report["ttft_ms"]["mean"])).abs() < 1e-6);
}

#[cfg(unix)]
#[test]
fn ctrl_c_still_reports_and_writes_the_rows() {
    let desk = Desk::new();
    let server = desk.serve("--record recording");
    desk.write(
        "long",
        r#"{"terrace_trace":1}
           {"arrival_s":0,"input_tokens":8,"output_tokens":1,"id":0}
           {"arrival_s":0,"input_tokens":9,"output_tokens":1,"after":0}
           {"arrival_s":3600,"input_tokens":8,"output_tokens":1}"#,
    );
    let mut command = desk.command(&format!("replay long --json --rows rows --url {}", server.url));
    let mut replay = Running(command.stdout(Stdio::piped()).spawn().unwrap());
    // The second request is sent only once the first has completed.
    wait_until(|| desk.read("recording").lines().count() == 3);
    let interrupt = format!("kill -INT {}", replay.0.id());
    assert!(Command::new("sh").args(["-c", &interrupt]).status().unwrap().success());

    let mut stdout = String::new();
    replay.0.stdout.take().unwrap().read_to_string(&mut stdout).unwrap();
    let report: Value = stdout.parse().unwrap();
    let summary = json!([report["interrupted"], report["requests"], report["unsent"]]);
    assert_eq!(summary, json!([true, 2, 1]));
    assert_eq!(replay.0.wait().unwrap().code(), Some(1));
    assert_eq!(desk.lines("rows")[0]["output_tokens"], 1);
}

#[test]
fn a_run_that_cannot_start_says_why_and_touches_no_file() {
    let desk = Desk::new();
    let server = desk.serve("");
    desk.write("rows", "earlier");
    let sample = "traces/samples/chat.jsonl";
    let before = desk.read(sample);
    for (flags, said) in [
        (String::new(), "give a trace"),
        ("--isl 8 --osl 8 --requests 8".into(), "--rate R or --concurrency N"),
        ("missing.jsonl --rows rows".into(), "missing.jsonl: No such file"),
        (format!("{sample} --rows {sample}"), "would overwrite the trace"),
        (format!("{sample} --rows no/folder"), "cannot write no/folder"),
        (format!("{sample} --rows rows --tokenizer ./missing"), "cannot load --tokenizer"),
        (format!("{sample} --rows rows --tokenizer traces"), "tokenizer.json"),
        (format!("{sample} --sweep"), "needs a target"),
    ] {
        assert_says(&desk.error(&format!("replay {flags} --url {}", server.url)), &[said]);
    }
    let url = server.url.clone();
    drop(server);
    let error = desk.error(&format!("replay {sample} --rows rows --url {url}"));
    assert_says(&error, &["cannot reach", &url, "refused"]);
    assert_eq!((desk.read("rows"), desk.read(sample)), ("earlier".into(), before));
}

#[test]
fn a_trace_that_is_too_long_for_the_server_is_pointed_to_shrinking() {
    let desk = Desk::new();
    let server = desk.serve("");
    let replay =
        format!("replay traces/samples/agent.jsonl --limit 3 --concurrency 1 --url {}", server.url);
    let output = desk.command(&replay).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_says(&crate::stderr(&output), &["--shrink-to 4096", "every request failed; http_400"]);
    assert_eq!(desk.json(&format!("{replay} --shrink-to 4096"))["completed"], 3);
}

#[test]
fn a_packed_trace_on_stdin_gives_the_figures_of_the_file() {
    let desk = Desk::new();
    desk.run("trace convert traces/samples/chat.jsonl -o chat.zst");
    let packed = std::fs::File::open(desk.path("chat.zst")).unwrap();
    let piped = desk.command("trace stats - --json").stdin(packed).output().unwrap();
    let piped: Value = serde_json::from_slice(&piped.stdout).unwrap();
    assert_eq!(piped["requests"], 60);
    assert_eq!(piped, desk.json("trace stats traces/samples/chat.jsonl"));
}

#[test]
fn text_is_counted_by_the_tokenizer_that_is_named() {
    let desk = Desk::new();
    let say = |from, value| json!({"from": from, "value": value});
    let turns = [say("human", " t300 t301 t302"), say("gpt", "twelve bytes")];
    desk.write("sharegpt.json", json!([{"conversations": turns}]).to_string());
    for (flag, lengths) in [("--tokenizer model", [3, 12]), ("", [4, 3])] {
        let stats = desk.json(&format!("trace stats sharegpt.json {flag}"));
        assert_eq!(json!([stats["input_tokens"], stats["output_tokens"]]), json!(lengths));
    }
}
