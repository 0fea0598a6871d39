//! What is known of a value that meets several schemas at once.
//!
//! It may know less than is so, but never more.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::automaton::{Automaton, Language};
use super::budget::Budget;
use super::tree::target;
use super::types::{JsonType, Types, values};

const MAX_PARTS: usize = 256;

/// A schema as the client sent it, in which references are looked up.
pub(super) struct Document<'a> {
    pub(super) root: &'a Value,
    pub(super) budget: &'a Budget,
    regexes: RefCell<HashMap<String, Option<Automaton>>>,
}

impl<'a> Document<'a> {
    pub(super) fn new(root: &'a Value, budget: &'a Budget) -> Self {
        Self { root, budget, regexes: RefCell::default() }
    }

    /// `None` if it cannot tell.
    pub(super) fn matches(&self, pattern: &str, text: &str) -> Option<bool> {
        self.budget.spend(1 + pattern.len() / 16)?;
        let compile = || Language { all: &[pattern], none: &[] }.compile(self.budget);
        let mut regexes = self.regexes.borrow_mut();
        regexes.entry(pattern.into()).or_insert_with(compile).as_mut()?.matches(text, self.budget)
    }
}

#[derive(Clone)]
pub(super) struct Facts<'a> {
    pub(super) document: &'a Document<'a>,
    /// Schemas that all hold, with those of their `$ref` and `allOf`.
    pub(super) parts: Vec<&'a Value>,
    /// Lists of schemas, of each of which one holds.
    pub(super) unions: Vec<&'a [Value]>,
    pub(super) types: Types,
}

impl<'a> Facts<'a> {
    pub(super) fn of(
        document: &'a Document<'a>,
        schemas: impl IntoIterator<Item = &'a Value>,
    ) -> Self {
        Self { document, parts: Vec::new(), unions: Vec::new(), types: Types::default() }
            .and(schemas)
    }

    pub(super) fn and(&self, schemas: impl IntoIterator<Item = &'a Value>) -> Self {
        let (mut facts, mut pending) = (self.clone(), Vec::from_iter(schemas));
        let Document { root, budget, .. } = *self.document;
        while let Some(schema) = pending.pop().filter(|_| facts.parts.len() < MAX_PARTS) {
            let list = |keyword: &str| schema[keyword].as_array().map(Vec::as_slice);
            let [all_of, listed] = [list("allOf"), values(schema)].map(Option::unwrap_or_default);
            if budget.spend(1 + all_of.len() + listed.len() / 4).is_none() {
                break;
            } else if *schema == false {
                facts.types = Types::NONE;
            } else if schema.is_object() && !facts.has(schema) {
                let unions = ["anyOf", "oneOf"].map(list);
                let is_plain = unions == [None, None] && listed.is_empty();
                budget.spend(if is_plain { 0 } else { 16 });
                let types =
                    if is_plain { Types::declared(schema) } else { Types::allowed(root, schema) };
                facts.types = facts.types.and(types);
                facts.parts.push(schema);
                facts.unions.extend(unions.into_iter().flatten());
                pending.extend(all_of.iter().chain(target(root, schema).map(|(_, next)| next)));
            }
        }
        facts
    }

    pub(super) fn has(&self, schema: &Value) -> bool {
        self.parts.iter().any(|part| std::ptr::eq(*part, schema))
    }

    /// The value of `keyword` in each part that has it.
    pub(super) fn all(&self, keyword: &str) -> impl Iterator<Item = &'a Value> {
        self.document.budget.spend(self.parts.len() / 4);
        self.parts.iter().filter_map(move |part| part.get(keyword))
    }

    /// The values that it can have, if they are listed.
    pub(super) fn listed(&self) -> Option<Vec<&'a Value>> {
        let shortest =
            self.parts.iter().filter_map(|part| values(part)).min_by_key(|all| all.len());
        Some(shortest?.iter().filter(|value| !self.rules_out(value)).collect())
    }

    pub(super) fn required(&self) -> Vec<&'a str> {
        let lists = self.all("required").filter_map(Value::as_array);
        self.counted(lists.flatten().filter_map(Value::as_str).collect())
    }

    /// The properties that are listed or required.
    pub(super) fn keys(&self) -> Vec<&'a str> {
        let listed = self.all("properties").filter_map(Value::as_object).flatten();
        let mut seen = HashSet::new();
        let keys = listed.map(|(key, _)| key.as_str()).chain(self.required());
        self.counted(keys.filter(|key| seen.insert(*key)).collect())
    }

    fn counted(&self, keys: Vec<&'a str>) -> Vec<&'a str> {
        self.document.budget.spend(keys.len()).map_or(Vec::new(), |()| keys)
    }

    /// What holds for the property `key`, if an object has it.
    pub(super) fn property(&self, key: &str) -> Self {
        let mut schemas = Vec::new();
        self.document.budget.spend(self.parts.len() / 4);
        for part in &self.parts {
            let listed = part["properties"].get(key);
            let mut is_additional = listed.is_none();
            for (pattern, schema) in part["patternProperties"].as_object().into_iter().flatten() {
                let matches = self.document.matches(pattern, key);
                is_additional &= matches == Some(false);
                schemas.extend((matches == Some(true)).then_some(schema));
            }
            schemas.extend(listed.or(part.get("additionalProperties").filter(|_| is_additional)));
        }
        Self::of(self.document, schemas)
    }

    /// What holds for every item of an array.
    pub(super) fn items(&self) -> Self {
        let whole = self.parts.iter().filter(|part| part.get("prefixItems").is_none());
        Self::of(self.document, whole.filter_map(|part| part.get("items")))
    }

    /// The least and the most of `Length` or `Items`.
    pub(super) fn sizes(&self, unit: &str) -> (u64, u64) {
        let [least, most] = ["min", "max"].map(|end| format!("{end}{unit}"));
        let least = self.all(&least).filter_map(Value::as_u64).max();
        (least.unwrap_or(0), self.all(&most).filter_map(Value::as_u64).min().unwrap_or(u64::MAX))
    }

    /// The least and the greatest number. An exclusive bound gives the next float within it.
    pub(super) fn range(&self) -> (f64, f64) {
        let bounds = |inclusive: &'static str, exclusive: &'static str, inward: fn(f64) -> f64| {
            self.parts.iter().flat_map(move |part| {
                // In draft 4, the exclusive keyword is a flag on the other.
                let open = if part[exclusive] == true { inclusive } else { exclusive };
                [part[inclusive].as_f64(), part[open].as_f64().map(inward)].into_iter().flatten()
            })
        };
        (
            bounds("minimum", "exclusiveMinimum", f64::next_up).fold(f64::NEG_INFINITY, f64::max),
            bounds("maximum", "exclusiveMaximum", f64::next_down).fold(f64::INFINITY, f64::min),
        )
    }

    /// Whether it is sure that this is not `value`.
    pub(super) fn rules_out(&self, value: &Value) -> bool {
        self.rules_out_within(value, 3)
    }

    fn rules_out_within(&self, value: &Value, depth: usize) -> bool {
        let omits = |all: &[Value]| {
            self.document.budget.spend(1 + all.len() / 16).is_some()
                && !all.iter().any(|other| may_be_equal(value, other))
        };
        let is_outside = match value {
            Value::Number(number) => {
                let ((least, most), number) = (self.range(), number.as_f64().unwrap_or_default());
                number < least || number > most
            }
            Value::String(text) => {
                let ((least, most), length) = (self.sizes("Length"), text.chars().count() as u64);
                let misses = |pattern| self.document.matches(pattern, text) == Some(false);
                length < least || length > most || self.patterns().into_iter().any(misses)
            }
            _ => false,
        };
        let fails = |option| Self::of(self.document, [option]).rules_out_within(value, depth - 1);
        let is_whole = value.as_f64().is_some_and(|number| number.fract() == 0.0);
        !self.types.has(if is_whole { JsonType::Integer } else { JsonType::of(value) })
            || is_outside
            || self.all("not").any(|not| self.is_met_by(not, value))
            || self.parts.iter().filter_map(|part| values(part)).any(omits)
            || depth > 0 && self.unions.iter().any(|options| options.iter().all(fails))
    }

    /// Whether `schema` only lists values or gives a pattern, and `value` is one of those.
    fn is_met_by(&self, schema: &Value, value: &Value) -> bool {
        let matches = || self.document.matches(schema["pattern"].as_str()?, value.as_str()?);
        let is_listed = |all: &[Value]| {
            self.document.budget.spend(all.len() / 16).is_some() && all.contains(value)
        };
        schema.as_object().is_some_and(|keywords| keywords.len() == 1)
            && (values(schema).is_some_and(is_listed) || matches() == Some(true))
    }

    pub(super) fn patterns(&self) -> Vec<&'a str> {
        self.all("pattern").filter_map(Value::as_str).collect()
    }
}

/// 1 and 1.0 are one value, also within a list or an object.
fn may_be_equal(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(one), Value::Number(other)) => one.as_f64() == other.as_f64(),
        (Value::Array(_), Value::Array(_)) | (Value::Object(_), Value::Object(_)) => true,
        _ => one == other,
    }
}
