//! Strings that have no escapes, as expressions for a terminal.

use llguidance::regex_to_lark;
use serde_json::Value;

use super::rules::any_literal;
use crate::schema::format_regex;

/// Any bytes. The lexer sees at once that nothing is outside these, which for any text it would have
/// to prove along the whole of a `maxLength`.
pub(super) const ANY_BYTES: &str = r"(~/[^\s\S]/)";

/// The texts that the keywords of `schema` allow. There are none if it allows all.
pub(super) fn constraints(schema: &Value) -> Vec<String> {
    let parts = schema["allOf"].as_array().into_iter().flatten().chain([schema]);
    let mut all: Vec<_> = parts.filter_map(|part| part["pattern"].as_str()).map(anywhere).collect();
    all.extend(schema["format"].as_str().and_then(format_regex));
    let (least, most) = (schema["minLength"].as_u64().unwrap_or(0), schema["maxLength"].as_u64());
    if least > 0 || most.is_some() {
        let most = most.map(|most| most.to_string()).unwrap_or_default();
        all.push(format!("(?s:.{{{least},{most}}})"));
    }
    all.iter().map(|regex| format!("/{}/", regex_to_lark(regex, "dw"))).collect()
}

/// A pattern may match any part of a string, unless it is anchored.
fn anywhere(pattern: &str) -> String {
    let free = |is_anchored: bool| if is_anchored { "" } else { "(?s:.*)" };
    let (start, end) = (pattern.trim_start_matches(['(', '?', ':']), pattern.trim_end_matches(')'));
    let ends_anchored = end.ends_with('$') && !end.ends_with(r"\$");
    format!("{}{pattern}{}", free(start.starts_with('^')), free(ends_anchored))
}

/// The texts that meet all `constraints`, and have none of the `markers` in them.
pub(super) fn text(mut constraints: Vec<String>, markers: &[&str]) -> String {
    constraints.push(format!("TEXT & ~(TEXT {} {ANY_BYTES})", any_literal(markers)));
    format!("({})", constraints.join(" & "))
}

/// The keys that match `regex` and are not `listed`.
pub(super) fn other_keys<'a>(regex: &str, listed: impl Iterator<Item = &'a str>) -> String {
    format!("(/{regex}/ & ~{})", any_literal(listed.chain([""])))
}
