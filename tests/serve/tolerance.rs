//! Requests as SDKs and agents really send them.

use serde_json::{Value, json};

use crate::client::{Client, with};
use crate::process::{Served, TINY};
use crate::tools::{MISTRAL_ARGS, answer, mistral, rendered, saying, tool};

const CHAT: &str = "/v1/chat/completions";

fn file(name: &str) -> String {
    std::fs::read_to_string(format!("{TINY}/../requests/{name}")).unwrap()
}

fn case(name: &str) -> Value {
    file(&format!("{name}.json")).parse().unwrap()
}

pub(crate) fn held_to(schema: Value) -> Value {
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    json!({"messages": [{"role": "user", "content": "?"}], "response_format": format})
}

/// Whether the grammar of `body` takes `text` for a whole answer.
pub(crate) async fn allows(body: &Value, text: &str) -> bool {
    let body = with(body.clone(), json!({"max_tokens": 999}));
    let response = saying(None, text).await.send(CHAT, &body).await;
    let (allowed, reply) = (response.status() == 200, response.text().await.unwrap());
    assert!(allowed || reply.contains("grammar_failed"), "{reply}");
    allowed
}

#[tokio::test]
async fn what_sdks_add_to_a_request_is_accepted() {
    let server = Served::new(TINY);
    for name in ["history-cut-arguments", "thinking-part", "reasoning-effort", "continue-final"] {
        server.post(CHAT, case(name)).await;
    }
    let client = saying(
        Some("{% for m in messages %}({{ m.reasoning_content }}){{ m.content }}.{% endfor %}"),
        "",
    )
    .await;
    assert_eq!(rendered(&client, case("thinking-part")).await, "()Hi.(A greeting.)Hello.()Bye.");
    assert_eq!(rendered(&client, case("continue-final")).await, "()Name a colour..()The colour is");
    let both = with(case("continue-final"), json!({"add_generation_prompt": true}));
    assert_eq!(client.refused(400, CHAT, both).await["param"], "continue_final_message");
}

#[tokio::test]
async fn a_lone_surrogate_becomes_the_replacement_character() {
    let client: Client = saying(None, "").await;
    for body in [file("lone-surrogate.json"), r#"{"prompt": "trip \udc00"}"#.into()] {
        let sent = client.http.post(format!("{}/tokenize", client.url)).body(body).send();
        let text = client.post("/detokenize", sent.await.unwrap().json().await.unwrap()).await;
        assert!(text["prompt"].as_str().unwrap().contains("trip \u{fffd}"), "{text}");
    }
}

#[tokio::test]
async fn a_stop_string_in_arguments_does_not_finish_the_call() {
    let call = "<tool_call>\n{\"name\": \"write_note\", \"arguments\": {\"text\": \"A vast sea\"}}\n</tool_call>";
    let body = with(case("stop-in-arguments"), json!({"max_tokens": 99}));
    let found = answer(&saying(None, call).await, body).await;
    assert_eq!(found, json!(["", "", [["write_note", "{\"text\": \"A "]], "stop"]));
}

#[tokio::test]
async fn the_user_may_speak_after_a_tool_whatever_turns_the_template_wants() {
    let prompt =
        rendered(&saying(Some(&file("alternating.jinja")), "").await, case("user-after-tool"))
            .await;
    assert!(prompt.contains("cancelled\n</tool_response>\n\nTry again."), "{prompt}");

    let check = "{% for m in messages if m.role != 'tool' and not m.tool_calls %}\
        {{ raise_exception('turns') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}";
    let client = saying(Some(&(check.to_owned() + &mistral(MISTRAL_ARGS))), "").await;
    let prompt = rendered(&client, case("user-after-tool")).await;
    assert!(prompt.ends_with("cancelled[assistant]...[user]Try again."), "{prompt}");
    let messages = ["system", "user", "user"].map(|role| json!({"role": role, "content": "a"}));
    assert_eq!(rendered(&client, json!({"messages": messages})).await, "[user]a\n\na\n\na");
}

#[tokio::test]
async fn the_schemas_of_pydantic_and_zod_are_enforced() {
    let keyed = |names| {
        held_to(
            json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}}),
        )
    };
    let password = held_to(
        json!({"type": "array", "items": {"type": "string", "pattern": r"^(?=.*\d)(?=.*[a-z]).{3,}$"}}),
    );
    let money = json!([{"type": "number"}, {"type": "string", "pattern": r"^0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d*)"}]);
    let duration = json!({"type": "string", "format": "duration", "pattern": r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"});
    for (body, valid, invalid) in [
        (case("zod-record"), r#"{"v": {"a b": "c"}}"#, r#"{"v": {"a": 1}}"#),
        (case("pydantic-path"), r#"{"v": "/a"}"#, r#"{"v": 1}"#),
        (case("pydantic-tagged-union"), r#"{"v": {"k": "b", "y": 1}}"#, r#"{"v": {}}"#),
        (case("pydantic-set"), r#"{"v": ["a", "b"]}"#, r#"{"v": ["a", "a"]}"#),
        (case("pydantic-decimal"), r#"{"total": "-1.50"}"#, r#"{"total": "-."}"#),
        (held_to(json!({"type": "array", "items": {"anyOf": money}})), "[1.5]", r#"["a"]"#),
        (keyed(json!({"enum": ["a.", "b"]})), r#"{"a.": 1}"#, r#"{"ab": 1}"#),
        (keyed(json!({"type": "string", "maxLength": 1})), r#"{"a": 1}"#, r#"{"ab": 1}"#),
        (
            held_to(json!({"type": "object", "propertyNames": {"enum": ["a"]}, "required": ["a"]})),
            r#"{"a": 1}"#,
            r#"{"a": 1, "a": 1}"#,
        ),
        (held_to(json!({"type": "array", "items": duration})), r#"["P1DT2H"]"#, r#"["P"]"#),
        (password, r#"["a1b"]"#, r#"["abc"]"#),
    ] {
        assert!(allows(&body, valid).await, "{valid}");
        assert!(!allows(&body, invalid).await, "{invalid}");
    }
    for (address, is_valid) in [("a.b@c.de", true), ("a..b@c.de", false), (".a@c.de", false)] {
        let call = format!(
            "<tool_call>\n{{\"name\": \"f\", \"arguments\": {{\"to\": \"{address}\"}}}}\n</tool_call>"
        );
        assert_eq!(allows(&case("zod-email-tool"), &call).await, is_valid, "{address}");
    }
}

#[tokio::test]
async fn a_refusal_names_the_property_and_the_keyword() {
    let client = saying(None, "a").await;
    let object = |v| json!({"type": "object", "properties": {"v": v}});
    let three = json!({"a": {}, "b": {}, "c": {}});
    let seven: Value = (0..7).map(|digit| (digit.to_string(), json!({}))).collect();
    let lengths: Value = (0..513).map(|least| json!({"minLength": least})).collect();
    let behind = object(json!({"type": "string", "pattern": "a(?<!b)"}));
    let call = json!({"tools": [tool("f", behind.clone())], "tool_choice": "required", "response_format": null});
    for (body, keyword) in [
        (held_to(behind), "pattern"),
        (with(held_to(json!({})), call), "pattern"),
        (held_to(object(json!({"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}))), "oneOf"),
        (held_to(object(json!({"type": "string", "not": {"format": "date"}}))), "not"),
        (held_to(object(json!({"type": ["str", "null"]}))), "type"),
        (held_to(object(json!({"properties": three, "maxProperties": 2}))), "maxProperties"),
        (held_to(object(json!({"patternProperties": seven}))), "patternProperties"),
        (held_to(object(json!({"contains": {}, "minContains": 1025}))), "contains"),
        (held_to(object(json!({"oneOf": lengths}))), "oneOf"),
    ] {
        let message = client.refused(400, CHAT, body).await["message"].to_string();
        assert!(message.contains(&format!("`{keyword}` of the property `v`")), "{message}");
    }
}

#[tokio::test]
async fn numbers_and_flags_may_be_spelled_as_vllm_takes_them() {
    let client = saying(None, "ab1cd").await;
    for (more, text) in [
        (json!({"max_tokens": 2.0, "model": ""}), "ab"),
        (json!({"max_tokens": "3", "temperature": "0.5", "stream": "false"}), "ab1"),
        (json!({"max_tokens": 5, "stop": "1"}), "ab"),
    ] {
        let reply = client.complete(with(json!({"prompt": "?"}), more)).await;
        assert_eq!(reply["choices"][0]["text"], text);
    }
}
