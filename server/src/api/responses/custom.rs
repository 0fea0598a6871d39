//! Custom tools, whose input is free text. Open models have learnt only to call functions, so they
//! are shown a function with one string parameter, as in vLLM.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::api::error::ApiResult;
use crate::api::fields::convert;
use crate::chat::close_json;

const KEY: &str = "input";

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Format {
    Text,
    Grammar { syntax: Syntax, definition: String },
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Syntax {
    Lark,
    Regex,
}

/// The function that stands for the custom `tool`.
pub(super) fn as_function(field: &str, tool: &Value) -> ApiResult<Value> {
    let format: Option<Format> = convert(&format!("{field}.format"), tool["format"].clone())?;
    let about = "The whole input of the tool, as plain text.";
    let mut input = json!({"type": "string", "description": about});
    match format {
        None | Some(Format::Text) => {}
        Some(Format::Grammar { syntax: Syntax::Regex, definition }) => {
            input["pattern"] = format!("^(?:{definition})$").into();
        }
        Some(Format::Grammar { syntax: Syntax::Lark, definition }) => {
            let rule = format!("{about} It must follow this Lark grammar:\n{definition}");
            input["description"] = rule.into();
        }
    }
    Ok(json!({
        "name": tool["name"],
        "description": tool["description"],
        "strict": input.get("pattern").is_some(),
        "parameters": {"type": "object", "properties": {KEY: input}, "required": [KEY]},
    }))
}

/// The arguments of an earlier call.
pub(super) fn arguments(input: String) -> Map<String, Value> {
    Map::from_iter([(KEY.into(), input.into())])
}

/// The input in a call's `arguments`, which may be cut off. Models at times choose their own name
/// for the parameter. If they write anything else, the tool gets all of it and can say what is wrong.
pub(super) fn input(arguments: &str) -> String {
    let mut reader = InputReader::default();
    let text = reader.read(arguments);
    if reader.end > 0 {
        return text;
    }
    let object: Map<String, Value> =
        serde_json::from_str(&close_json(arguments)).unwrap_or_default();
    let only = || object.values().next().filter(|_| object.len() == 1);
    object.get(KEY).or_else(only).and_then(Value::as_str).unwrap_or(arguments).into()
}

/// Decodes the input while the arguments grow, if they start with it.
#[derive(Default)]
pub(super) struct InputReader {
    /// How much of the arguments has been decoded, or 0 until the input has begun.
    end: usize,
}

impl InputReader {
    /// What is new since the last call.
    pub(super) fn read(&mut self, arguments: &str) -> String {
        if self.end == 0 {
            let after =
                |rest: &'_ str, word: &str| rest.trim_start().strip_prefix(word).map(str::len);
            let start = ["{", &format!("\"{KEY}\""), ":", "\""]
                .into_iter()
                .try_fold(0, |at, word| Some(arguments.len() - after(&arguments[at..], word)?));
            let Some(start) = start else { return String::new() };
            self.end = start;
        }
        let mut text = String::new();
        loop {
            let rest = &arguments[self.end..];
            let plain = rest.find(['"', '\\']).unwrap_or(rest.len());
            text += &rest[..plain];
            self.end += plain;
            let Some((next, bytes)) = escape(&rest[plain..]) else { return text };
            text += &next;
            self.end += bytes;
        }
    }

    /// What is left to send of the input, once the arguments have ended.
    pub(super) fn finish(mut self, arguments: &str) -> String {
        if self.end > 0 { self.read(arguments) } else { input(arguments) }
    }
}

/// The character of the escape that `text` starts with, and its length, if all of it is there.
fn escape(text: &str) -> Option<(String, usize)> {
    let decode = |bytes| {
        let quoted = format!("\"{}\"", text.get(..bytes)?);
        Some((serde_json::from_str(&quoted).ok()?, bytes))
    };
    if !text.strip_prefix('\\')?.starts_with('u') {
        // A backslash that escapes nothing stands for itself.
        return decode(2).or_else(|| (text.len() > 1).then(|| ("\\".into(), 1)));
    }
    let next = text.get(6..)?;
    let is_half = next.len() >= 6 || !"\\u".starts_with(next) && !next.starts_with("\\u");
    let replaced = || is_half.then(|| (char::REPLACEMENT_CHARACTER.into(), 6));
    decode(6).or_else(|| decode(12)).or_else(replaced)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pieces_of_an_input_add_up_to_the_whole() {
        for (arguments, expected) in [
            (r#"{"input": "a\n\"é\" \\ \u00e9\ud83d\ude00"}"#, "a\n\"é\" \\ é😀"),
            (r#" { "input" :"a", "b": "c"}"#, "a"),
            (r#"{"input": "\ud83d!\d"}"#, "\u{fffd}!\\d"),
            (r#"{"input": "cut\"#, "cut"),
            (r#"{"why": "b", "input": "a"}"#, "a"),
            (r#"{"patch": "a"}"#, "a"),
            (r#"{"a": 1}"#, r#"{"a": 1}"#),
        ] {
            let mut reader = InputReader::default();
            let ends = arguments.char_indices().map(|(end, _)| end);
            let pieces: String = ends.map(|end| reader.read(&arguments[..end])).collect();
            assert_eq!(pieces + &reader.finish(arguments), expected);
            assert_eq!(input(arguments), expected);
        }
    }
}
