//! Unrolls a recursive reference that has other keywords beside it.
//!
//! llguidance can join keywords only to a definition that it has finished reading. So such a schema
//! becomes a definition of its own, with a copy of what it refers to, and the copy refers back plainly.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::budget::Budget;
use super::tree::{DEFINITIONS, target, walk, without_definitions};

/// How many references in a row are replaced.
const MAX_CHAIN: usize = 4;

pub(super) fn unroll(root: &mut Value, budget: &Budget) -> Option<()> {
    let mut refers = HashMap::<String, HashSet<String>>::new();
    walk(root, &mut |schema, at| {
        let pointer = schema["$ref"].as_str().and_then(|to| to.strip_prefix('#'));
        refers.entry(definition_of(at).into()).or_default().extend(pointer.map(String::from));
    });
    let leads_to = |from: &str, to: &str| {
        let (mut pending, mut seen) = (vec![from], HashSet::new());
        while let Some(next) = pending.pop().filter(|_| budget.spend(1).is_some()) {
            if next == to {
                return true;
            } else if seen.insert(next) {
                pending.extend(refers.get(next).into_iter().flatten().map(String::as_str));
            }
        }
        false
    };
    let taken: HashSet<_> = refers.keys().cloned().collect();
    let mut names =
        (0..).map(|number| format!("/$defs/unrolled{number}")).filter(|at| !taken.contains(at));
    let (mut moved, mut pending) = (Vec::new(), Vec::new());
    let mut look = |schema: &mut Value, owner: &str, pending: &mut Vec<(String, String, Value)>| {
        let mut is_recursive = false;
        joined_references(schema, false, &mut |part| {
            let pointer = part["$ref"].as_str().and_then(|to| to.strip_prefix('#'));
            is_recursive |= pointer.is_some_and(|pointer| leads_to(pointer, owner));
        });
        if let Some(name) = is_recursive.then(|| names.next()).flatten() {
            let own = without_definitions(schema);
            let keywords = schema.as_object_mut().expect("it has a reference");
            keywords.retain(|key, _| DEFINITIONS.contains(&key.as_str()) || key == "x-guidance");
            keywords.insert("$ref".into(), format!("#{name}").into());
            pending.push((name, owner.into(), own));
        }
    };
    let mut unrolled = root.clone();
    walk(&mut unrolled, &mut |schema, at| look(schema, definition_of(at), &mut pending));
    while let Some((name, owner, mut own)) = pending.pop() {
        let is_joined = |at: &str| {
            at.split('/').skip(1).step_by(2).all(|key| ["allOf", "anyOf"].contains(&key))
        };
        walk(&mut own, &mut |schema, at| {
            if !is_joined(at) {
                look(schema, &owner, &mut pending);
            }
        });
        moved.push((name, owner, own));
    }
    if moved.is_empty() {
        return Some(());
    }
    let define = |root: &mut Value, name: &str, schema: Value| {
        let definitions = root.as_object_mut()?.entry("$defs").or_insert(json!({}));
        definitions.as_object_mut()?.insert(name.strip_prefix("/$defs/")?.into(), schema);
        Some(())
    };
    moved.iter().try_for_each(|(name, _, own)| define(&mut unrolled, name, own.clone()))?;
    for (name, owner, mut own) in moved {
        for _ in 0..MAX_CHAIN {
            joined_references(&mut own, false, &mut |part| {
                let found = target(&unrolled, part);
                let is_open = |at: &str| !taken.contains(at) || leads_to(at, &owner);
                let found = found
                    .filter(|(at, _)| is_open(at))
                    .map(|(_, found)| without_definitions(found));
                if let (Some(copy), Value::Object(keywords)) =
                    (found.and_then(|found| budget.copy(&found)), part)
                {
                    keywords.shift_remove("$ref");
                    let rest = Value::from(std::mem::take(keywords));
                    keywords.insert("allOf".into(), json!([copy, rest]));
                }
            });
        }
        define(&mut unrolled, &name, own)?;
    }
    budget.check().map(|()| *root = unrolled)
}

/// The pointer of the definition that `at` is in, or that of the root.
fn definition_of(at: &str) -> &str {
    let mut segments = at.split('/').skip(1);
    match (segments.next(), segments.next()) {
        (Some(folder), Some(name)) if DEFINITIONS.contains(&folder) => {
            &at[..2 + folder.len() + name.len()]
        }
        _ => "",
    }
}

/// Visits each schema with a `$ref` that applies to the same value as other keywords do.
fn joined_references(schema: &mut Value, is_joined: bool, visit: &mut impl FnMut(&mut Value)) {
    let Value::Object(keywords) = schema else { return };
    let rules =
        keywords.keys().filter(|key| !DEFINITIONS.contains(&key.as_str()) && *key != "x-guidance");
    let has_parts =
        keywords.get("allOf").and_then(Value::as_array).is_some_and(|all| all.len() > 1);
    let is_joined = is_joined || has_parts || rules.count() > 1;
    let lists = keywords.iter_mut().filter(|(key, _)| *key == "allOf" || *key == "anyOf");
    for part in lists.filter_map(|(_, list)| list.as_array_mut()).flatten() {
        joined_references(part, is_joined, visit);
    }
    if is_joined && keywords.contains_key("$ref") {
        visit(schema);
    }
}
