//! Tool calls and reasoning, from a backend that says what a trained model would.

use serde_json::{Value, json};

use crate::client::{Client, with};
use crate::scripted::Setup;

const CHAT: &str = "/v1/chat/completions";

/// Templates of our own that write calls as Qwen's and Llama's do.
const HERMES: &str = "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]\
    {{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content }}{{ m.content }}\
    {% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\
    {% endfor %}[assistant]{{ '<think></think>' if enable_thinking is false }}{{ opening }}";
const LLAMA: &str = r#"{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}
    {%- for call in m.tool_calls %}{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}{% endfor %}
    {%- endfor %}"#;
/// These two list tools and drop earlier calls, as Granite's and SmolLM3's do.
const GRANITE: &str = "{{ 'Use <|tool_call|>: ' ~ tools | tojson if tools }}\
    {% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
const SMOLLM3: &str = "{% for tool in tools or [] %}{{ tool | string }}{% endfor %}\
    {{ 'Use <tool_call>{...}</tool_call>' if tools }}\
    {% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";

/// A template that insists on ids as Mistral's do, and writes a message's calls as `calls` does.
pub(crate) fn mistral(calls: &str) -> String {
    "{% macro id(id) %}{{ id if id | length == 9 else raise_exception('bad id') }}{% endmacro %}\
    {{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]\
    {{ id(m.tool_call_id) if m.role == 'tool' }}{{ m.content }}{% if m.tool_calls %}"
        .to_owned()
        + calls
        + "{% endif %}{% endfor %}"
}
const MISTRAL_LIST: &str = r#"[TOOL_CALLS] [{% for c in m.tool_calls %}
    {{- (c.function | tojson)[:-1] }}, "id": "{{ id(c.id) }}"}{% endfor %}]"#;
pub(crate) const MISTRAL_ARGS: &str = "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}\
    [CALL_ID]{{ id(c.id) }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}";

pub(crate) async fn saying(template: Option<&str>, text: &str) -> Client {
    let mut setup = Setup::roomy();
    if let Some(template) = template {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, template).unwrap();
        setup.tokenizer.use_template(file.path()).unwrap();
    }
    setup.start("script", format!("{text}\0").as_bytes()).await.0
}

pub(crate) fn tool(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

fn ask(more: Value) -> Value {
    let tools = [tool("f", json!({"description": "a < b"})), tool("g", Value::Null)];
    let messages = json!([{"role": "user", "content": "?"}]);
    with(json!({"messages": messages, "tools": tools, "stop_token_ids": [0]}), more)
}

/// The reasoning, content, calls and finish reason, which a stream must give too.
pub(crate) async fn answer(client: &Client, body: Value) -> Value {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let join = |choices: &[Value], key: &str| {
        let (mut reasoning, mut content, mut calls) = (String::new(), String::new(), Vec::new());
        for part in choices.iter().map(|choice| &choice[key]) {
            assert_eq!(part["reasoning"], part["reasoning_content"]);
            reasoning += &text(&part["reasoning"]);
            content += &text(&part["content"]);
            for call in part["tool_calls"].as_array().into_iter().flatten() {
                if call["id"].is_string() {
                    calls.push([text(&call["function"]["name"]), String::new()]);
                }
                assert!(key == "message" || call["index"] == calls.len() - 1, "{call}");
                calls.last_mut().unwrap()[1] += &text(&call["function"]["arguments"]);
            }
        }
        json!([reasoning, content, calls, choices.last().unwrap()["finish_reason"]])
    };
    let whole = join(&[client.post(CHAT, body.clone()).await["choices"][0].take()], "message");
    let chunks = client.stream(CHAT, body).await;
    let choices: Vec<_> = chunks.into_iter().map(|mut chunk| chunk["choices"][0].take()).collect();
    assert_eq!(join(&choices, "delta"), whole);
    whole
}

pub(crate) async fn rendered(client: &Client, body: Value) -> String {
    let tokens = client.post("/tokenize", body).await["tokens"].take();
    client.post("/detokenize", json!({"tokens": tokens})).await["prompt"].as_str().unwrap().into()
}

#[tokio::test]
async fn hermes_calls_and_reasoning_leave_the_content() {
    let calls = "Wait.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"é\": 1}}\n</tool_call>\n\
        <tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>";
    let client = saying(Some(HERMES), &format!("<think>\nHm.\n</think>\n\n{calls}")).await;
    let (f, g) = (json!(["f", r#"{"é": 1}"#]), json!(["g", "{}"]));
    for (more, expected) in [
        (json!({}), json!(["Hm.", "Wait.", [f, g], "tool_calls"])),
        (json!({"parallel_tool_calls": false}), json!(["Hm.", "Wait.", [f], "tool_calls"])),
        (json!({"include_reasoning": false}), json!(["", "Wait.", [f, g], "tool_calls"])),
        (json!({"tool_choice": "none"}), json!(["Hm.", calls, [], "stop"])),
        (json!({"max_tokens": 71}), json!(["Hm.", "Wait.", [["f", "{\"é"]], "length"])),
        (json!({"max_tokens": 10}), json!(["Hm", "", [], "length"])),
    ] {
        assert_eq!(answer(&client, ask(more.clone())).await, expected, "{more}");
    }
}

#[tokio::test]
async fn the_prompt_says_whether_the_answer_starts_in_reasoning() {
    let client = saying(Some(HERMES), "a</think>b").await;
    let opened = ask(json!({"chat_template_kwargs": {"opening": "<think>\n"}}));
    assert_eq!(answer(&client, opened).await, json!(["a", "b", [], "stop"]));
    assert_eq!(answer(&client, ask(json!({}))).await, json!(["", "a</think>b", [], "stop"]));
    let prompt = rendered(&client, ask(json!({"reasoning_effort": "none"}))).await;
    assert!(prompt.ends_with("[assistant]<think></think>"), "{prompt}");
}

#[tokio::test]
async fn a_llama_template_is_recognized_and_its_call_has_no_content() {
    let client = saying(Some(LLAMA), r#"{"name": "f", "parameters": {"a": "b"}}"#).await;
    let expected = json!(["", "", [["f", r#"{"a": "b"}"#]], "tool_calls"]);
    assert_eq!(answer(&client, ask(json!({}))).await, expected);
    let reply = client.post(CHAT, ask(json!({}))).await;
    assert_eq!(reply["choices"][0]["message"]["content"], Value::Null);
}

#[tokio::test]
async fn several_calls_can_be_sent_back_to_a_template_that_takes_one() {
    let check = "{% for m in messages if m.tool_calls and m.tool_calls[1] %}{{ raise_exception('one') }}{% endfor %}";
    let [f, g] = ["f", "g"].map(|name| format!(r#"{{"name": "{name}", "parameters": {{}}}}"#));
    let client = saying(Some(&format!("{check}{LLAMA}")), &format!("{f}; {g}")).await;
    let prompt = rendered(&client, second_turn(&client, None).await).await;
    assert!(prompt.ends_with(&format!("?{f}42{g}42")), "{prompt}");
}

#[tokio::test]
async fn content_beside_a_call_is_reasoning_to_a_gemma_template_that_ends_each_message() {
    let template = include_str!("fixtures/templates/gemma.jinja");
    let template =
        template.replace("{{- m.content }}", "{{- m.content ~ '<turn|>' if m.content }}");
    let call = "<|tool_call>call:f{}<tool_call|>";
    let client = saying(Some(&template), &format!("Wait.{call}{call}")).await;
    let prompt = rendered(&client, second_turn(&client, None).await).await;
    assert!(prompt.contains(&format!("thought\nWait.\n<channel|>{call}")), "{prompt}");
}

#[tokio::test]
async fn calls_and_results_reach_the_prompt_even_if_the_template_knows_no_tools() {
    let call =
        json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"a\":1}"}});
    let messages = json!([
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": null, "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "42"}]},
    ]);
    let body = ask(json!({"messages": messages}));
    let native = rendered(&saying(Some(HERMES), "").await, body.clone()).await;
    let end = r#"<think>Hm.</think><tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>[tool]42[assistant]"#;
    assert!(native.contains("a < b") && native.ends_with(end), "{native}");

    let described = rendered(&saying(None, "").await, body).await;
    let end = "user: ?\nassistant: <tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>\n\
        user: <tool_response>\n42\n</tool_response>\nassistant:";
    assert!(described.contains("a < b") && described.ends_with(end), "{described}");
}

/// Each template, and two calls as its model writes them.
fn families() -> [(String, String); 4] {
    let (f, g) = (r#"{"name": "f", "arguments": {"a": 1}}"#, r#"{"name": "g", "arguments": {}}"#);
    [
        (GRANITE.into(), format!("<|tool_call|>[{f}, {g}]")),
        (SMOLLM3.into(), format!("<tool_call>\n{f}\n</tool_call>\n<tool_call>\n{g}\n</tool_call>")),
        (mistral(MISTRAL_LIST), format!("[TOOL_CALLS] [{f}, {g}]")),
        (mistral(MISTRAL_ARGS), r#"[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}"#.into()),
    ]
}

/// A request that sends back the calls that `client` answers with, and a result for each.
async fn second_turn(client: &Client, ids: Option<[&str; 2]>) -> Value {
    let mut message = client.post(CHAT, ask(json!({}))).await["choices"][0]["message"].take();
    for (at, id) in ids.into_iter().flatten().enumerate() {
        message["tool_calls"][at]["id"] = id.into();
    }
    let result = |at: usize| json!({"role": "tool", "tool_call_id": message["tool_calls"][at]["id"], "content": "42"});
    ask(json!({"messages": [{"role": "user", "content": "?"}, message, result(0), result(1)]}))
}

#[tokio::test]
async fn each_format_is_found_from_its_template_and_read_under_every_tool_choice() {
    let (f, g) = (json!(["f", r#"{"a": 1}"#]), json!(["g", "{}"]));
    let mut strict = tool("f", json!({"properties": {"a": {"const": 1}}}));
    strict["function"]["strict"] = true.into();
    for (template, calls) in families() {
        let client = saying(Some(&template), &calls).await;
        for (more, expected) in [
            (json!({}), json!([f, g])),
            (json!({"tools": [strict, tool("g", Value::Null)]}), json!([f, g])),
            (json!({"tool_choice": "required"}), json!([f, g])),
            (json!({"parallel_tool_calls": false}), json!([f])),
        ] {
            let expected = json!(["", "", expected, "tool_calls"]);
            assert_eq!(answer(&client, ask(more.clone())).await, expected, "{calls} {more}");
        }
    }
}

#[tokio::test]
async fn a_template_that_drops_calls_still_lists_the_tools_and_gets_the_calls_as_text() {
    let lists = [r#"Use <|tool_call|>: [{"type": "function", "#, "{'type': 'function', "];
    for ((template, calls), list) in families().into_iter().zip(lists) {
        let client = saying(Some(&template), &calls).await;
        let prompt = rendered(&client, second_turn(&client, None).await).await;
        let end = format!("[user]?[assistant]{calls}[tool]42[tool]42");
        assert!(prompt.starts_with(list) && prompt.ends_with(&end), "{prompt}");
    }
    let no_results = GRANITE.replace("in messages", "in messages if m.role != 'tool'");
    let client = saying(Some(&no_results), &families()[0].1).await;
    let prompt = rendered(&client, second_turn(&client, None).await).await;
    assert!(prompt.starts_with(lists[0]) && prompt.ends_with("42\n</tool_response>"), "{prompt}");
}

#[tokio::test]
async fn any_call_id_suits_a_mistral_template_and_still_pairs_a_call_with_its_result() {
    for (template, calls) in &families()[2..] {
        let client = saying(Some(template), calls).await;
        for sent in
            [None, Some(["1-same-ending", "2-same-ending"]), Some(["abc123XYZ", "call_é_12"])]
        {
            let prompt = rendered(&client, second_turn(&client, sent).await).await;
            let ids: Vec<_> = prompt.split("[tool]").skip(1).map(|result| &result[..9]).collect();
            let (first, second) = (prompt.find(ids[0]), prompt.find(ids[1]));
            assert!(first < second && second < prompt.find("[tool]"), "{prompt}");
            assert!(ids.concat().bytes().all(|byte| byte.is_ascii_alphanumeric()), "{prompt}");
            assert_eq!(ids[0] == "abc123XYZ", sent.is_some_and(|sent| sent[0] == "abc123XYZ"));
        }
    }
}

#[tokio::test]
async fn bad_tools_and_unsupported_fields_are_named() {
    let client = saying(None, "a").await;
    let broken =
        json!([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": 7}}]}]);
    let f = tool("f", Value::Null);
    for (more, field) in [
        (json!({"tools": [{"type": "custom"}]}), "tools[0].type"),
        (json!({"tools": [7]}), "tools[0].function"),
        (json!({"tools": [{"function": ["f", null, null]}]}), "tools[0].function"),
        (json!({"tools": [f, f]}), "tools[1].function.name"),
        (json!({"tools": [tool("a \"b", Value::Null)]}), "tools[0].function.name"),
        (json!({"tools": [tool("f", json!({"type": "array"}))]}), "tools[0].function.parameters"),
        (json!({"tools": vec![&f; 1025]}), "tools"),
        (json!({"tools": [], "tool_choice": "required"}), "tool_choice"),
        (json!({"tool_choice": {"type": "function", "function": {"name": "h"}}}), "tool_choice"),
        (json!({"tool_choice": "any"}), "tool_choice"),
        (json!({"messages": broken}), "messages[0].tool_calls[0].function.arguments"),
        (json!({"chat_template_kwargs": {"messages": []}}), "chat_template_kwargs"),
        (json!({"reasoning_effort": "much"}), "reasoning_effort"),
        (json!({"modalities": ["audio"]}), "modalities"),
        (json!({"web_search_options": {}}), "web_search_options"),
        (json!({"prompt_logprobs": 0}), "prompt_logprobs"),
        (json!({"bad_words": ["a"]}), "bad_words"),
    ] {
        assert_eq!(client.refused(400, CHAT, ask(more)).await["param"], field);
    }
    let error = client.refused(400, "/v1/completions", ask(json!({"prompt": "?"}))).await;
    assert_eq!(error["param"], "tools");
    let harmless = json!({"user": "u", "store": false, "modalities": ["text"], "length_penalty": 1.0, "bad_words": []});
    assert_eq!(answer(&client, ask(harmless)).await[1], "a");
}
