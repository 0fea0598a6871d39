//! Rewrites the keywords about the members of objects and arrays that llguidance refuses.

use serde_json::{Map, Value, json};

use super::automaton::{Language, NOTHING};
use super::facts::{Document, Facts};
use super::logic::also;
use super::negation::all_of;
use super::patterns::looks_around;

/// The most `patternProperties` that are set apart. Each pair of them may need a pattern.
const MAX_PATTERNS: usize = 6;
/// The highest `minContains`. Each of those items gets a copy of the schema.
const MAX_CONTAINED: u64 = 1024;

pub(super) fn replace_collections(document: &Document, schema: &mut Value) {
    close_unevaluated(document, schema);
    let Value::Object(keywords) = schema else { return };
    separate_patterns(document, keywords);
    lead_with_contained(document, keywords);
    settle_property_counts(keywords);
}

/// Without alternatives, the properties that are evaluated are those that any part lists.
fn close_unevaluated(document: &Document, schema: &mut Value) -> Option<()> {
    let others = schema.get("unevaluatedProperties")?.clone();
    let facts = Facts::of(document, [&*schema]);
    let mut closed = Value::Bool(true);
    if others != true && schema.get("additionalProperties").is_none() {
        if !facts.unions.is_empty() {
            return None;
        }
        let names = |keyword| {
            let all = facts.all(keyword).filter_map(Value::as_object).flatten();
            all.map(|(name, _)| (name.as_str(), true)).collect::<Value>()
        };
        closed = document.budget.copy(&json!({
            "properties": names("properties"),
            "patternProperties": names("patternProperties"),
            "additionalProperties": others,
        }))?;
    }
    let keywords = schema.as_object_mut()?;
    keywords.shift_remove("unevaluatedProperties");
    also(keywords, closed);
    Some(())
}

/// llguidance takes only plain patterns, of which no key matches two. Such an object is then closed,
/// as the new patterns may miss keys that the old ones match.
fn separate_patterns(document: &Document, keywords: &mut Map<String, Value>) -> Option<()> {
    let budget = document.budget;
    let old =
        keywords.get("patternProperties")?.as_object().filter(|all| all.len() <= MAX_PATTERNS)?;
    let patterns: Vec<_> = old.keys().map(String::as_str).collect();
    let pairs = (0..patterns.len()).flat_map(|one| (0..one).map(move |other| (other, one)));
    let pairs = pairs.map(|(one, other)| vec![patterns[one], patterns[other]]);
    let mut groups: Vec<_> =
        pairs.filter(|all| !Language { all, none: &[] }.is_empty(budget)).collect();
    if groups.is_empty() && !patterns.iter().any(|pattern| looks_around(pattern)) {
        return None;
    }
    groups.extend(patterns.iter().map(|&pattern| vec![pattern]));
    let joined =
        |all: &[&str]| all.iter().map(|&key| budget.copy(&old[key])).collect::<Option<Vec<_>>>();
    let mut new = Map::new();
    for all in &groups {
        let none: Vec<_> = patterns.iter().copied().filter(|one| !all.contains(one)).collect();
        let keys = Language { all, none: &none }.pattern(budget)?;
        if keys != NOTHING {
            new.insert(keys, all_of(joined(all)?));
        }
    }
    let mut listed =
        keywords.get("properties").and_then(Value::as_object).cloned().unwrap_or_default();
    for (key, schema) in &mut listed {
        let matches = |&pattern| Some(document.matches(pattern, key)?.then_some(pattern));
        let all: Vec<_> = patterns.iter().map(matches).collect::<Option<_>>()?;
        let all: Vec<_> = all.into_iter().flatten().collect();
        *schema = all_of([vec![schema.take()], joined(&all)?].concat());
    }
    keywords.insert("properties".into(), listed.into());
    keywords.insert("patternProperties".into(), new.into());
    keywords.insert("additionalProperties".into(), false.into());
    Some(())
}

/// The items that an array must contain come first.
fn lead_with_contained(document: &Document, keywords: &mut Map<String, Value>) -> Option<()> {
    let wanted = keywords.get("contains").filter(|_| !keywords.contains_key("maxContains"))?;
    let count = keywords.get("minContains").map_or(Some(1), Value::as_u64);
    let count = count.filter(|&count| count <= MAX_CONTAINED)?;
    let first: Vec<_> = (0..count).map(|_| document.budget.copy(wanted)).collect::<Option<_>>()?;
    keywords.retain(|keyword, _| keyword != "contains" && keyword != "minContains");
    also(keywords, json!({"prefixItems": first, "minItems": count}));
    Some(())
}

/// llguidance counts optional properties only in a closed object, and only up to one.
fn settle_property_counts(keywords: &mut Map<String, Value>) -> Option<()> {
    let count = |keyword| keywords.get(keyword).and_then(Value::as_u64).map(|count| count as usize);
    let (least, most) = (count("minProperties").unwrap_or(0), count("maxProperties"));
    let listed = keywords.get("properties")?.as_object().filter(|_| least > 0 || most.is_some())?;
    let names = keywords.get("required").and_then(Value::as_array).into_iter().flatten();
    let required: std::collections::HashSet<_> = names.filter_map(Value::as_str).collect();
    let is_optional =
        |&(key, schema): &(&String, &Value)| !required.contains(&**key) && *schema != false;
    let optional: Vec<Value> =
        listed.iter().filter(is_optional).map(|(key, _)| (&**key).into()).collect();
    let needed = least.saturating_sub(required.len());
    let room = most.map(|most| most.saturating_sub(required.len()));
    if optional.is_empty() || needed == 0 && room.is_none() || needed > optional.len() {
        return None;
    }
    // To close it must not rule out what another keyword lists.
    let others = ["patternProperties", "allOf", "anyOf", "oneOf", "$ref"];
    let can_close = required.iter().all(|key| listed.contains_key(*key))
        && !others.iter().any(|&keyword| keywords.contains_key(keyword));
    if !can_close {
        let with = |key: &Value| json!({"required": [key]});
        let options: Vec<_> = optional.iter().map(with).collect();
        (needed == 1 && room.is_none()).then_some(())?;
        keywords.shift_remove("minProperties");
        also(keywords, json!({"anyOf": options}));
        return Some(());
    }
    if room.is_some_and(|room| room >= optional.len()) {
        keywords.shift_remove("maxProperties");
    }
    keywords.insert("additionalProperties".into(), false.into());
    let required = keywords.entry("required").or_insert(json!([])).as_array_mut()?;
    required.extend(optional.into_iter().take(needed.saturating_sub(1)));
    Some(())
}
