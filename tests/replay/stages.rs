//! Stages, fleets and real text, against `terrace serve`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::{Desk, assert_says, count, stderr};

#[test]
fn each_stage_has_its_window_its_rows_and_a_cache_of_its_own() {
    let desk = Desk::new();
    let server = desk.serve("");
    let run = desk.run(&format!(
        "replay --isl 64 --osl 2 --requests 3 --concurrency 1,3 --warmup 0.3 --duration 1.5 --url {} \
         --e2e-ms 60000 --min-on-target 1 --rows rows.jsonl --html page.html --json",
        server.url
    ));
    desk.write("real.json", &run);
    let (run, rows) = (run.parse::<Value>().unwrap(), desk.lines("rows.jsonl"));
    for (index, (stage, users)) in run["stages"].as_array().unwrap().iter().zip([1, 3]).enumerate()
    {
        let seen = json!([
            stage["concurrency"],
            stage["duration_s"],
            stage["cached_tokens"],
            stage["met"]
        ]);
        assert_eq!(seen, json!([users, 1.5, 0, true]));
        let own: Vec<_> = rows.iter().filter(|row| row["stage"] == index).collect();
        assert!(
            own.len() == count(&stage["requests"]) as usize
                && own.iter().any(|row| count(&row["request"]) >= 3)
        );
        assert!(own.iter().all(|row| row["sent_s"].as_f64().unwrap() >= 0.3));
    }
    assert_eq!(run["highest_met"], json!({"concurrency": 3}));
    assert_says(&desk.read("page.html"), &["Latency against throughput", "is --concurrency 3:"]);
    assert_says(
        &desk.run("diff real.json real.json"),
        &["real --concurrency 1", "real --concurrency 3"],
    );
}

#[test]
fn too_few_requests_on_target_fail_the_command_after_its_report() {
    let desk = Desk::new();
    let server = desk.serve("");
    let load = format!("replay --isl 8 --osl 2 --requests 4 --url {}", server.url);
    let slow = format!("{load} --concurrency 1 --ttft-ms 0.001 --min-on-target 0.5");
    let output = desk.command(&slow).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_says(&String::from_utf8_lossy(&output.stdout), &["4 completed", "0.0% on target"]);
    assert_says(&stderr(&output), &["under --min-on-target 0.5"]);
    assert_says(
        &desk.error(&format!("{load} --concurrency 1,0")),
        &["--concurrency must be at least 1"],
    );
    assert_says(
        &desk.error(&format!("{load} --rate 1,2 --sweep --ttft-ms 9")),
        &["takes no stages"],
    );
}

#[cfg(unix)]
#[test]
fn an_interrupt_reports_the_stages_that_ran() {
    let desk = Desk::new();
    let server = desk.serve("");
    let load = "--isl 8 --osl 2 --requests 5 --rate 1000,0.001,1000 --burstiness inf --json";
    let mut replay = desk.command(&format!("replay {load} --url {}", server.url));
    let mut child = replay.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(child.stderr.as_mut().unwrap()).lines();
    assert!(said.any(|line| line.unwrap().starts_with("--rate 1000:")));
    // SAFETY: the call touches no memory, and the child has not been waited for.
    unsafe { libc::kill(child.id() as i32, libc::SIGINT) };
    let output = child.wait_with_output().unwrap();
    let run: Value = serde_json::from_slice(&output.stdout).unwrap();
    let [first, second] = &run["stages"].as_array().unwrap()[..] else { panic!("{run}") };
    assert_eq!(
        json!([first["completed"], first["met"], second["interrupted"], second["met"]]),
        json!([5, true, true, false])
    );
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn routing_over_servers_gives_the_hits_that_it_gives_over_simulated_workers() {
    let desk = Desk::new();
    let servers = [desk.serve(""), desk.serve(""), desk.serve("")];
    let urls: String = servers.iter().map(|server| format!(" --url {}", server.url)).collect();
    let load = "traces/samples/chat.jsonl --concurrency 1 --max-think 0 --max-output 1";
    let hits = ["cache-aware", "round-robin"].map(|routing| {
        let real = desk.json(&format!("replay {load} --routing {routing}{urls}"));
        let simulated = desk.json(&format!(
            "simulate {load} --routing {routing} --workers 3 --model Llama-3.1-8B --hardware h100"
        ));
        assert_eq!(real["cached_tokens"], simulated["cached_tokens"], "{routing}");
        let parts = real["servers"].as_array().unwrap().iter();
        assert_eq!(
            parts.map(|part| part["cached_tokens"].as_u64().unwrap_or(0)).sum::<u64>(),
            real["cached_tokens"]
        );
        count(&real["cached_tokens"])
    });
    assert!(hits[0] > hits[1], "{hits:?}");
}

#[test]
fn the_text_of_a_log_hits_the_cache_within_a_run_and_not_across_runs() {
    let desk = Desk::new();
    let server = desk.serve("");
    let replay = format!(
        "replay traces/samples/litellm.jsonl --send-text --concurrency 1 --max-think 0 --max-output 2 --url {}",
        server.url
    );
    let [first, second] = [(); 2].map(|()| desk.json(&replay));
    assert_eq!((&first["failed"], &first["cached_tokens"]), (&json!(0), &second["cached_tokens"]));
    let share = |key: &str| count(&first[key]) as f64 / count(&first["input_tokens"]) as f64;
    assert!(
        share("cached_tokens") > 0.4
            && (share("cached_tokens") - share("expected_cached_tokens")).abs() < 0.15,
        "{first}"
    );
    let lengths_only = format!("replay traces/samples/chat.jsonl --send-text --url {}", server.url);
    assert_says(&desk.error(&lengths_only), &["holds no prompts or messages"]);
}
