//! The schemas within a schema, and the references between them.

use std::collections::HashMap;

use serde_json::{Map, Value};

pub(super) const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
/// The keywords that hold schemas by name, and those that hold one or a list.
const NAMED: [&str; 6] =
    ["dependencies", "dependentSchemas", "properties", "patternProperties", "$defs", "definitions"];
const UNNAMED: [&str; 14] = [
    "not",
    "if",
    "then",
    "else",
    "contains",
    "propertyNames",
    "unevaluatedProperties",
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "anyOf",
    "oneOf",
    "allOf",
];
const MAX_CHAIN: usize = 16;

/// Calls `visit` with the JSON pointer of each schema, and then with those of the schemas in it.
/// The JSON parser's own limit bounds this recursion, and `visit` must bound what it adds.
pub(super) fn walk(schema: &mut Value, visit: &mut impl FnMut(&mut Value, &str)) {
    walk_from(schema, &mut String::new(), visit);
}

/// All share one pointer, so a long name is not copied for each schema below it.
fn walk_from(schema: &mut Value, at: &mut String, visit: &mut impl FnMut(&mut Value, &str)) {
    if !schema.is_object() {
        return;
    }
    visit(schema, at);
    let mut enter = |inner: &mut Value, path: &str| {
        let before = at.len();
        at.push_str(path);
        walk_from(inner, at, visit);
        at.truncate(before);
    };
    for (keyword, value) in schema.as_object_mut().into_iter().flatten() {
        let is_unnamed = UNNAMED.contains(&keyword.as_str());
        match value {
            Value::Object(named) if NAMED.contains(&keyword.as_str()) => {
                for (name, inner) in named {
                    let name = name.replace('~', "~0").replace('/', "~1");
                    enter(inner, &format!("/{keyword}/{name}"));
                }
            }
            Value::Array(list) if is_unnamed => {
                for (index, inner) in list.iter_mut().enumerate() {
                    enter(inner, &format!("/{keyword}/{index}"));
                }
            }
            inner if is_unnamed => enter(inner, &format!("/{keyword}")),
            _ => {}
        }
    }
}

/// The JSON pointer in the `$ref` of `schema`, and what it points to.
pub(super) fn target<'a, 's>(root: &'a Value, schema: &'s Value) -> Option<(&'s str, &'a Value)> {
    let pointer = schema.get("$ref")?.as_str()?.strip_prefix('#')?;
    Some((pointer, root.pointer(pointer)?))
}

/// The schema at the end of a chain of references, and its pointer if there was any.
pub(super) fn resolve<'a>(root: &'a Value, schema: &'a Value) -> (Option<&'a str>, &'a Value) {
    let chain = std::iter::successors(target(root, schema), |(_, next)| target(root, next));
    chain.take(MAX_CHAIN).last().map_or((None, schema), |(at, last)| (Some(at), last))
}

pub(super) fn without_definitions(schema: &Value) -> Value {
    let Value::Object(keywords) = schema else { return schema.clone() };
    let kept = keywords.iter().filter(|(key, _)| !DEFINITIONS.contains(&key.as_str()));
    kept.map(|(key, value)| (key.clone(), value.clone())).collect::<Map<_, _>>().into()
}

/// A part of `root` as a schema of its own, with a copy of all that it refers to.
pub(crate) fn standalone(root: &Value, part: &Value) -> Value {
    let (mut parts, mut places, mut copies) = (vec![part], HashMap::new(), Vec::new());
    while let Some(&next) = parts.get(copies.len()) {
        let mut copy = without_definitions(next);
        walk(&mut copy, &mut |schema, _| {
            let Some((pointer, target)) = target(root, schema) else { return };
            let place = *places.entry(pointer.to_owned()).or_insert_with(|| {
                parts.push(target);
                parts.len() - 1
            });
            schema["$ref"] = format!("#/$defs/{place}").into();
        });
        copies.push(copy);
    }
    let mut copies = copies.into_iter().enumerate().map(|(place, copy)| (place.to_string(), copy));
    let (_, mut own) = copies.next().expect("the part itself is first");
    if let Some(keywords) = own.as_object_mut().filter(|_| parts.len() > 1) {
        keywords.insert("$defs".into(), copies.collect());
    }
    own
}
