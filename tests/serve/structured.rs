//! Grammars, on a model with random weights: nothing but the masks can make its answers valid.

use serde_json::{Value, json};
use terrace_server::{CallFormat, ReasoningFormat};

use crate::client::{Client, with};
use crate::process::{Served, TINY};
use crate::scripted::{Setup, saying};
use crate::tools::{answer, tool};

const CHAT: &str = "/v1/chat/completions";

fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {"n": {"type": "integer", "minimum": 10, "maximum": 99}, "kind": {"$ref": "#/$defs/kind"}},
        "required": ["n", "kind"],
        "additionalProperties": false,
        "$defs": {"kind": {"enum": ["é", "</s>"]}},
    })
}

#[track_caller]
fn assert_valid(text: &Value) {
    let found: Value = text.as_str().unwrap().parse().unwrap_or_else(|_| panic!("{text}"));
    let fits = (10..100).contains(&found["n"].as_i64().unwrap())
        && ["é", "</s>"].contains(&found["kind"].as_str().unwrap());
    assert!(fits && found.as_object().unwrap().len() == 2, "{found}");
}

fn format(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}})
}

fn object_of(properties: usize) -> Value {
    let properties = (0..properties).map(|at| (format!("p{at}"), json!({"type": "integer"})));
    json!({"type": "object", "properties": Value::from_iter(properties)})
}

fn ask(more: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": "?"}], "seed": 1}), more)
}

async fn contents(client: &Client, more: Value, finish: &str) -> Vec<Value> {
    let reply = client.post(CHAT, ask(more)).await;
    let content = |choice: &Value| {
        assert_eq!(choice["finish_reason"], finish, "{choice}");
        choice["message"]["content"].clone()
    };
    reply["choices"].as_array().unwrap().iter().map(content).collect()
}

#[tokio::test]
async fn answers_fit_their_schema_through_preemption_and_pools() {
    let pools = "--prefill-workers 1 --decode-workers 2 --min-prefill-tokens 1 --block-size 4";
    for flags in ["--kv-device 256tok", pools] {
        let server = Served::dummy(flags);
        let body = with(format(schema()), json!({"n": 24, "max_tokens": 220, "temperature": 2}));
        let free = server.complete(json!({"prompt": "?", "max_tokens": 100}));
        let (answers, free) = tokio::join!(contents(&server, body, "stop"), free);
        answers.iter().for_each(assert_valid);
        assert!(answers.iter().any(|other| *other != answers[0]));
        assert_eq!(free["usage"]["completion_tokens"], 100);
        server.until_settled().await;
        assert!(flags == pools || server.metric("vllm:num_preemptions_total").await > 0.0);
    }
}

#[tokio::test]
async fn each_kind_of_structured_output_is_held_to() {
    let server = Served::new(TINY);
    assert_valid(&answer(&server, ask(format(schema()))).await[1]);
    assert_valid(&contents(&server, json!({"guided_json": schema().to_string()}), "stop").await[0]);
    let choice = json!({"structured_outputs": {"choice": ["a \"b\"", "a"]}, "n": 16});
    let mut chosen = contents(&server, choice, "stop").await;
    chosen.retain(|choice| choice != "a" && choice != "a \"b\"");
    assert_eq!(chosen, [Value::Null; 0]);

    let body = json!({"prompt": "?", "guided_regex": "[0-9]{3}/x", "logit_bias": {"70": 100}});
    let text = server.complete(body).await["choices"][0]["text"].take();
    assert!(text.as_str().unwrap().strip_suffix("/x").unwrap().parse::<u16>().is_ok(), "{text}");

    let object = json!({"response_format": {"type": "json_object"}, "max_tokens": 1});
    assert_eq!(contents(&server, object, "length").await, ["{"]);
}

#[tokio::test]
async fn a_forced_call_names_a_tool_and_fits_its_parameters_in_every_format() {
    for parser in ["hermes", "llama3_json", "granite", "mistral", "qwen3_coder", "gemma4"] {
        let server = Served::dummy(&format!("--tool-call-parser {parser}"));
        let tools = [tool("f", schema()), tool("f_2", Value::Null)];
        let named = json!({"type": "function", "function": {"name": "f"}});
        let found = answer(&server, ask(json!({"tools": tools, "tool_choice": named}))).await;
        assert_eq!(
            (&found[1], &found[2][0][0], &found[3]),
            (&json!(""), &json!("f"), &json!("tool_calls"))
        );
        assert_valid(&found[2][0][1]);

        let body = ask(json!({"tools": tools, "tool_choice": "required", "n": 16}));
        let mut names = std::collections::BTreeSet::new();
        for choice in server.post(CHAT, body).await["choices"].as_array().unwrap() {
            let call = &choice["message"]["tool_calls"][0]["function"];
            match call["name"].as_str().unwrap() {
                "f" => assert_valid(&call["arguments"]),
                _ => assert_eq!(
                    call["arguments"].as_str().unwrap().parse::<Value>().unwrap(),
                    json!({})
                ),
            }
            names.insert(call["name"].to_string());
        }
        assert_eq!(names.len(), 2);
    }
}

/// The scripted backend ignores masks, so the server's own check tells what a grammar allows.
async fn allows(format: CallFormat, more: Value, text: &str) -> bool {
    let mut setup = Setup::roomy();
    (setup.options.reasoning_format, setup.options.call_format) =
        (Some(ReasoningFormat::Think), Some(format));
    let (client, _) = setup.start("script", text.as_bytes()).await;
    let response = client.send(CHAT, &with(ask(more), json!({"max_tokens": text.len()}))).await;
    let (allowed, reply) = (response.status() == 200, response.text().await.unwrap());
    assert!(allowed || reply.contains("grammar_failed"), "{reply}");
    client.until_settled().await;
    allowed
}

#[tokio::test]
async fn an_optional_property_that_refers_to_an_impossible_value_is_left_out() {
    for never in [json!(false), json!({"type": "object", "oneOf": [{"type": "string"}]})] {
        let properties = json!({"x": {"$ref": "#/$defs/never"}});
        let schema = json!({"type": "object", "properties": properties, "$defs": {"never": never}});
        for (text, is_valid) in [("{}", true), (r#"{"x":"a"}"#, false)] {
            assert_eq!(allows(CallFormat::Hermes, format(schema.clone()), text).await, is_valid);
        }
    }
}

#[tokio::test]
async fn reasoning_and_text_are_free_where_they_should_be_and_nowhere_else() {
    let call = |n| {
        format!(
            "<tool_call>\n{{\"name\": \"f\", \"arguments\": {{\"n\": {n}, \"kind\": \"é\"}}}}\n</tool_call>"
        )
    };
    let mut strict = tool("f", schema());
    strict["function"]["strict"] = true.into();
    let auto = json!({"tools": [strict]});
    let both = with(auto.clone(), format(schema()));
    let valid = r#"{"n": 11, "kind": "é"}"#;
    for (more, text, allowed) in [
        (format(schema()), format!("<think>\n{{ any <b>\n</think>\n\n{valid}"), true),
        (format(schema()), valid.into(), true),
        (format(schema()), format!("So: {valid}"), false),
        (auto.clone(), format!("<think>a</think>Wait.\n{}\n{} ok", call(11), call(12)), true),
        (auto.clone(), "No <tool> needed.".into(), true),
        (auto, format!("Wait.\n{}", call(7)), false),
        (both.clone(), call(11), true),
        (both.clone(), valid.into(), true),
        (both, "Wait.".into(), false),
    ] {
        assert_eq!(allows(CallFormat::Hermes, more, &text).await, allowed, "{text}");
    }

    let call = |n| format!(r#"{{"name": "f", "parameters": {{"n": {n}, "kind": "é"}}}}"#);
    for (text, allowed) in [(call(11), true), (" No {call}.".into(), true), (call(7), false)] {
        let more = json!({"tools": [strict]});
        assert_eq!(allows(CallFormat::Llama3, more, &text).await, allowed, "{text}");
    }
}

#[tokio::test]
async fn granite_and_mistral_calls_are_held_to_their_schema_however_they_start() {
    use CallFormat::{Granite, Mistral, MistralArgs};
    let mut strict = tool("f", schema());
    strict["function"]["strict"] = true.into();
    let auto = json!({"tools": [strict]});
    let named = json!({"tools": [strict], "tool_choice": {"function": {"name": "f"}}});
    let or_list = with(auto.clone(), format(json!({"type": "array"})));
    let item = r#"{"name": "f", "arguments": "#;
    for (calls, more, before, after) in [
        (Granite, &auto, format!("Wait.<|tool_call|>[{item}"), "}]"),
        (Granite, &auto, format!("<tool_call>[{item}"), "}]"),
        (Granite, &auto, format!(" [\n{item}"), "}]"),
        (Granite, &auto, format!("<think>a</think>[{item}"), "}]"),
        (Granite, &named, format!("<|tool_call|>[{item}"), "}]"),
        (Granite, &or_list, format!("<|tool_call|>[{item}"), "}]"),
        (Mistral, &auto, format!("Wait.[TOOL_CALLS][{item}"), r#", "id": "abc123XYZ"}]"#),
        (Mistral, &named, format!("[TOOL_CALLS] [{item}"), "}]"),
        (Mistral, &or_list, format!("[TOOL_CALLS][{item}"), "}]"),
        (MistralArgs, &auto, "Wait.[TOOL_CALLS]f[ARGS]".into(), ""),
        (MistralArgs, &named, "[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]".into(), ""),
        (MistralArgs, &or_list, "[TOOL_CALLS]f[ARGS]".into(), ""),
    ] {
        for (n, allowed) in [(11, true), (7, false)] {
            let text = format!(r#"{before}{{"n": {n}, "kind": "é"}}{after}"#);
            assert_eq!(allows(calls, more.clone(), &text).await, allowed, "{text}");
        }
    }
    for calls in [Granite, Mistral, MistralArgs] {
        assert!(allows(calls, auto.clone(), "[1] No [{call}].").await, "{calls:?}");
        assert!(allows(calls, or_list.clone(), "[1, {}]").await, "{calls:?}");
        assert!(!allows(calls, named.clone(), "No call.").await, "{calls:?}");
    }
}

#[tokio::test]
async fn the_timing_backend_follows_a_grammar() {
    let server = Served::new("Llama-3.1-8B --backend timing --hardware h100");
    let body = with(format(schema()), json!({"n": 4}));
    contents(&server, body, "stop").await.iter().for_each(assert_valid);
}

#[tokio::test]
async fn a_schema_that_cannot_be_held_to_is_refused_with_the_cause() {
    let client = saying(b"a").await;
    let deep = (0..64).fold(json!({}), |items, _| json!({"items": items}));
    for (more, cause) in [
        (format(deep), "too deep"),
        (format(json!({"enum": (0..40_000).collect::<Vec<_>>()})), "too large"),
        (format(object_of(501)), "501 properties"),
        (format(json!({"properties": {"k".repeat(8192): {}}})), "the keys that lead"),
        (format(json!({"$ref": "k".repeat(1025)})), "may have 1024 bytes"),
        (format(json!({"$ref": "#"})), "allows no token"),
        (format(json!({"contains": {}, "maxContains": 1})), "ontains` of"),
        (format(json!({"$ref": "#/$defs/missing"})), "missing"),
        (format(json!({"$ref": "other.json"})), "other.json"),
        (format(json!({"type": "integer", "minimum": 2, "maximum": 1})), "Unsatisfiable"),
        (format(json!([])), "must be an object"),
        (json!({"response_format": {"type": "yaml"}}), "yaml"),
        (json!({"response_format": {"type": "json_schema"}}), "`json_schema` is required"),
        (json!({"guided_regex": "("}), "regex"),
        (json!({"structured_outputs": {"grammar": "root ::= x"}}), "not supported"),
        (with(format(json!({})), json!({"guided_choice": ["a"]})), "cannot be used with"),
        (with(format(json!({})), json!({"min_tokens": 1})), "min_tokens"),
    ] {
        let error = client.refused(400, CHAT, ask(more)).await;
        assert!(error["message"].as_str().unwrap().contains(cause), "{cause}: {error}");
    }
}

#[tokio::test]
async fn schemas_at_the_limits_work() {
    let text = r#"{"p0": 1, "p7": 2, "p499": 3}"#;
    assert_eq!(
        contents(&saying(text.as_bytes()).await, format(object_of(500)), "stop").await,
        [text]
    );

    // The longest chain of references that fits would overflow an ordinary stack.
    let link = |at: usize| (format!("{at}"), json!({"$ref": format!("#/$defs/{}", at + 1)}));
    let last = [("4000".into(), json!({"const": 1}))];
    let chain =
        json!({"$ref": "#/$defs/0", "$defs": Value::from_iter((0..4000).map(link).chain(last))});
    assert_eq!(contents(&saying(b"1").await, format(chain), "stop").await, ["1"]);
}
