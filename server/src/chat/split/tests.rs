use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use serde_json::{Value, json};

use super::*;
use crate::chat::CallFormat::{self, Gemma4, Granite, Harmony, Hermes, Llama3, Mistral, QwenXml};
use crate::chat::format::{CALL, END_CALL, GRANITE_CALLS, MISTRAL_CALLS};
use crate::chat::reasoning::{THINK, THOUGHT_CHANNEL};
use crate::chat::{Signature, Thinking};

fn splitter(thinking: Thinking, format: CallFormat, several: bool) -> Splitter {
    let schema = json!({
        "properties": {
            "s": {"type": "string"},
            "n": {"type": "integer"},
            "b": {"type": "boolean"},
            "maybe": {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]},
            "either": {"type": ["string", "array"]},
        },
        "$defs": {"word": {"enum": ["1", "longer"]}},
    });
    let tools = ["f", "g"].map(|name| Signature::new(format, name.into(), &schema, false)).into();
    let calls = Some(Calls { format, tools, anywhere: format != Llama3, several });
    Splitter { thinking, calls, shows_reasoning: true, has_grammar: false }
}

fn split(splitter: &Splitter, pieces: &[&str]) -> (String, AnswerParts) {
    let (mut split, mut all) = (Split::new(splitter), (String::new(), AnswerParts::default()));
    for (index, piece) in pieces.iter().enumerate() {
        let (content, parts) = split.push(piece, index + 1 == pieces.len());
        all.0 += &content;
        all.1.append(parts);
    }
    all
}

/// The reasoning, the content and each call, with bars between them.
fn summary(splitter: &Splitter, text: &str) -> String {
    let (content, AnswerParts { reasoning, calls }) = split(splitter, &[text]);
    let calls = calls.into_iter().map(|call| call.name.unwrap() + &call.arguments);
    [reasoning, content].into_iter().chain(calls).collect::<Vec<_>>().join("|")
}

#[test]
fn hermes_calls_are_found_and_what_is_no_call_stays_content() {
    let splitter = splitter(Thinking::Optional(&THINK), Hermes, true);
    let call = |json: &str| format!("<tool_call>\n{json}\n</tool_call>");
    let (f, g) = (call(r#"{"name": "f", "arguments": {"a": [1]}}"#), call(r#"{"name":"g"}"#));
    let tricky = r#"{"a": "} \" </tool_call> é\\"}"#;
    for (text, expected) in [
        (
            format!("<think>\nso a < b\n</think>\n\nWait.\n{f}\n{g}"),
            r#"so a < b|Wait.|f{"a": [1]}|g{}"#,
        ),
        (format!("{g}\n{g}\n"), "||g{}|g{}"),
        (format!("Before{g} after"), "|Before after|g{}"),
        (call(&format!(r#"{{"name": "f", "arguments": {tricky}}}"#)), &format!("||f{tricky}")),
        (call(r#"{"arguments": {"a":1}, "name": "f"}"#), r#"||f{"a": 1}"#),
        (call(r#"{"name": "f", "arguments": "{\"a\":1}"}"#), r#"||f{"a":1}"#),
        (call(r#"{"name": "f", "arguments": {}"#) + &g, "||f{}|g{}"),
        (r#"<tool_call>{"name": "f", "arguments": {"a"#.into(), r#"||f{"a"#),
        (format!("<think>{g}"), &format!("{g}|")),
    ] {
        assert_eq!(summary(&splitter, &text), expected, "{text}");
    }
    let plain = [" a <tool", "x <think>y</think> ", "<tool_call> no", "<tool_call>{\"name\": \"f"];
    for text in plain.map(String::from).into_iter().chain([call("{oops}"), call(r#"{"a": {}}"#)]) {
        assert_eq!(summary(&splitter, &text), format!("|{text}"));
    }
}

#[test]
fn a_llama_call_starts_the_answer_and_names_a_tool() {
    let splitter = splitter(Thinking::Never, Llama3, true);
    let f = r#"{"name": "f", "parameters": {"a": 1}}"#;
    let g = r#"{"type": "function", "name": "g", "parameters": {}}"#;
    assert_eq!(summary(&splitter, &format!("<|python_tag|>{f}; {g}")), r#"||f{"a": 1}|g{}"#);
    for text in [&format!("Say {f}"), r#"{"name": "Bob", "parameters": {}}"#, " {1} {", "; {"] {
        assert_eq!(summary(&splitter, text), format!("|{text}"));
    }
}

#[test]
fn reasoning_that_the_prompt_opened_needs_no_tag_and_one_call_can_be_the_limit() {
    let splitter = splitter(Thinking::Open(&THINK), Hermes, false);
    let call = r#"<tool_call>{"name": "f", "arguments": {}}</tool_call>"#;
    assert_eq!(summary(&splitter, &format!("\nhm\n</think>{call}{call}more")), "hm||f{}");
}

#[test]
fn a_granite_list_follows_either_marker_or_starts_the_answer() {
    let splitter = splitter(Thinking::Never, Granite, true);
    let list = r#"[{"name": "f", "arguments": {"a": ["]"]}}, {"arguments": {}, "name": "g"}]"#;
    for (text, content) in [
        (format!("<|tool_call|>{list}"), ""),
        (format!("<tool_call> {list}\n</tool_call>"), ""),
        (format!("\n{}\n", list.replace("[{", "[\n  {").replace("}]", "}\n]")), ""),
        (format!("Wait. <|tool_call|>{list} So, [1]"), "Wait. So, [1]"),
    ] {
        assert_eq!(summary(&splitter, &text), format!(r#"|{content}|f{{"a": ["]"]}}|g{{}}"#));
    }
    assert_eq!(summary(&splitter, r#"[{"name": "g"}, {oops}]"#), "|, {oops}]|g{}");
    let unknown = r#"[{"name": "Bob", "arguments": {}}]"#;
    for text in [&format!("Say {list}"), unknown, "[1] a", "[[{}]]", "<|tool_call|>[]", " ["] {
        assert_eq!(summary(&splitter, text), format!("|{text}"));
    }
}

#[test]
fn mistral_calls_are_a_list_or_names_with_arguments() {
    let splitter = splitter(Thinking::Never, Mistral, true);
    for calls in [
        r#" [{"name": "f", "arguments": {"a": {}}, "id": "abc123XYZ"}, {"name": "g"}]"#,
        r#"f[ARGS]{"a": {}}[TOOL_CALLS]g[ARGS]{}"#,
        r#"f[CALL_ID]abc123XYZ[ARGS] {"a": {}}[TOOL_CALLS]g[CALL_ID]abc123XYz[ARGS]{}"#,
    ] {
        let text = format!("Wait.[TOOL_CALLS]{calls}");
        assert_eq!(summary(&splitter, &text), r#"|Wait.|f{"a": {}}|g{}"#, "{text}");
    }
    for text in ["[TOOL_CALLS] no {}", "[TOOL_CALLS]a b[ARGS]{}", "[TOOL_CALLS]f[AR", "[TOOL] {}"] {
        assert_eq!(summary(&splitter, text), format!("|{text}"));
    }
}

fn xml(name: &str, parameters: &[(&str, &str)]) -> String {
    let one = |(key, value): &(&str, &str)| format!("<parameter={key}>\n{value}\n</parameter>\n");
    let parameters: String = parameters.iter().map(one).collect();
    format!("<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>")
}

#[test]
fn an_xml_value_has_the_type_that_its_schema_gives() {
    let splitter = splitter(Thinking::Never, QwenXml, true);
    for (key, text, expected) in [
        ("s", "12", json!("12")),
        ("s", "null", json!("null")),
        ("s", "", json!("")),
        ("s", "\"a\"", json!("\"a\"")),
        (
            "s",
            "\n  a\\b </parameter> <é\n</function>\n",
            json!("\n  a\\b </parameter> <é\n</function>\n"),
        ),
        ("n", " 12 ", json!(12)),
        ("n", "twelve", json!("twelve")),
        ("b", "True", json!(true)),
        ("maybe", "1", json!("1")),
        ("maybe", "None", json!(null)),
        ("maybe", "nullable", json!("nullable")),
        ("either", "[1]", json!([1])),
        ("either", "[\"1", json!("[\"1")),
        ("either", "[\"</parameter></function>\"]", json!(["</parameter></function>"])),
        ("either", "{}", json!("{}")),
        ("unlisted", "{\"a\": 1}", json!({"a": 1})),
        ("unlisted", "a", json!("a")),
    ] {
        let (_, parts) = split(&splitter, &[&xml("f", &[(key, text)])]);
        assert_eq!(parts.calls[0].arguments.parse::<Value>().unwrap(), json!({key: expected}));
    }
}

#[test]
fn xml_calls_are_found_where_tags_are_missing_and_in_open_reasoning() {
    let splitter = splitter(Thinking::Open(&THINK), QwenXml, true);
    let (f, g) = (xml("f", &[("s", "a"), ("n", "1")]), xml("g", &[]));
    let read = r#"f{"s": "a", "n": 1}"#;
    for (text, expected) in [
        (format!("Hm.\n</think>\n\nWait.\n\n{f}\n{g}"), format!("Hm.|Wait.|{read}|g{{}}")),
        (format!("Hm.\n{f}\n</think>\n{g}"), format!("Hm.||{read}|g{{}}")),
        (format!("</think>{}", f.replace("<tool_call>\n", "")), format!("||{read}")),
        (format!("</think>{}", f.replace("</parameter>\n", "")), format!("||{read}")),
        (format!("</think>{}", f.replace("</function>\n", "")), format!("||{read}")),
        (format!("</think>{}", f.replace('\n', "")), format!("||{read}")),
        (g.replace("</function", "{\"a\": \"<\"}\n</function"), r#"||g{"a": "<"}"#.into()),
        (
            "Use <tool_call>\n</think>No <function=h>.".into(),
            "Use <tool_call>|No <function=h>.".into(),
        ),
    ] {
        assert_eq!(summary(&splitter, &text), expected, "{text}");
    }
}

#[test]
fn a_string_is_passed_on_before_its_end() {
    for (format, text) in [
        (QwenXml, "<tool_call>\n<function=f>\n<parameter=s>\nsome text"),
        (Gemma4, "<|tool_call>call:f{s:<|\"|>some text"),
    ] {
        let (_, parts) = Split::new(&splitter(Thinking::Never, format, true)).push(text, false);
        assert_eq!(parts.calls[0].arguments, r#"{"s": "some text"#);
    }
}

#[test]
fn gemma_calls_become_json_and_its_thought_channel_is_reasoning() {
    let splitter = splitter(Thinking::Unasked(&THOUGHT_CHANNEL), Gemma4, true);
    let call = |arguments: &str| {
        format!("<|tool_call>call:f{}<tool_call|>", arguments.replace('\'', "<|\"|>"))
    };
    let g = "<|tool_call>call:g{}<tool_call|>";
    for (text, expected) in [
        (format!("<|channel>thought\nHm.\n<channel|>Wait.{g}{g}"), "Hm.|Wait.|g{}|g{}"),
        (format!("<|channel>thought\nHm.{g}"), "Hm.||g{}"),
        ("<|channel>thought\n<channel|>A <channel|>b".into(), "|A b"),
        ("<|channel>\nthoughts<channel|>A<|channel>thought\n<channel|> b".into(), "thoughts|A b"),
        (
            call(r#"{a:'x "y", {\<|',b:[1,-2.5e3,{c:null}],d:true}"#),
            r#"||f{"a": "x \"y\", {\\<|", "b": [1, -2.5e3, {"c": null}], "d": true}"#,
        ),
        (
            call(r#"{ 'a:b': None, "c": "\"}", 1: two words, e: [], }"#),
            r#"||f{"a:b": null, "c": "\"}", "1": "two words", "e": []}"#,
        ),
        (call("{a:1") + "So.", r#"|So.|f{"a": 1"#),
        ("<|tool_call>cat".into(), "|<|tool_call>cat"),
    ] {
        assert_eq!(summary(&splitter, &text), expected, "{text}");
    }
}

#[test]
fn harmony_messages_go_by_their_channel_and_recipient() {
    let splitter = splitter(Thinking::Harmony, Harmony, true);
    let join = |messages: &[&str]| {
        messages
            .join("<|end|><|start|>assistant")
            .replace('#', "<|channel|>")
            .replace('@', "<|message|>")
    };
    for (messages, expected) in [
        (&["#analysis@Hm.", "#analysis@So.", "#final@ a < b<|return|>"][..], "Hm.\nSo.| a < b"),
        (&["#commentary@Wait.", "#final@Yes."], "|Wait.\nYes."),
        (
            &[
                "#analysis@Hm.",
                "#commentary@Wait.",
                "#commentary to=functions.f <|constrain|>json@{}",
            ],
            "Hm.|Wait.|f{}",
        ),
        (
            &[r#" to=functions.a.b#commentary json@{"s": "<|end|>"}<|call|>"#],
            r#"||a.b{"s": "<|end|>"}"#,
        ),
        (&["#analysis to=functions.f code@{}", "#commentary to=g#commentary@{}"], "||f{}|g{}"),
        (&["#analysis to=browser.search@{}"], "{}|"),
        (&["#final <|constrain|>json@{}"], "|{}"),
        (&["#analysis Hm.", "#final No marker."], "Hm.|No marker."),
        (&["#analysis@Hm.#final@Yes."], "Hm.|Yes."),
        (&["#analysis@Hm.", "#commentary to=funct"], "Hm.|"),
        (&["#fin"], "|"),
        (&[" no header <|"], "| no header <|"),
    ] {
        assert_eq!(summary(&splitter, &join(messages)), expected, "{messages:?}");
    }
}

#[test]
fn a_call_is_whole_only_once_its_arguments_are() {
    for (format, text, tail) in [
        (Hermes, r#"<tool_call>{"name": "f", "arguments": {"s": "}"}"#.into(), ""),
        (Mistral, r#"[TOOL_CALLS]f[ARGS]{"s": {}}"#.into(), ""),
        (QwenXml, xml("f", &[("s", "a"), ("n", "1")]), "\n</tool_call>"),
        (Gemma4, "<|tool_call>call:f{s:{}}".into(), ""),
        (Harmony, r#"<|channel|>commentary to=functions.f<|message|>{"s": {}}"#.into(), ""),
    ] {
        for end in 0..=text.len() {
            let mut split = Split::new(&splitter(Thinking::Never, format, true));
            split.push(&text[..end], true);
            assert_eq!(split.has_whole_calls(), end >= text.len() - tail.len(), "{}", &text[..end]);
        }
    }
}

const FRAGMENTS: &[&str] = &[
    "<function=f>",
    "<parameter=s>",
    "</parameter>",
    "</function>",
    "<|tool_call>",
    "call:f{",
    "<|\"|>",
    "<tool_call|>",
    "<|channel>",
    "<channel|>",
    "<|channel|>",
    "analysis",
    " to=functions.f",
    "<|message|>",
    "<|end|>",
    ":",
    GRANITE_CALLS,
    MISTRAL_CALLS,
    "f[ARGS]",
    ",",
    THINK.open,
    THINK.close,
    CALL,
    END_CALL,
    "<",
    "tool_call>",
    "{",
    "}",
    "[",
    "]",
    "\"",
    "\\",
    " ",
    "é",
    ";",
    r#"{"name": "f", "arguments": {"#,
    r#"{"name": "g"}"#,
    "\n",
];

proptest! {
    #[test]
    fn where_the_tokens_end_changes_nothing_and_only_calls_and_reasoning_leave_the_content(
        pieces in vec(select(FRAGMENTS), 1..16),
        thinking in select(&[Thinking::Never, Thinking::Optional(&THINK), Thinking::Open(&THINK), Thinking::Open(&THOUGHT_CHANNEL)][..]),
        format in select(&CallFormat::ALL[..]),
        several: bool,
    ) {
        let (splitter, text) = (splitter(thinking, format, several), pieces.concat());
        let (content, parts) = split(&splitter, &[&text]);
        if thinking == Thinking::Never && format != Harmony && parts.calls.is_empty() {
            prop_assert_eq!(&content, &text);
        }
        prop_assert_eq!(split(&splitter, &pieces), (content, parts));
    }
}
