//! The grammar of the `<parameter=KEY>` tags of one call.

use serde_json::Value;

use super::rules::{Rules, any_literal, literal};
use super::strings::{ANY_BYTES, constraints, other_keys, text};
use crate::chat::{END_FUNCTION, END_PARAMETER, PARAMETER};
use crate::schema::{JsonType, Members, Parameter, Shape, Types, shapes};
use crate::text::dumps;

const MAX_KEY_BYTES: usize = 128;
const KEY: &str = r"[^\s<>]{1,32}";
/// The texts that are read as a value of another type than string, if the schema allows that type,
/// and what may follow each.
const READ_AS: [(JsonType, &str, &str); 5] = [
    (JsonType::Null, r"\s*(null|None)\s*", ""),
    (JsonType::Boolean, r"\s*(true|True|false|False)\s*", ""),
    (JsonType::Integer, r"\s*-?[0-9]", ANY_BYTES),
    (JsonType::Array, r"\s*\[", ANY_BYTES),
    (JsonType::Object, r"\s*\{", ANY_BYTES),
];

/// Gives the name of the rule for all that is between the tags of the function.
pub(crate) fn arguments(rules: &mut Rules, root: &Value) -> String {
    let fits_tag =
        |key: &str| key.len() <= MAX_KEY_BYTES && key == key.trim() && !key.contains('>');
    let members = match shapes(root, root).as_deref() {
        Some(&[Shape::Typed(JsonType::Object, schema)]) => Some(Members::of(schema)),
        _ => None,
    };
    let Some(members) = members.filter(|all| all.listed.iter().all(|(key, ..)| fits_tag(key)))
    else {
        let object = rules.json(root, root, None);
        return rules.rule(format!(r#"{object} "\n""#));
    };
    let mut body = Vec::new();
    for &(key, schema, is_required) in &members.listed {
        let (tag, value) = (literal(&format!("{PARAMETER}{key}>\n")), value(rules, root, schema));
        body.push(format!("({tag} {value}){}", if is_required { "" } else { "?" }));
    }
    if let Some(schema) = members.others {
        let keys = other_keys(KEY, members.listed.iter().map(|&(key, ..)| key));
        let tag = rules.terminal(format!(r#"{} {keys} ">\n""#, literal(PARAMETER)));
        body.push(format!("({tag} {})*", value(rules, root, schema)));
    }
    rules.rule(if body.is_empty() { literal("") } else { body.join(" ") })
}

/// A value with its closing tag.
fn value(rules: &mut Rules, root: &Value, schema: &Value) -> String {
    let Parameter { types, is_quoted } = Parameter::new(root, schema, true);
    let end = literal(&format!("\n{END_PARAMETER}\n"));
    let Some(shapes) = shapes(root, schema).filter(|_| !is_quoted) else {
        return format!("{} {end}", rules.json(root, schema, None));
    };
    let one = |shape| match shape {
        _ if rules.is_full() => String::new(),
        Shape::Any => rules.terminal(string(Vec::new(), JsonType::String.into())),
        Shape::Typed(JsonType::String, schema) => {
            rules.terminal(string(constraints(schema), types))
        }
        Shape::Typed(JsonType::Null, _) => rules.terminal(format!(r#"("null" | "None") {end}"#)),
        Shape::Typed(JsonType::Boolean, _) => {
            rules.terminal(format!("{} {end}", any_literal(["true", "false", "True", "False"])))
        }
        Shape::Typed(kind, schema) => format!("{} {end}", rules.json(root, schema, Some(kind))),
        Shape::Values(values) => {
            let bare = |value: &Value| value.as_str().map_or_else(|| dumps(value), String::from);
            rules.terminal(format!("{} {end}", any_literal(values.iter().map(bare))))
        }
    };
    format!("({})", shapes.into_iter().map(one).collect::<Vec<_>>().join(" | "))
}

/// A string where a value may have any of `types`.
fn string(mut constraints: Vec<String>, types: Types) -> String {
    // The reader drops a newline before the tag, so one is needed only to know the string's end.
    let newline = if constraints.is_empty() { "" } else { "\n" };
    let others = READ_AS.iter().filter(|&&(kind, ..)| types.has(kind));
    constraints.extend(others.map(|(_, regex, rest)| format!("~(/{regex}/ {rest})")));
    let text = text(constraints, &[END_PARAMETER, END_FUNCTION, PARAMETER]);
    format!("{text} {}", literal(&format!("{newline}{END_PARAMETER}\n")))
}
