//! OpenTelemetry's spans, LiteLLM's logs, and the text that a replay can send.

use std::sync::Arc;

use serde_json::{Value, json};
use terrace_traces::read::{Format, ReadOptions, Source};
use terrace_traces::stats::Stats;
use terrace_traces::{TextPrompt, Trace};

use crate::{assert_says, blocks, error, read, read_with, rows, turns};

/// Unix time at the start of the logs.
const EPOCH_S: f64 = 1_760_000_000.0;

fn jsonl(lines: &[Value]) -> String {
    lines.iter().map(|line| format!("{line}\n")).collect()
}

/// The tokens with which each request starts as some earlier one does.
fn shared(trace: &Trace) -> Vec<usize> {
    let blocks = blocks(trace);
    let common =
        |one: &[usize], other: &[usize]| one.iter().zip(other).take_while(|(a, b)| a == b).count();
    let longest = |at: usize| blocks[..at].iter().map(|other| common(other, &blocks[at])).max();
    (0..blocks.len()).map(|at| 16 * longest(at).unwrap_or(0)).collect()
}

/// Each request as it would be sent.
fn bodies(file: &str) -> Vec<Value> {
    let (trace, _) =
        read_with(file, &ReadOptions { keep_text: true, ..ReadOptions::default() }).unwrap();
    let parse = |json: &Arc<str>| json.parse::<Value>().unwrap();
    let texts = trace.requests().iter().map(|request| request.text.as_deref());
    let body = |text: &terrace_traces::Text| {
        let mut body = parse(&text.fields);
        match &text.prompt {
            TextPrompt::Messages(messages) => {
                body["messages"] = messages.iter().map(parse).collect()
            }
            TextPrompt::Completion(prompt) => body["prompt"] = parse(prompt),
        }
        body
    };
    texts.map(|text| text.map_or(Value::Null, body)).collect()
}

/// One exchange with a tool, as a chat has it.
fn chat_with_tool(id: &str) -> Value {
    let function = json!({"name": "ls", "arguments": r#"{"dir":"."}"#});
    json!({
        "tools": [{"type": "function", "function": {"name": "ls", "parameters": {"type": "object"}}}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "What is here?"},
            {"role": "assistant", "content": "", "tool_calls": [{"id": id, "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": id, "content": "a.txt"},
        ],
    })
}

fn any_value(value: &Value) -> Value {
    match value {
        Value::String(text) => json!({"stringValue": text}),
        Value::Number(number) if number.is_f64() => json!({"doubleValue": number}),
        Value::Number(number) => json!({"intValue": number.to_string()}),
        Value::Array(items) => {
            json!({"arrayValue": {"values": items.iter().map(any_value).collect::<Value>()}})
        }
        _ => json!({"kvlistValue": {"values": key_values(value)}}),
    }
}

fn key_values(object: &Value) -> Value {
    let pairs = object.as_object().unwrap().iter();
    pairs.map(|(key, value)| json!({"key": key, "value": any_value(value)})).collect()
}

/// A span whose ids are written `trace/span/parent`.
fn span(ids: &str, (from_s, to_s): (u64, u64), attributes: Value) -> Value {
    let ids: Vec<_> = ids.split('/').collect();
    let nanos = |seconds: u64| ((EPOCH_S as u64 + seconds) * 1_000_000_000).to_string();
    json!({
        "traceId": ids[0], "spanId": ids[1], "parentSpanId": ids.get(2).unwrap_or(&""), "kind": 3,
        "startTimeUnixNano": nanos(from_s), "endTimeUnixNano": nanos(to_s),
        "attributes": key_values(&attributes),
    })
}

fn usage(input: u32, output: u32, more: Value) -> Value {
    let mut attributes = json!({
        "gen_ai.operation.name": "chat",
        "gen_ai.usage.input_tokens": input,
        "gen_ai.usage.output_tokens": output,
    });
    attributes.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    attributes
}

fn export(spans: &[Value]) -> Value {
    json!({"resourceSpans": [{"resource": {}, "scopeSpans": [{"spans": spans}, {}]}]})
}

#[test]
fn spans_give_conversations_pauses_and_cached_tokens() {
    let of = |conversation: &str, cached: u32| json!({"gen_ai.conversation.id": conversation, "gen_ai.usage.cache_read.input_tokens": cached});
    let old_names = json!({"gen_ai.usage.prompt_tokens": 64, "gen_ai.usage.completion_tokens": 5});
    let spans = [
        span("c/3", (12, 14), usage(1500, 30, of("x", 0))),
        span("a/1", (0, 2), usage(1000, 10, of("x", 0))),
        span("b/2", (5, 6), usage(1200, 20, of("x", 992))),
        span("d/4", (7, 8), usage(900, 40, of("y", 512))),
        span("e/5", (9, 10), old_names),
        span(
            "e/6",
            (9, 10),
            json!({"gen_ai.operation.name": "embeddings", "gen_ai.usage.input_tokens": 9}),
        ),
        span("e/7", (9, 10), json!({"gen_ai.operation.name": "chat", "error.type": "timeout"})),
        span("e/8", (9, 10), json!({"http.request.method": "GET"})),
    ];
    let file = jsonl(&[export(&spans[..3]), export(&spans[2..])]);
    let (trace, origin) = read(&file);
    assert_eq!(origin.format, Format::OpenTelemetry);
    let seconds = [(0, 1000, 10), (5, 1200, 20), (7, 900, 40), (9, 64, 5), (12, 1500, 30)];
    assert_eq!(rows(&trace), seconds.map(|(s, input, output)| (s * 1_000_000, input, output)));
    assert_eq!(turns(&trace), [None, Some((0, Some(3000))), None, None, Some((1, Some(6000)))]);
    // The last turn had left the server's cache, and would hit one without limit.
    assert_eq!(shared(&trace), [0, 992, 512, 0, 1200]);
    let left_out =
        ["exported twice", "embeddings, passed over: 1", "as failed ones are", "no model calls"];
    assert_says(&origin.notes.join("\n"), &left_out);

    let stats = Stats::read(Source::Bytes(file.as_bytes()), &ReadOptions::default(), None).unwrap();
    assert_eq!(
        (stats.logged_hit_ratio, stats.ideal_hit_ratio),
        (Some(1504.0 / 4664.0), Some(2704.0 / 4664.0))
    );
    assert_eq!(read(format!("{:#}", export(&spans))).0, trace);
}

#[test]
fn a_call_is_counted_once_and_joins_the_conversation_of_its_agent() {
    let none = || json!({});
    let agent = || {
        usage(
            9999,
            99,
            json!({"gen_ai.operation.name": "invoke_agent", "gen_ai.conversation.id": "x"}),
        )
    };
    let spans = [
        span("a/1", (0, 9), agent()),
        span("a/2/1", (0, 1), usage(100, 1, none())),
        // The server's span of the same call, below that of the HTTP request.
        span("a/3/2", (0, 1), none()),
        span("a/4/3", (0, 1), usage(100, 1, none())),
        span("b/1", (10, 19), agent()),
        // A framework's span around two calls.
        span("b/2/1", (10, 14), usage(500, 5, none())),
        span("b/3/2", (10, 11), usage(200, 2, none())),
        span("b/4/2", (13, 14), usage(300, 3, none())),
        span("c/1/2", (20, 21), usage(8, 1, none())),
        span("c/2/3", (20, 21), none()),
        span("c/3/2", (20, 21), none()),
    ];
    let (trace, _) = read(export(&spans).to_string());
    assert_eq!(rows(&trace).iter().map(|row| row.1).collect::<Vec<_>>(), [100, 200, 300, 8]);
    assert_eq!(turns(&trace), [None, Some((0, Some(9000))), Some((1, Some(2000))), None]);
}

#[test]
fn a_spans_messages_become_a_chat_whether_they_are_structured_or_a_string() {
    let content = json!({
        "gen_ai.system_instructions": [{"type": "text", "content": "Be brief."}],
        "gen_ai.tool.definitions": [{"type": "function", "name": "ls", "parameters": {"type": "object"}}],
        "gen_ai.input.messages": [
            {"role": "user", "parts": [{"type": "text", "content": "What is here?"}]},
            {"role": "assistant", "parts": [
                {"type": "reasoning", "content": "Look."},
                {"type": "tool_call", "id": "c1", "name": "ls", "arguments": {"dir": "."}}]},
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "a.txt"}]},
        ],
    });
    let strings = content
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| (key.clone(), Value::from(value.to_string())));
    let cut = json!({"gen_ai.input.messages": r#"[{"role":"user","parts":[{"ty"#});
    let spans = [(content.clone(), "a/1"), (strings.collect(), "b/1"), (cut, "c/1")]
        .map(|(content, ids)| span(ids, (0, 1), usage(80, 1, content)));
    assert_eq!(
        bodies(&export(&spans).to_string()),
        [chat_with_tool("c1"), chat_with_tool("c1"), Value::Null]
    );
}

#[test]
fn spans_that_cannot_be_read_are_named() {
    let one = |attributes| export(&[span("a/1", (0, 1), attributes)]).to_string();
    assert_says(
        &error(one(json!({"db.system": "x"}))),
        &["no span is a model call", "gen_ai.usage.input_tokens"],
    );
    let many = one(usage(1, 1, json!({"gen_ai.usage.input_tokens": "many"})));
    assert_says(&error(many), &["line 1", "\"many\""]);
    let undated = one(usage(1, 1, json!({}))).replace("1760000000000000000", "noon");
    assert_says(&error(undated), &["startTimeUnixNano", "nanoseconds"]);
}

fn payload(trace_id: &str, (from_s, to_s): (f64, f64), input: u32, more: Value) -> Value {
    let mut payload = json!({
        "id": "chatcmpl-1", "trace_id": trace_id, "session_id": "", "call_type": "acompletion",
        "status": "success", "cache_hit": null, "prompt_tokens": input, "completion_tokens": 7,
        "startTime": EPOCH_S + from_s, "endTime": EPOCH_S + to_s, "model": "m", "metadata": {},
    });
    payload.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    payload
}

#[test]
fn litellms_cached_tokens_are_read_however_an_export_spells_them() {
    for count in [json!(320), json!(320.0), json!("320")] {
        let usage = json!({"usage_object": {"prompt_tokens_details": {"cached_tokens": count}}});
        let (_, origin) = read(jsonl(&[payload("s", (4.0, 5.0), 400, json!({"metadata": usage}))]));
        assert_eq!(origin.cached_tokens, Some(320), "{count}");
    }
}

#[test]
fn payloads_and_spend_logs_of_litellm_give_the_same_trace() {
    let cached = json!({"usage_object": {"prompt_tokens_details": {"cached_tokens": 320}}});
    let payloads = [
        payload(
            "s",
            (0.0, 1.5),
            320,
            json!({"messages": [{"role": "user", "content": "redacted-by-litellm"}]}),
        ),
        payload(
            "t",
            (1.0, 2.0),
            50,
            json!({"messages": [{"role": "user", "content": "redacted-by-litellm"}]}),
        ),
        payload("s", (4.0, 5.0), 400, json!({"metadata": cached})),
        payload("u", (6.0, 6.0), 0, json!({"status": "failure"})),
        payload("v", (7.0, 7.0), 400, json!({"cache_hit": true})),
        payload("w", (8.0, 9.0), 12, json!({"call_type": "aembedding"})),
    ];
    let (trace, origin) = read(jsonl(&payloads));
    assert_eq!((origin.format, origin.cached_tokens), (Format::LiteLlm, Some(320)));
    assert_eq!(rows(&trace), [(0, 320, 7), (1_000_000, 50, 7), (4_000_000, 400, 7)]);
    assert_eq!(
        (turns(&trace), shared(&trace)),
        (vec![None, None, Some((0, Some(2500)))], vec![0, 0, 320])
    );
    assert_says(
        &origin.notes.join("\n"),
        &["calls that failed", "from its own cache", "embeddings"],
    );

    let row = |payload: &Value| {
        let date = |key: &str| {
            format!("2025-10-09T08:53:{:06.3}Z", payload[key].as_f64().unwrap() - EPOCH_S)
        };
        json!({
            "request_id": "r", "call_type": payload["call_type"], "status": payload["status"],
            "prompt_tokens": payload["prompt_tokens"], "completion_tokens": 7, "messages": {},
            "startTime": date("startTime"), "endTime": date("endTime"), "session_id": payload["trace_id"],
            "cache_hit": if payload["cache_hit"] == true { "True" } else { "None" },
            "metadata": payload["metadata"].to_string(), "proxy_server_request": "{}",
        })
    };
    let page = json!({"data": payloads.iter().map(row).collect::<Value>(), "total": 6});
    assert_eq!(read(page.to_string()).0, trace);
}

#[test]
fn logged_text_shows_prefixes_and_turns_in_the_logs_own_counts() {
    let said = |role: &str, letter: &str, bytes| json!({"role": role, "content": letter.repeat(bytes - role.len())});
    let (system, question) = (said("system", "s", 3000), said("user", "q", 1000));
    let calls = [
        (400, json!([system, question])),
        (400, json!([system, said("user", "r", 1000)])),
        (700, json!([system, question, said("assistant", "a", 100), said("user", "b", 100)])),
        (400, json!([said("system", "t", 3000), question])),
    ];
    let line = |(at, (input, messages)): (u8, (u32, Value))| {
        let from_s = 10.0 * f64::from(at);
        payload(
            &format!("random {at}"),
            (from_s, from_s + 1.0),
            input,
            json!({"messages": messages}),
        )
    };
    let (trace, _) = read(jsonl(&(0..).zip(calls).map(line).collect::<Vec<_>>()));
    // The system prompt is three quarters of the first prompt's text.
    assert_eq!(shared(&trace), [0, 288, 400, 0]);
    assert_eq!(turns(&trace), [None, None, Some((0, Some(19_000))), None]);
}

#[test]
fn the_agents_of_one_session_each_continue_their_own_prompt() {
    let calls = [(0.0, 8000), (2.0, 800), (2.5, 640), (4.0, 960), (6.0, 8800)];
    let calls = calls.map(|(from_s, input)| payload("s", (from_s, from_s + 1.0), input, json!({})));
    let (trace, origin) = read(jsonl(&calls));
    assert_eq!(shared(&trace), [0, 0, 0, 800, 8000]);
    let before: Vec<_> = turns(&trace).iter().map(|turn| turn.map(|turn| turn.0)).collect();
    assert_eq!(before, [None, Some(0), Some(0), Some(2), Some(3)]);
    assert_says(&origin.notes.join("\n"), &["whose prefix is inferred"]);
}

#[test]
fn every_dialect_of_one_request_becomes_the_same_chat() {
    let schema = json!({"type": "object"});
    let anthropic = json!({
        "system": [{"type": "text", "text": "Be brief."}, {"type": "thinking"}],
        "tools": [{"name": "ls", "input_schema": schema}, {"type": "web_search"}],
        "messages": [
            {"role": "user", "content": "What is here?"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "ls", "input": {"dir": "."}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "a.txt"}]}]},
        ],
    });
    let responses = json!({
        "instructions": "Be brief.",
        "tools": [{"type": "function", "name": "ls", "parameters": schema}],
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "What is here?"}]},
            {"type": "function_call", "call_id": "c1", "name": "ls", "arguments": r#"{"dir":"."}"#},
            {"type": "function_call_output", "call_id": "c1", "output": "a.txt"},
        ],
    });
    let chat = chat_with_tool("c1");
    let logged = |more| payload("s", (0.0, 1.0), 50, more);
    for line in [
        logged(
            json!({"proxy_server_request": anthropic.to_string(), "call_type": "anthropic_messages"}),
        ),
        logged(
            json!({"messages": chat["messages"], "model_parameters": {"tools": chat["tools"], "stream": true}}),
        ),
        json!({"custom_id": "1", "url": "/v1/responses", "body": responses}),
        chat.clone(),
    ] {
        assert_eq!(bodies(&line.to_string()), std::slice::from_ref(&chat), "{line}");
    }
}

#[test]
fn each_turn_of_a_conversation_has_the_messages_before_it() {
    let sharegpt = json!({
        "system": "Be brief.",
        "tools": json!([{"name": "ls", "parameters": {"type": "object"}}]).to_string(),
        "conversations": [
            {"from": "human", "value": "What is here?"},
            {"from": "function_call", "value": r#"{"name":"ls","arguments":{"dir":"."}}"#},
            {"from": "observation", "value": "a.txt"},
            {"from": "gpt", "value": "One file."},
        ],
    });
    let chat = chat_with_tool("call00002");
    let mut tuning = chat.clone();
    tuning["messages"]
        .as_array_mut()
        .unwrap()
        .push(json!({"role": "assistant", "content": "One file."}));
    for line in [sharegpt, tuning] {
        let [first, second] = &bodies(&line.to_string())[..] else { panic!("{line}") };
        assert_eq!(
            first["messages"].as_array().unwrap()[..],
            chat["messages"].as_array().unwrap()[..2]
        );
        assert_eq!(*second, chat);
        assert!(read(line.to_string()).0.requests().iter().all(|request| request.text.is_none()));
    }
}

#[test]
fn plain_requests_may_have_times_and_a_log_with_counts_of_its_own_is_not_taken_for_them() {
    let request =
        |time: Value| json!({"timestamp": time, "text_input": "12345678", "output_length": 3});
    let (trace, origin) = read(jsonl(&[request(0.into()), request(250.into())]));
    assert_eq!((origin.format, rows(&trace)), (Format::Requests, vec![(0, 2, 3), (250_000, 2, 3)]));
    assert_says(&error(request(0.25.into()).to_string()), &["--time-unit"]);
    let late = jsonl(&[json!({"prompt": "hi"}), request(5.into())]);
    assert_says(&error(late), &["line 2", "the first of the file has none"]);
    assert_says(&error(request(Value::Null).to_string()), &["timestamp", "missing"]);
    assert_says(&error(r#"{"prompt":"hi","prompt_len":1,"answer_len":2}"#), &["--columns"]);
}

#[test]
fn tokens_written_to_a_cache_are_added_where_the_input_leaves_them_out() {
    for (input, read_tokens, written, whole) in
        [(10, 0, 5000, 5010), (10, 5000, 200, 5210), (300, 200, 200, 700), (5210, 5000, 200, 5210)]
    {
        let cache = json!({
            "gen_ai.usage.cache_read.input_tokens": read_tokens,
            "gen_ai.usage.cache_creation.input_tokens": written,
        });
        let file = export(&[span("a/1", (0, 1), usage(input, 5, cache))]).to_string();
        assert_eq!(rows(&read(file).0), [(0, whole, 5)]);
    }
}

#[test]
fn spans_are_found_among_other_signals_and_in_tempos_answers() {
    let spans = export(&[span("a/1", (0, 1), usage(100, 5, json!({})))]);
    for lines in [
        vec![json!({"resourceMetrics": []}), spans.clone()],
        vec![json!({"resourceLogs": [{"scopeLogs": []}]}), spans.clone()],
        vec![json!({"batches": spans["resourceSpans"]})],
        vec![json!({"trace": spans})],
    ] {
        assert_eq!(rows(&read(jsonl(&lines)).0), [(0, 100, 5)], "{lines:?}");
    }
    assert_says(&error(r#"{"resourceMetrics":[]}"#), &["no span is a model call"]);
}

#[test]
fn short_calls_that_overlap_run_side_by_side() {
    let follows = |first, second| {
        let calls = [first, second].map(|times| payload("s", times, 100, json!({})));
        turns(&read(jsonl(&calls)).0)[1].is_some()
    };
    assert!(!follows((0.0, 0.03), (0.001, 0.031)));
    assert!(follows((0.0, 0.03), (0.028, 0.06)) && follows((0.0, 2.0), (1.96, 3.0)));
    assert!(!follows((0.0, 2.0), (1.9, 3.0)));
}

#[test]
fn a_spend_log_may_leave_out_the_type_of_a_call_and_keep_its_status_in_the_metadata() {
    let (messages, failed) =
        (json!([{"role": "user", "content": "hi"}]), json!({"status": "failure"}));
    let calls = [
        (1, json!({"call_type": "", "messages": messages, "completion_tokens": 0})),
        (2, json!({"call_type": ""})),
        (3, json!({"call_type": "", "completion_tokens": 0})),
        (0, json!({"status": null, "metadata": failed})),
        (0, json!({"status": null, "metadata": failed.to_string()})),
    ];
    let (trace, origin) =
        read(jsonl(&calls.map(|(input, more)| payload("s", (0.0, 1.0), input, more))));
    assert_eq!(rows(&trace), [(0, 1, 0), (0, 2, 7)]);
    assert_says(&origin.notes.join("\n"), &["calls that failed, left out: 2"]);
}
