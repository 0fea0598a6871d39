//! Finds the arrays whose items must differ. No grammar can say that, so the matcher checks it.

use serde_json::Value;

use super::tree::{target, walk};
use super::types::values;

/// What `uniqueItems: true` is renamed to, so that llguidance passes over it.
pub(super) const MARK: &str = "x-unique-items";
/// The widest range of integers that counts as a list of values.
const MAX_RANGE: i64 = 1024;

pub(crate) fn has_sets(schema: &mut Value) -> bool {
    let mut found = false;
    walk(schema, &mut |schema, _| found |= schema[MARK] == true);
    found
}

/// A place in a value, as all the schemas that may apply there, whichever alternatives are taken.
#[derive(Clone)]
pub(crate) struct Place<'a> {
    root: &'a Value,
    schemas: Vec<&'a Value>,
}

impl<'a> Place<'a> {
    pub(crate) fn top(root: &'a Value) -> Self {
        Self::new(root, vec![root])
    }

    fn new(root: &'a Value, mut pending: Vec<&'a Value>) -> Self {
        let (mut schemas, mut seen) = (Vec::new(), std::collections::HashSet::new());
        while let Some(schema) = pending.pop() {
            if seen.insert(std::ptr::from_ref(schema)) {
                let lists = ["allOf", "anyOf", "oneOf"].map(|keyword| schema[keyword].as_array());
                pending.extend(lists.into_iter().flatten().flatten());
                pending.extend(target(root, schema).map(|(_, target)| target));
                schemas.push(schema);
            }
        }
        Self { root, schemas }
    }

    pub(crate) fn property(&self, key: &str) -> Self {
        let inner = |schema: &&'a Value| {
            let patterned = schema["patternProperties"].as_object().into_iter().flatten();
            let own = schema["properties"].get(key).or(schema.get("additionalProperties"));
            patterned.map(|(_, schema)| schema).chain(own)
        };
        Self::new(self.root, self.schemas.iter().flat_map(inner).collect())
    }

    pub(crate) fn item(&self, index: usize) -> Self {
        let inner = |schema: &&'a Value| match &schema["items"] {
            Value::Array(tuple) => tuple.get(index).or(schema.get("additionalItems")),
            _ => schema["prefixItems"].get(index).or(schema.get("items")),
        };
        Self::new(self.root, self.schemas.iter().filter_map(inner).collect())
    }

    pub(crate) fn is_set(&self) -> bool {
        self.schemas.iter().any(|schema| schema[MARK] == true)
    }

    /// All that a value here can be, if that is a short list.
    pub(crate) fn listed(&self) -> Option<Vec<Value>> {
        let mut all = Vec::new();
        for schema in &self.schemas {
            let bounds = schema["minimum"].as_i64().zip(schema["maximum"].as_i64());
            let range = bounds.filter(|&(least, most)| most.saturating_sub(least) < MAX_RANGE);
            // Many ranges together are no short list.
            let range = range.filter(|_| all.len() < MAX_RANGE as usize);
            let refers = ["$ref", "allOf", "anyOf"].iter().any(|&key| schema.get(key).is_some());
            match (values(schema), schema["type"].as_str(), range) {
                (Some(values), ..) => all.extend_from_slice(values),
                (_, Some("null"), _) => all.push(Value::Null),
                (_, Some("boolean"), _) => all.extend([true, false].map(Value::from)),
                (_, Some("integer"), Some((least, most))) => {
                    all.extend((least..=most).map(Value::from))
                }
                _ if refers => {}
                _ => return None,
            }
        }
        let is_scalar = |value: &Value| !value.is_array() && !value.is_object();
        Some(all).filter(|all| !all.is_empty() && all.iter().all(is_scalar))
    }
}
