//! The grammar of the arguments of one of Gemma 4's calls.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::rules::{Rules, any_literal, literal};
use super::strings::{constraints, other_keys, text};
use crate::chat::GEMMA_QUOTE;
use crate::schema::{JsonType, Members, Shape, shapes};

/// What a key without quotes cannot have, beside blanks.
const PUNCTUATION: [char; 8] = [':', ',', '{', '}', '[', ']', '<', '"'];
const KEY: &str = r#"[^\s:,{}\[\]<"]+( [^\s:,{}\[\]<"]+)*"#;
static ANY: Value = Value::Bool(true);

struct GemmaRules<'a> {
    rules: &'a mut Rules,
    root: &'a Value,
    /// The rule of each schema that has been met, by its address.
    names: HashMap<*const Value, String>,
    /// Those that are yet to be defined. References may nest deeper than a stack.
    pending: Vec<(String, &'a Value)>,
}

/// Gives the name of the rule for the object of arguments.
pub(crate) fn arguments(rules: &mut Rules, root: &Value) -> String {
    let mut writer = GemmaRules { rules, root, names: HashMap::new(), pending: Vec::new() };
    let start = writer.value(root);
    while let Some((name, schema)) = writer.pending.pop().filter(|_| !writer.rules.is_full()) {
        let body = writer.body(schema);
        writer.rules.define(&name, &body);
    }
    start
}

impl<'a> GemmaRules<'a> {
    fn value(&mut self, schema: &'a Value) -> String {
        let name = self.names.entry(schema).or_insert_with(|| {
            let name = self.rules.reserve("value");
            self.pending.push((name.clone(), schema));
            name
        });
        name.clone()
    }

    fn body(&mut self, schema: &'a Value) -> String {
        let shapes = shapes(self.root, schema).filter(|shapes| shapes.iter().all(can_be_written));
        let Some(shapes) = shapes else { return self.rules.json(self.root, schema, None) };
        let one = |shape| if self.rules.is_full() { String::new() } else { self.shape(shape) };
        shapes.into_iter().map(one).collect::<Vec<_>>().join(" | ")
    }

    fn shape(&mut self, shape: Shape<'a>) -> String {
        match shape {
            Shape::Any => {
                let scalar = json!({"type": ["number", "boolean", "null"]});
                let own = [JsonType::String, JsonType::Array, JsonType::Object];
                let own = own.map(|kind| self.shape(Shape::Typed(kind, &ANY))).join(" | ");
                format!("{own} | {}", self.rules.json(&scalar, &scalar, None))
            }
            Shape::Values(values) => {
                let one = |value: &Value| value.as_str().map_or_else(|| value.to_string(), quoted);
                self.rules.terminal(any_literal(values.iter().map(one)))
            }
            Shape::Typed(JsonType::String, schema) => {
                let (quote, text) =
                    (literal(GEMMA_QUOTE), text(constraints(schema), &[GEMMA_QUOTE]));
                self.rules.terminal(format!("{quote} {text} {quote}"))
            }
            Shape::Typed(JsonType::Array, schema) => self.list(schema),
            Shape::Typed(JsonType::Object, schema) => self.object(schema),
            Shape::Typed(kind, schema) => self.rules.json(self.root, schema, Some(kind)),
        }
    }

    fn list(&mut self, schema: &'a Value) -> String {
        let (least, most) = (schema["minItems"].as_u64().unwrap_or(0), schema["maxItems"].as_u64());
        if most == Some(0) {
            return r#""[" "]""#.into();
        }
        let item = self.value(schema.get("items").unwrap_or(&ANY));
        let more = match most.map(|most| most - 1) {
            Some(0) => String::new(),
            most => {
                let most = most.map(|most| most.to_string()).unwrap_or_default();
                format!(r#"("," {item}){{{},{most}}}"#, least.saturating_sub(1))
            }
        };
        format!(r#""[" ({item} {more}){} "]""#, if least == 0 { "?" } else { "" })
    }

    /// The template sorts keys, both where it lists a tool and where it writes an earlier call.
    fn object(&mut self, schema: &'a Value) -> String {
        let Members { mut listed, others } = Members::of(schema);
        listed.sort_by_cached_key(|(key, ..)| key.to_lowercase());
        // The members from here on: if none came before them, and if some did.
        let (mut first, mut later) = (literal(""), literal(""));
        if let Some(schema) = others {
            let keys = other_keys(KEY, listed.iter().map(|&(key, ..)| key));
            let member =
                format!("{} {}", self.rules.terminal(format!(r#"{keys} ":""#)), self.value(schema));
            later = self.rules.rule(format!(r#"("," {member})*"#));
            first = self.rules.rule(format!("({member} {later})?"));
        }
        for (key, schema, is_required) in listed.into_iter().rev() {
            let is_bare = !key.is_empty() && key == key.trim() && !key.contains(PUNCTUATION);
            let key = if is_bare { key.into() } else { quoted(key) };
            let member = format!("{} {}", literal(&format!("{key}:")), self.value(schema));
            let or = |rest: &str| if is_required { String::new() } else { format!(" | {rest}") };
            first = self.rules.rule(format!("{member} {later}{}", or(&first)));
            later = self.rules.rule(format!(r#""," {member} {later}{}"#, or(&later)));
        }
        format!(r#""{{" {first} "}}""#)
    }
}

/// Whether the syntax has room for it, and some value meets it.
fn can_be_written(shape: &Shape) -> bool {
    match *shape {
        Shape::Values(values) => values.iter().all(|value| match value {
            Value::String(text) => !text.contains(GEMMA_QUOTE),
            other => !other.is_array() && !other.is_object(),
        }),
        Shape::Typed(JsonType::Array, schema) => {
            let most = schema["maxItems"].as_u64().unwrap_or(u64::MAX);
            schema["items"] != false && schema["minItems"].as_u64().unwrap_or(0) <= most
        }
        Shape::Typed(JsonType::Object, schema) => {
            Members::of(schema).listed.iter().all(|(key, ..)| !key.contains(GEMMA_QUOTE))
        }
        Shape::Any | Shape::Typed(..) => true,
    }
}

fn quoted(text: &str) -> String {
    format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}")
}
