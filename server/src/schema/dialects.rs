//! Brings the drafts of JSON Schema to one spelling, in which each `$ref` names a definition.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::budget::Budget;
use super::patterns::from_javascript;
use super::shape::is_rule;
use super::tree::{DEFINITIONS, walk};

pub(super) fn normalize(root: &mut Value, budget: &Budget) {
    let draft = root["$schema"].as_str().unwrap_or_default();
    let is_old = (3..=7).any(|number| draft.contains(&format!("draft-0{number}")));
    hoist_references(root, budget);
    walk(root, &mut |schema, at| {
        let Value::Object(keywords) = schema else { return };
        // llguidance joins even an unknown keyword to a `$ref`, which it cannot if that recurs. With
        // `$schema`, it would skip those that the draft does not know, and some are written here.
        keywords.retain(|key, _| {
            is_rule(key) || DEFINITIONS.contains(&key.as_str()) || key == "x-guidance"
        });
        if is_old {
            keywords.shift_remove("prefixItems");
            // These drafts ignore what is beside a reference. At the top, the server may have put it.
            if keywords.contains_key("$ref") && !at.is_empty() {
                keywords.retain(|key, _| key == "$ref" || DEFINITIONS.contains(&key.as_str()));
            }
        }
        // llguidance takes it for the sign of an old draft, and would then skip `prefixItems`.
        if !keywords.get("items").is_some_and(Value::is_array) {
            keywords.shift_remove("additionalItems");
        }
        collect_required(keywords);
        respell_patterns(keywords);
    });
}

/// Drops the texts for readers, which are most of the bytes of a large schema.
pub(crate) fn strip_notes(root: &mut Value) {
    const NOTES: [&str; 5] =
        ["description", "markdownDescription", "title", "$comment", "examples"];
    walk(root, &mut |schema, _| {
        if let Value::Object(keywords) = schema {
            keywords.retain(|key, _| !NOTES.contains(&key.as_str()));
        }
    });
}

fn respell_patterns(keywords: &mut Map<String, Value>) {
    if let Some(Value::String(pattern)) = keywords.get_mut("pattern") {
        *pattern = from_javascript(pattern);
    }
    if let Some(Value::Object(all)) = keywords.get_mut("patternProperties") {
        *all = std::mem::take(all)
            .into_iter()
            .map(|(key, schema)| (from_javascript(&key), schema))
            .collect();
    }
}

/// In draft 3, a property itself says that it is required.
fn collect_required(keywords: &mut Map<String, Value>) {
    keywords.retain(|key, value| key != "required" || !value.is_boolean());
    let properties = keywords.get("properties").and_then(Value::as_object).into_iter().flatten();
    let marked = properties.filter(|(_, schema)| schema["required"] == true);
    let names: Vec<Value> = marked.map(|(name, _)| name.as_str().into()).collect();
    if !names.is_empty()
        && let Value::Array(required) = keywords.entry("required").or_insert(json!([]))
    {
        required.extend(names);
    }
}

/// Copies what is referred to in any other way into `$defs`. llguidance knows no ids, anchors or
/// escapes, and a pointer into a keyword would break when that is rewritten.
fn hoist_references(root: &mut Value, budget: &Budget) {
    let mut ids = HashMap::new();
    walk(root, &mut |schema, at| {
        let anchor = schema["$anchor"].as_str().map(|name| format!("#{name}"));
        let id = schema["$id"].as_str().or(schema["id"].as_str());
        for id in anchor.into_iter().chain(id.map(|id| id.trim_end_matches('#').into())) {
            ids.entry(id).or_insert(at.to_owned());
        }
    });
    let (original, mut names, mut copies) = (root.clone(), HashMap::new(), Vec::new());
    let mut redirect = |schema: &mut Value, pending: &mut Vec<(String, Value)>| {
        let pointer = pointer_of(schema["$ref"].as_str()?, &ids)?;
        let target = original.pointer(&pointer)?;
        if !is_definition(&pointer) && !names.contains_key(&pointer) {
            let taken = |name: &String| original["$defs"].get(name).is_some();
            let mut free = (0..).map(|more| format!("ref{}{}", names.len(), "_".repeat(more)));
            let name = free.find(|name| !taken(name))?;
            pending.push((name.clone(), budget.copy(target)?));
            names.insert(pointer.clone(), format!("/$defs/{name}"));
        }
        schema["$ref"] = format!("#{}", names.get(&pointer).unwrap_or(&pointer)).into();
        Some(())
    };
    let mut pending = Vec::new();
    walk(root, &mut |schema, _| _ = redirect(schema, &mut pending));
    while let Some((name, mut copy)) = pending.pop() {
        walk(&mut copy, &mut |schema, _| _ = redirect(schema, &mut pending));
        copies.push((name, copy));
    }
    if let Some(keywords) = root.as_object_mut().filter(|_| !copies.is_empty())
        && let Value::Object(definitions) = keywords.entry("$defs").or_insert(json!({}))
    {
        definitions.extend(copies);
    }
}

fn is_definition(pointer: &str) -> bool {
    match pointer.splitn(3, '/').collect::<Vec<_>>()[..] {
        [_, folder, name] => DEFINITIONS.contains(&folder) && !name.contains(['/', '~']),
        _ => pointer.is_empty(),
    }
}

/// The JSON pointer of what `reference` names, if that is in this document.
fn pointer_of(reference: &str, ids: &HashMap<String, String>) -> Option<String> {
    if let Some(at) = ids.get(reference) {
        return Some(at.clone());
    }
    let (document, fragment) = reference.split_once('#').unwrap_or((reference, ""));
    let base = if document.is_empty() { "" } else { ids.get(document)? };
    match fragment.is_empty() || fragment.starts_with('/') {
        true => Some(format!("{base}{}", percent_decoded(fragment)?)),
        false => ids.get(&format!("#{fragment}")).cloned(),
    }
}

fn percent_decoded(text: &str) -> Option<String> {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(rest.bytes());
    }
    String::from_utf8(bytes).ok()
}
