//! Rewrites the keywords about the members of objects and arrays that llguidance refuses.

use serde_json::{Map, Value, json};

use super::facts::{Document, Facts};
use super::logic::also;

pub(super) fn replace_collections(document: &Document, schema: &mut Value) {
    close_unevaluated(document, schema);
    let Value::Object(keywords) = schema else { return };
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

/// The items that an array must contain come first.
fn lead_with_contained(document: &Document, keywords: &mut Map<String, Value>) -> Option<()> {
    let wanted = keywords.get("contains").filter(|_| !keywords.contains_key("maxContains"))?;
    let count = keywords.get("minContains").map_or(Some(1), Value::as_u64)?;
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
