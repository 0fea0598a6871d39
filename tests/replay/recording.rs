//! `serve --record` writes a trace that replays, and nothing of what was said.

use serde_json::{Value, json};

use crate::{Desk, Server, assert_says, count, predicted_hits, wait_until};

fn lengths(trace: &[Value]) -> Vec<(u64, u64)> {
    let both = |line: &Value| (count(&line["input_tokens"]), count(&line["output_tokens"]));
    trace[1..].iter().map(both).collect()
}

async fn post(server: &Server, route: &str, body: Value) -> reqwest::Response {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    client.post(format!("{}/v1/{route}", server.url)).json(&body).send().await.unwrap()
}

#[test]
fn recording_and_replaying_keeps_lengths_and_sharing() {
    let desk = Desk::new();
    desk.run("trace synth chat --requests 60 --output-tokens 8 --context 2000 -o original");
    let original = desk.lines("original");
    let hits = predicted_hits(&original);
    assert!(hits.iter().sum::<u64>() > 10_000);

    // Each server is killed, with no chance to finish its file.
    for (source, recording) in [("original", "first"), ("first", "second")] {
        let server = desk.serve(&format!("--record {recording}"));
        let report = desk
            .json(&format!("replay {source} --concurrency 1 --ignore-turns --url {}", server.url));
        drop(server);
        assert_eq!(report["cached_tokens"], hits.iter().sum::<u64>());
        let recorded = desk.lines(recording);
        assert_eq!(lengths(&recorded), lengths(&original));
        assert_eq!(predicted_hits(&recorded), hits);
    }
}

#[test]
fn a_recording_keeps_the_time_between_arrivals() {
    let desk = Desk::new();
    let server = desk.serve("--record recording");
    desk.write(
        "two-turns",
        r#"{"terrace_trace":1}
           {"arrival_s":0,"input_tokens":8,"output_tokens":1,"id":0}
           {"arrival_s":0,"input_tokens":9,"output_tokens":1,"after":0,"think_s":0.3}"#,
    );
    let run = desk.json(&format!("replay two-turns --url {}", server.url));
    let recorded_s = desk.json("trace stats recording")["duration_s"].as_f64().unwrap();
    assert!((0.3..run["duration_s"].as_f64().unwrap()).contains(&recorded_s), "{recorded_s}");
}

#[test]
fn a_replay_tells_the_server_which_answers_called_a_tool() {
    let desk = Desk::new();
    let server = desk.serve("--record recording");
    desk.write("turns.csv", "in,out,why\n8,1,tool_use\n9,1,end_turn\n10,1,Tool_Calls\n");
    let columns = "--columns input=in,output=out,finish=why";
    desk.json(&format!("replay turns.csv {columns} --concurrency 1 --url {}", server.url));
    drop(server);
    desk.run("trace convert recording -o again");
    let reasons: Vec<_> =
        desk.lines("again")[1..].iter().map(|it| it["finish_reason"].clone()).collect();
    assert_eq!(reasons, [json!("tool_calls"), Value::Null, json!("tool_calls")]);
}

#[tokio::test]
async fn each_answer_has_a_line_of_numbers_and_salts_keep_prompts_apart() {
    let desk = Desk::new();
    let server = desk.serve("--record recording");
    let secret = "the combination is 12345 ".repeat(2);
    let messages = json!([{"role": "user", "content": secret}]);
    for (route, mut body, status) in [
        ("completions", json!({"prompt": [secret, "hi"], "n": 2, "max_tokens": 3}), 200),
        ("completions", json!({"prompt": secret, "cache_salt": "tenant", "max_tokens": 1}), 200),
        ("completions", json!({"prompt": secret, "max_tokens": 100_000}), 400),
        ("chat/completions", json!({"messages": messages, "max_tokens": 5}), 200),
    ] {
        body["ignore_eos"] = true.into();
        assert_eq!(post(&server, route, body).await.status(), status);
    }
    let recorded = desk.lines("recording");
    assert_eq!(lengths(&recorded), [(50, 3), (50, 3), (2, 3), (2, 3), (50, 1), (67, 5)]);
    assert_eq!(predicted_hits(&recorded), [0, 48, 0, 0, 0, 0]);
    for line in &recorded[1..] {
        let keys: Vec<_> = line.as_object().unwrap().keys().collect();
        assert_eq!(keys, ["arrival_s", "input_tokens", "output_tokens", "blocks"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_leaves_is_recorded_with_the_tokens_that_it_got() {
    let desk = Desk::new();
    let server = desk.serve("--record recording --max-num-seqs 1");
    // One answer runs at a time, so the last is far from its start when the client leaves.
    let body =
        json!({"prompt": "hello", "n": 16, "max_tokens": 4000, "ignore_eos": true, "stream": true});
    let mut response = post(&server, "completions", body).await;
    response.chunk().await.unwrap();
    drop(response);
    wait_until(|| desk.read("recording").matches('\n').count() == 17);
    let recorded = lengths(&desk.lines("recording"));
    assert!(recorded[0].1 > 0 && recorded[15].1 < 4000, "{recorded:?}");
}

#[test]
fn a_file_that_cannot_take_the_recording_is_refused_before_the_model_is_looked_for() {
    let desk = Desk::new();
    desk.write("earlier", "precious");
    for (file, said) in [("earlier", "not empty"), ("no/folder", "No such file")] {
        let error = desk.error(&format!("serve ./no-model --port 0 --record {file}"));
        assert_says(&error, &["cannot record to", file, said]);
    }
    assert_eq!(desk.read("earlier"), "precious");
}
