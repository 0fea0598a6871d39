use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use CallFormat::{Granite, Hermes, Llama3, Mistral};

fn splitter(thinking: Thinking, format: CallFormat, several: bool) -> Splitter {
    let names = ["f".into(), "g".into()].into();
    let calls = Calls { format, names, anywhere: format != Llama3, several };
    Splitter::new(thinking, Some(calls), true).unwrap()
}

fn split(splitter: &Splitter, pieces: &[&str]) -> (String, AnswerParts) {
    let (mut split, mut all) = (splitter.start(), (String::new(), AnswerParts::default()));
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
    let splitter = splitter(Thinking::Optional, Hermes, true);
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
    let splitter = splitter(Thinking::Open, Hermes, false);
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

const FRAGMENTS: [&str; 22] = [
    GRANITE_CALLS,
    MISTRAL_CALLS,
    "f[ARGS]",
    ",",
    THINK,
    END_THINK,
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
        pieces in vec(select(&FRAGMENTS[..]), 1..16),
        thinking in select(&[Thinking::Never, Thinking::Optional, Thinking::Open][..]),
        format in select(&CallFormat::ALL[..]),
        several: bool,
    ) {
        let (splitter, text) = (splitter(thinking, format, several), pieces.concat());
        let (content, parts) = split(&splitter, &[&text]);
        if thinking == Thinking::Never && parts.calls.is_empty() {
            prop_assert_eq!(&content, &text);
        }
        prop_assert_eq!(split(&splitter, &pieces), (content, parts));
    }
}
