//! Collects rules of Lark, each only once.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::schema::{JsonType, standalone};

/// References can multiply a schema, so all rules count toward this, also those that are there already.
const MAX_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(crate) struct Rules {
    lines: Vec<String>,
    names: HashMap<(&'static str, String), String>,
    count: usize,
    bytes: usize,
}

impl Rules {
    /// A name for a rule that is defined later, so that it can refer to itself.
    pub(super) fn reserve(&mut self, prefix: &str) -> String {
        self.count += 1;
        format!("{prefix}{}", self.count)
    }

    pub(super) fn define(&mut self, name: &str, body: &str) {
        self.bytes += body.len();
        if !self.is_full() {
            self.lines.push(format!("{name}: {body}"));
        }
    }

    pub(super) fn rule(&mut self, body: String) -> String {
        self.named("rule", body)
    }

    /// One lexeme. The lexer never goes back, so what ends a free text has to be a part of it.
    pub(super) fn terminal(&mut self, body: String) -> String {
        self.named("TERMINAL", body)
    }

    fn named(&mut self, prefix: &'static str, body: String) -> String {
        let key = (prefix, body);
        if let Some(name) = self.names.get(&key) {
            self.bytes += key.1.len();
            return name.clone();
        }
        let name = self.reserve(prefix);
        self.define(&name, &key.1);
        if !self.is_full() {
            self.names.insert(key, name.clone());
        }
        name
    }

    /// A value of `schema`, which is a part of `root`, in JSON as templates write it. With `only`,
    /// just those of that type.
    pub(super) fn json(&mut self, root: &Value, schema: &Value, only: Option<JsonType>) -> String {
        if self.is_full() {
            return String::new();
        }
        let mut schema = if *schema == true { json!({}) } else { standalone(root, schema) };
        if let Some(keywords) = schema.as_object_mut() {
            // Without these, the many parameters that differ in nothing else share one rule.
            keywords.retain(|key, _| !["description", "title", "default"].contains(&key.as_str()));
            keywords.extend(only.map(|kind| ("type".into(), kind.name().into())));
            let style = json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
            keywords.insert("x-guidance".into(), style);
        }
        self.rule(format!("%json {schema}"))
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes > MAX_BYTES
    }

    pub(crate) fn finish(mut self) -> Result<Vec<String>, String> {
        if self.is_full() {
            return Err(format!(
                "the schemas are too large: their grammar may have {MAX_BYTES} bytes"
            ));
        } else if !self.lines.is_empty() {
            // With no blanks to choose, forced text need never end. llguidance would write all of
            // it out ahead of the model.
            self.lines.push(r#"%llguidance {"no_forcing": true}"#.into());
        }
        Ok(self.lines)
    }
}

/// Lark's strings are JSON's.
pub(crate) fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

pub(super) fn any_literal<S: AsRef<str>>(texts: impl IntoIterator<Item = S>) -> String {
    let literals: Vec<_> = texts.into_iter().map(|text| literal(text.as_ref())).collect();
    format!("({})", literals.join(" | "))
}
