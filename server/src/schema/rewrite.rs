//! Rewrites what llguidance refuses in keywords that it enforces.
//!
//! Every value that the new schema allows is valid under the old one.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::automaton::Language;
use super::budget::Budget;
use super::collections::replace_collections;
use super::dialects::normalize;
use super::facts::Document;
use super::logic::{also, replace_logic};
use super::patterns::{ZOD_DURATION, format_regex, look_aheads, looks_around};
use super::recursion::unroll;
use super::sets::MARK;
use super::tree::{resolve, walk};
use super::types::{JsonType, MAX_VALUES, Types, values};

/// The most properties of a union's first object that are tried as its tag.
const MAX_TAGS: usize = 8;
/// A rewrite may add a copy of what it started from, and the grammar is read as JSON of 128 levels.
const MAX_LEVELS: usize = 96;

pub(crate) fn rewrite(root: &mut Value, budget: &Budget) {
    normalize(root, budget);
    let (original, mut tags) = (root.clone(), Vec::new());
    let document = Document::new(&original, budget);
    walk(root, &mut |schema, at| {
        if schema["not"] == json!({})
            || schema["not"] == true
            || refers_to_nothing(&original, schema)
        {
            return *schema = false.into();
        }
        let Value::Object(keywords) = schema else { return };
        drop_idle_keywords(keywords);
        narrow_vast_bounds(keywords);
        split_pattern(keywords, budget);
        drop_options_that_look_around(keywords);
        replace_property_names(&original, keywords, budget);
        if !keywords.contains_key("anyOf")
            && let Some(Value::Array(options)) = keywords.get("oneOf")
            && let Some(needed) = tags_that_separate(&original, options, at)
        {
            tags.extend(needed);
            let options = keywords.shift_remove("oneOf").unwrap_or_default();
            keywords.insert("anyOf".into(), options);
        }
        if at.matches('/').count() < MAX_LEVELS {
            replace_collections(&document, schema);
            replace_logic(&document, schema);
        }
    });
    for (at, tag) in tags {
        let Some(object) = root.pointer_mut(&at).and_then(Value::as_object_mut) else { continue };
        let required = object.entry("required").or_insert(json!([])).as_array_mut();
        if let Some(required) = required.filter(|required| !required.contains(&tag)) {
            required.push(tag);
        }
    }
    unroll(root, budget);
}

/// llguidance leaves out a property that can have no value, but not behind a reference.
fn refers_to_nothing(root: &Value, schema: &Value) -> bool {
    schema["$ref"].is_string()
        && (resolve(root, schema).1 == false || Types::allowed(root, schema) == Types::NONE)
}

/// A format that no one can check, such as pydantic's `path`, is only a note.
fn drop_idle_keywords(keywords: &mut Map<String, Value>) {
    let holds_one = keywords.get("maxItems").and_then(Value::as_u64).is_some_and(|most| most < 2);
    let is_duration = keywords.get("format").is_some_and(|format| format == "duration");
    keywords.retain(|keyword, value| match (keyword.as_str(), value.as_str()) {
        ("format", Some(format)) => format_regex(format).is_some(),
        ("pattern", Some(ZOD_DURATION)) => !is_duration,
        _ => true,
    });
    if keywords.shift_remove("uniqueItems").is_some_and(|is_set| is_set == true) && !holds_one {
        keywords.insert(MARK.into(), true.into());
    }
}

/// Generators give the range of a double, for which llguidance cannot write a pattern.
fn narrow_vast_bounds(keywords: &mut Map<String, Value>) {
    let ends = [
        ("maximum", 1.0),
        ("exclusiveMaximum", 1.0),
        ("minimum", -1.0),
        ("exclusiveMinimum", -1.0),
    ];
    for (keyword, sign) in ends {
        let is_vast = |bound: &&mut Value| bound.as_f64().is_some_and(|bound| bound * sign > 1e30);
        if let Some(bound) = keywords.get_mut(keyword).filter(is_vast) {
            *bound = (sign * 1e18).into();
        }
    }
}

/// Patterns that together say what `pattern` does, if it looks ahead only from its start.
fn without_look_ahead(pattern: &str, budget: &Budget) -> Option<Vec<String>> {
    let plain = |(part, holds): (String, bool)| match holds {
        _ if looks_around(&part) => None,
        true => Some(part),
        false => Language { all: &[], none: &[&part] }.pattern(budget),
    };
    look_aheads(pattern).into_iter().map(plain).collect()
}

fn split_pattern(keywords: &mut Map<String, Value>, budget: &Budget) {
    let pattern = keywords.get("pattern").and_then(Value::as_str).filter(|text| looks_around(text));
    let Some(mut patterns) = pattern.and_then(|text| without_look_ahead(text, budget)) else {
        return;
    };
    keywords.insert("pattern".into(), patterns.pop().into());
    patterns.into_iter().for_each(|pattern| also(keywords, json!({"pattern": pattern})));
}

/// A `Decimal` with a limit on its digits is a number, or a string that no lexer can follow.
fn drop_options_that_look_around(keywords: &mut Map<String, Value>) {
    let Some(Value::Array(options)) = keywords.get_mut("anyOf") else { return };
    let is_beyond = |pattern: &str| look_aheads(pattern).iter().any(|(part, _)| looks_around(part));
    if options.iter().any(|option| option["type"] == "number") {
        options.retain(|one| {
            one["type"] != "string" || !one["pattern"].as_str().is_some_and(is_beyond)
        });
    }
}

/// Turns the `propertyNames` of a dictionary into `properties` or `patternProperties`.
fn replace_property_names(root: &Value, keywords: &mut Map<String, Value>, budget: &Budget) {
    const NOTES: [&str; 4] = ["type", "title", "description", "$comment"];
    let Some(names) = keywords.get("propertyNames").cloned() else { return };
    if !is_dictionary(keywords) {
        keywords.shift_remove("propertyNames");
        return also(keywords, json!({"propertyNames": names}));
    }
    let names = resolve(root, &names).1;
    let rules = names.as_object().into_iter().flat_map(Map::keys);
    let rules: Vec<_> =
        rules.map(String::as_str).filter(|key| !NOTES.contains(key)).take(3).collect();
    let length = |keyword: &str| names[keyword].as_u64().map(|length| length.to_string());
    let pattern = match rules[..] {
        _ if *names == false || !Types::declared(names).has(JsonType::String) => None,
        [] => return drop(keywords.shift_remove("propertyNames")),
        ["pattern"] | ["format", "pattern"] => names["pattern"].as_str().map(String::from),
        ["format"] => {
            names["format"].as_str().and_then(format_regex).map(|all| format!("^(?:{all})$"))
        }
        ["enum" | "const"] => {
            return list_properties(keywords, values(names).unwrap_or_default(), budget);
        }
        _ if rules.iter().all(|rule| ["minLength", "maxLength"].contains(rule)) => {
            let (least, most) = (length("minLength").unwrap_or("0".into()), length("maxLength"));
            Some(format!("^.{{{least},{}}}$", most.unwrap_or_default()))
        }
        _ => None,
    };
    if let Some(pattern) = pattern {
        let values = keywords.insert("additionalProperties".into(), false.into());
        keywords
            .insert("patternProperties".into(), json!({pattern: values.unwrap_or(true.into())}));
        keywords.shift_remove("propertyNames");
    }
}

fn is_dictionary(keywords: &Map<String, Value>) -> bool {
    let is_empty = |&keyword: &&str| keywords.get(keyword).is_none_or(|all| *all == json!({}));
    ["properties", "patternProperties"].iter().all(is_empty)
}

fn list_properties(keywords: &mut Map<String, Value>, names: &[Value], budget: &Budget) {
    let each = keywords.get("additionalProperties").cloned().unwrap_or(true.into());
    let names = names.iter().filter_map(Value::as_str);
    let each_bytes = each.to_string().len();
    if budget.grow(|| names.clone().map(|name| name.len() + each_bytes).sum()).is_some() {
        keywords.insert("properties".into(), names.map(|name| (name, each.clone())).collect());
        keywords.insert("additionalProperties".into(), false.into());
        keywords.shift_remove("propertyNames");
    }
}

/// If no value can match two of the `options` of the `oneOf` at `at`: the tags that must be required
/// for that, each with the place of its object once the keyword is `anyOf`.
fn tags_that_separate(root: &Value, options: &[Value], at: &str) -> Option<Vec<(String, Value)>> {
    if are_distinct(root, options.iter()) {
        return Some(Vec::new());
    }
    let (mut objects, mut taken, only_object) = (Vec::new(), Types::NONE, JsonType::Object.into());
    for (index, option) in options.iter().enumerate() {
        let types = Types::allowed(root, option);
        if types == only_object {
            let (pointer, object) = resolve(root, option);
            objects.push((
                pointer.map_or_else(|| format!("{at}/anyOf/{index}"), String::from),
                object,
            ));
        } else if taken.and(types) == Types::NONE {
            taken = [taken, types].into_iter().collect();
        } else {
            return None;
        }
    }
    match &objects[..] {
        [_, ..] if taken.has(JsonType::Object) => None,
        [] | [_] => Some(Vec::new()),
        [(_, first), ..] => {
            let is_listed = |(_, schema): &(_, &Value)| values(resolve(root, schema).1).is_some();
            let candidates = first["properties"].as_object()?.iter().filter(is_listed);
            let (tag, _) = candidates.take(MAX_TAGS).find(|&(tag, _)| {
                are_distinct(root, objects.iter().map(|(_, object)| &object["properties"][tag]))
            })?;
            Some(objects.iter().map(|(at, _)| (at.clone(), tag.as_str().into())).collect())
        }
    }
}

/// Whether each schema lists its values, and no value is listed twice.
fn are_distinct<'a>(root: &'a Value, mut schemas: impl Iterator<Item = &'a Value>) -> bool {
    let mut seen = HashSet::new();
    let mut is_new = |value: &Value| match value {
        Value::Array(_) | Value::Object(_) => false,
        // 1 and 1.0 are one value.
        Value::Number(number) => seen.insert(format!("{:?}", number.as_f64())),
        other => seen.insert(other.to_string()),
    };
    schemas.all(|schema| {
        let listed = values(resolve(root, schema).1).filter(|all| all.len() <= MAX_VALUES);
        listed.is_some_and(|all| all.iter().all(&mut is_new))
    })
}
