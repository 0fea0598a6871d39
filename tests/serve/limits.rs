//! What one request may cost, and that others go on meanwhile.

use futures::future::join_all;
use serde_json::{Value, json};
use terrace_scheduler::Limits;
use terrace_server::MAX_BODY_BYTES;

use crate::client::{Client, prompt, with};
use crate::process::{Served, TINY};
use crate::scripted::Setup;
use crate::tools::tool;

const COMPLETIONS: &str = "/v1/completions";
const CHAT: &str = "/v1/chat/completions";
/// A context of 131,072 tokens, and steps that take a few milliseconds.
const MODELLED: &str = "Llama-3.1-8B --backend timing --hardware gb300";

fn ask(more: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": "?"}]}), more)
}

fn object_of(properties: usize) -> Value {
    let properties = (0..properties).map(|at| (format!("p{at}"), json!({"type": "integer"})));
    json!({"type": "object", "properties": Value::from_iter(properties)})
}

/// `before`, a list of `count` times `item`, and `after`.
fn repeat(before: &str, item: &str, count: usize, after: &str) -> String {
    format!("{before}[{}{item}]{after}", format!("{item},").repeat(count - 1))
}

/// Checks that a body gets a 400 that names `param` and has `limit` in its message.
async fn assert_refused(
    client: &Client,
    route: &str,
    body: impl ToString,
    param: &str,
    limit: &str,
) {
    let request = client.http.post(format!("{}{route}", client.url)).body(body.to_string());
    let response = request.send().await.unwrap();
    assert_eq!(response.status(), 400, "{param}: {limit}");
    let error = response.json::<Value>().await.unwrap()["error"].take();
    assert!(error["message"].as_str().unwrap().contains(limit), "{limit}: {error}");
    assert!(error["param"].as_str().unwrap().starts_with(param), "{param}: {error}");
}

/// The bounds are several times what is needed, and a fraction of what the fault took.
#[track_caller]
fn assert_peak_below(server: &Served, mib: usize) {
    match server.peak_mib() {
        Some(peak) => assert!(peak < mib, "it took {peak} MiB"),
        None => crate::skip("only Linux tells a process's peak memory"),
    }
}

#[tokio::test]
async fn many_choices_with_logprobs_and_no_length_end_when_the_reply_is_full() {
    let server = Served::new(MODELLED);
    let body = ask(json!({"n": 128, "logprobs": true, "top_logprobs": 20}));
    let mut response = server.send(CHAT, &body).await;
    assert_eq!(response.status(), 200);
    // All of it would be 150 MB.
    let mut start = Vec::new();
    while start.len() < 1000 {
        start.extend(response.chunk().await.unwrap().unwrap());
    }
    let start = String::from_utf8_lossy(&start);
    assert!(start.contains(&format!(r#""completion_tokens":{}"#, (1 << 21) / 21)), "{start}");
    server.until_settled().await;
    assert_peak_below(&server, 256);
}

#[tokio::test]
async fn the_logprobs_of_a_long_prompt_are_the_same_whole_and_in_the_chunks_of_a_stream() {
    let server = Served::new(MODELLED);
    let body = json!({"prompt": prompt(1, 1300), "echo": true, "logprobs": 3, "max_tokens": 0});
    let whole = server.complete(body.clone()).await["choices"][0].take();
    let mut chunks = server.stream(COMPLETIONS, body).await;
    let parts: Vec<_> = chunks.iter_mut().map(|chunk| chunk["choices"][0].take()).collect();
    let finishes: Value = parts.iter().map(|part| part["finish_reason"].clone()).collect();
    assert_eq!(finishes, json!([null, null, "length"]));
    assert_eq!(parts[0]["text"], whole["text"]);
    for column in ["tokens", "token_logprobs", "top_logprobs", "text_offset"] {
        let cells = parts.iter().flat_map(|part| part["logprobs"][column].as_array().unwrap());
        let cells: Vec<_> = cells.cloned().collect();
        assert_eq!((cells.len(), &Value::from(cells)), (1300, &whole["logprobs"][column]));
    }
}

#[tokio::test]
async fn a_body_of_countless_small_values_is_refused_before_they_are_built() {
    let server = Served::new(MODELLED);
    let fill = |before, item: &str, after| {
        repeat(before, item, (MAX_BODY_BYTES - 200) / (item.len() + 1), after)
    };
    let call = r#"{"messages":[{"role":"assistant","tool_calls":[{"function":{"name":"f","arguments":"{\"a\":"#;
    let hidden = format!(r#"{call}{{\"$serde_json::private::RawValue\":\"[0]\"}}}}"}}}}]}}]}}"#);
    let keys: Vec<_> = (0..300_000).map(|key| format!(r#""{key}":0"#)).collect();
    let values = "250000 JSON values";
    for (route, body, param, limit) in [
        (CHAT, fill(r#"{"extra":"#, "[0]", "}"), "extra", values),
        (CHAT, fill(r#"{"messages":"#, r#"{"":0}"#, "}"), "messages", values),
        (CHAT, fill(call, "[0]", r#"}"}}]}]}"#), "messages[0].tool_calls[0]", values),
        (CHAT, hidden, "messages[0].tool_calls[0]", "reserved"),
        (CHAT, format!("{{{}}}", keys.join(",")), "250000", values),
        (CHAT, format!(r#"{{"extra":{}{}}}"#, "[".repeat(999), "]".repeat(999)), "extra", "limit"),
        (COMPLETIONS, fill(r#"{"prompt":"#, "[0]", "}"), "prompt", "at most 1024 prompts"),
        (COMPLETIONS, fill(r#"{"prompt":"#, "0", "}"), "prompt", "131072 tokens"),
        ("/v1/kv/lookup", fill(r#"{"prompt":"#, "0", "}"), "prompt", "131072 tokens"),
        ("/detokenize", fill(r#"{"tokens":"#, "0", "}"), "tokens", "524288 tokens"),
    ] {
        assert_refused(&server, route, body, param, limit).await;
    }
    assert_peak_below(&server, 256);
}

#[tokio::test]
async fn each_cost_past_its_limit_is_refused_with_the_limit() {
    let server = Served::new(MODELLED);
    let tools = |count, schema: Value| -> Vec<_> {
        (0..count).map(|at| tool(&format!("f{at}"), schema.clone())).collect()
    };
    let messages = vec![json!({"role": "user", "content": ""}); 32_769];
    let text = "a".repeat(100_000);
    for (route, body, param, limit) in [
        (CHAT, json!({"messages": messages}), "messages", "32768 messages"),
        (CHAT, ask(json!({"tools": tools(1025, Value::Null)})), "tools", "1024 tools"),
        (COMPLETIONS, json!({"prompt": vec!["?"; 9], "n": 128}), "prompt", "at most 8 prompts"),
        (COMPLETIONS, json!({"prompt": vec![&text; 3], "n": 128}), "n", "33554432 prompt tokens"),
        (COMPLETIONS, json!({"prompt": [text, text], "n": 128, "echo": true}), "echo", "16777216"),
        (
            COMPLETIONS,
            json!({"prompt": "?", "n": 128, "logprobs": 20, "min_tokens": 999}),
            "logprobs",
            "2097152",
        ),
        ("/tokenize", json!({"prompt": " ".repeat(3 << 20)}), "prompt", "2097152 bytes"),
        ("/detokenize", json!({"tokens": vec![99_999; 400_000]}), "tokens", "2097152 bytes"),
    ] {
        assert_refused(&server, route, body, param, limit).await;
    }
    let large = tools(17, json!({"properties": {"a": {"const": " t299".repeat(13_000)}}}));
    let (roomy, _) = Setup::roomy().start("script", b"a").await;
    let body = ask(json!({"tools": large, "tool_choice": "required"}));
    assert_refused(&roomy, CHAT, body, "tools", "together is 1048576 bytes").await;
}

#[tokio::test]
async fn an_agent_with_300_tools_and_a_long_history_is_served() {
    let server = Served::new(MODELLED);
    let field = json!({"type": "string", "description": "What it is for. ".repeat(10)});
    let schema = json!({"type": "object", "properties": {"a": field, "b": field, "c": field}});
    let tools: Vec<_> = (0..300).map(|at| tool(&format!("f{at}"), schema.clone())).collect();
    let call = json!({"id": "1", "function": {"name": "f1", "arguments": r#"{"a": "b"}"#}});
    let turn = [
        json!({"role": "assistant", "tool_calls": [call]}),
        json!({"role": "tool", "tool_call_id": "1", "content": " t299".repeat(100)}),
    ];
    let messages: Vec<_> = turn.iter().cycle().take(2000).collect();
    let body =
        json!({"messages": messages, "tools": tools, "tool_choice": "required", "max_tokens": 2});
    let (roomy, _) = Setup::roomy().start("script", b"<tool_call>").await;
    assert!(
        roomy.post(CHAT, body.clone()).await["usage"]["prompt_tokens"].as_u64() > Some(300_000)
    );

    // The binary also tries the grammar under its limits. Short descriptions fit its context.
    let tools: Vec<_> = (0..300).map(|at| tool(&format!("f{at}"), object_of(6))).collect();
    let body = with(body, ask(json!({"tools": tools})));
    assert_eq!(server.post(CHAT, body).await["usage"]["completion_tokens"], 2);
}

#[tokio::test]
async fn a_template_is_stopped_when_it_writes_or_loops_too_much() {
    let template = "{% for _ in range(rounds) %}{{ text }}{{ nested | tojson(indent=200) if nested }}\
        {% set _ = text * size if size %}{% endfor %}";
    let (mut setup, file) = (Setup::roomy(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, template).unwrap();
    setup.tokenizer.use_template(file.path()).unwrap();
    let (client, _) = setup.start("script", b"a").await;
    let nested = (0..100).fold(json!(vec![0; 2000]), |inner, _| json!([inner]));
    for (variables, limit) in [
        (json!({"rounds": 100_000, "text": "a".repeat(999)}), "the limit for a body of this size"),
        (json!({"rounds": 9999, "text": "a".repeat(600_000)}), "over 8388608 bytes"),
        (json!({"rounds": 1, "nested": nested}), "over 16777216 bytes"),
        (json!({"rounds": 999, "text": "aaaaaaaaaa", "size": 1_000_000}), "30000000 steps"),
    ] {
        let body = ask(json!({"chat_template_kwargs": variables}));
        assert_refused(&client, "/tokenize", body, "messages", limit).await;
    }
}

/// Each definition holds two copies of the one before it.
fn doubling_schema(levels: usize) -> Value {
    let level = |at: usize| {
        let copy = json!({"type": "array", "$ref": format!("#/$defs/{at}")});
        let pair = json!({"type": "object", "properties": {"a": copy, "b": copy}});
        ((at + 1).to_string(), json!({"type": "array", "items": pair}))
    };
    let first = [("0".to_owned(), json!({"type": "array"}))];
    let definitions = Value::from_iter(first.into_iter().chain((0..levels).map(level)));
    json!({"$ref": format!("#/$defs/{levels}"), "$defs": definitions})
}

#[tokio::test]
async fn a_small_schema_that_would_take_all_memory_or_minutes_is_refused() {
    let server = Served::dummy("");
    let cubic = with(object_of(500), json!({"minProperties": 1, "additionalProperties": false}));
    for schema in [doubling_schema(40), cubic] {
        let body = ask(json!({"guided_json": schema}));
        assert_refused(&server, CHAT, body, "guided_json", "2 seconds and 256 MiB").await;
    }
    assert_peak_below(&server, 256);
    for schema in [doubling_schema(3), object_of(500)] {
        server.post(CHAT, ask(json!({"guided_json": schema, "max_tokens": 1}))).await;
    }
}

#[tokio::test]
async fn a_schema_that_forces_text_without_end_costs_only_the_text_that_is_written() {
    let server = Served::dummy("");
    let pair = |first| json!({"type": "array", "prefixItems": [first, {"$ref": "#/$defs/a"}], "minItems": 2});
    let more = json!({
        "$defs": {"a": pair(json!({"const": "x".repeat(2000)}))},
        "x-guidance": {"whitespace_flexible": false, "whitespace_pattern": null},
    });
    let body = json!({"guided_json": with(pair(json!({"enum": [1, 2]})), more), "max_tokens": 9});
    let reply = server.post(CHAT, ask(body)).await;
    assert_eq!(&reply["choices"][0]["message"]["content"].as_str().unwrap()[2..], r#",["xxxx"#);
    assert_peak_below(&server, 256);
}

#[tokio::test]
async fn requests_pass_more_waiting_schemas_than_there_are_threads() {
    rlimit::increase_nofile_limit(4096).unwrap();
    let server = Served::new(TINY);
    let costly = |at: usize| {
        let schema = with(object_of(400), json!({"title": at.to_string()}));
        let (client, body) =
            (Client::clone(&server), ask(json!({"guided_json": schema, "max_tokens": 1})));
        tokio::spawn(
            async move { drop(client.http.post(client.url + CHAT).json(&body).send().await) },
        )
    };
    let flood: Vec<_> = (0..700).map(costly).collect();
    let open = async || server.metric("terrace_connections").await;
    crate::client::until("the flood has arrived", async || open().await > 650.0).await;
    for more in [json!({}), json!({"guided_json": object_of(1)})] {
        server.post(CHAT, ask(with(more, json!({"max_tokens": 1})))).await;
    }
    assert!(flood.iter().filter(|request| request.is_finished()).count() < 100);
    flood.iter().for_each(|request| request.abort());
    join_all(flood).await;
}

#[tokio::test]
async fn the_choices_of_one_request_leave_places_for_others() {
    let mut setup = Setup::roomy();
    setup.limits = Limits { max_num_seqs: 8, max_queued: 64, ..setup.limits };
    let (client, _) = setup.start("script", b"a").await;
    let endless = json!({"prompt": "?", "n": 32, "max_tokens": 500_000});
    let greedy = client.send(COMPLETIONS, &endless);
    let other = async {
        client.until_metric("vllm:num_requests_running", 6.0).await;
        assert_eq!(client.metric("vllm:num_requests_waiting").await, 26.0);
        client.complete(json!({"prompt": "?", "n": 2, "max_tokens": 3})).await
    };
    tokio::select! {
        _ = greedy => panic!("the other request waited for all of it"),
        reply = other => assert_eq!(reply["usage"]["completion_tokens"], 6),
    }
    client.until_metric("terrace_requests_cancelled_total", 32.0).await;
    client.until_metric("vllm:num_requests_waiting", 0.0).await;
    client.until_settled().await;

    let reply = client.complete(json!({"prompt": ["a", "b"], "n": 32, "max_tokens": 3})).await;
    assert_eq!(reply["usage"]["completion_tokens"], 64 * 3);
}
