//! `replay --hint-lead-ms` against a server with a host tier.

use serde_json::json;

use crate::{Desk, assert_says};

/// A prompt, another that fills the device, and the first again after `think_ms`.
fn returning_conversation(think_ms: u32) -> String {
    let first: Vec<_> = (0..8).collect();
    let lines = [
        json!({"terrace_trace": 1, "block_size": 16}),
        json!({"arrival_s": 0, "input_tokens": 130, "output_tokens": 1, "blocks": first, "id": 0}),
        json!({"arrival_s": 0, "input_tokens": 510, "output_tokens": 1, "after": 0, "think_s": 0, "id": 1}),
        json!({
            "arrival_s": 0, "input_tokens": 130, "output_tokens": 1, "blocks": first,
            "after": 1, "think_s": f64::from(think_ms) / 1e3,
        }),
    ];
    lines.map(|line| format!("{line}\n")).concat()
}

#[test]
fn hints_turn_host_hits_into_device_hits() {
    let desk = Desk::new();
    let server =
        desk.serve_with_pool(512, "--kv-host 100000tok --kv-load always --max-model-len 512");
    let hits =
        |device: u32, host: u32| json!({"device": device, "host": host, "remote": 0, "disk": 0});
    for kind in ["--endpoint completions", "--endpoint chat"] {
        // The salt must reach the hint, and keeps runs from sharing the chat template's blocks.
        let replay = |lead_ms: u32, flags: &str| {
            desk.write("trace.jsonl", returning_conversation(lead_ms));
            let salt = json!({"cache_salt": lead_ms.to_string()});
            desk.json(&format!(
                "replay trace.jsonl --url {} {kind} --extra-body {salt} {flags}",
                server.url
            ))
        };
        assert_eq!(replay(0, "")["hit_tokens"], hits(0, 128), "{kind}");

        // A busy machine needs a longer lead.
        let mut reports = [200, 1000, 5000, 25_000]
            .into_iter()
            .map(|lead_ms| replay(lead_ms, &format!("--hint-lead-ms {lead_ms}")));
        let report = reports.find(|report| report["hit_tokens"] == hits(128, 0));
        let hints = &report.expect("a hint brings the prompt back")["hints"];
        assert_eq!([&hints["sent"], &hints["failed"], &hints["without_notice"]], [1, 0, 2]);
    }
}

#[test]
fn hints_that_cannot_work_are_an_error_before_the_run() {
    let desk = Desk::new();
    let server = desk.serve("");
    let load =
        format!("replay --isl 8 --osl 1 --requests 2 --hint-lead-ms 50 --url {}", server.url);
    assert_says(&desk.error(&format!("{load} --concurrency 1")), &["known ahead", "--rate"]);
    for mode in ["", "--sweep --ttft-ms 100"] {
        let error = desk.error(&format!("{load}/elsewhere --rate 10 {mode}"));
        assert_says(&error, &["--hint-lead-ms", "/elsewhere/v1/kv/prefetch", "404"]);
    }
}
