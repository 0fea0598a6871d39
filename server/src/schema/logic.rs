//! Turns `oneOf`, `not`, `if` and dependencies into `anyOf` and `allOf`.
//!
//! These need to know that a value fails a schema, so they read the schemas within them before
//! anything has narrowed those. A keyword stays if no way is found.

use serde_json::{Map, Value, json};

use super::facts::{Document, Facts};
use super::negation::{Ways, all_of, avoid, avoid_all};
use super::types::{JsonType, Types};

/// The alternatives that the conditions of one schema may give, and its dependencies.
const MAX_CASES: usize = 64;
const MAX_DEPENDENT_CASES: usize = 16;
/// The most options of a `oneOf` that are set apart. Each is compared with all the others.
pub(super) const MAX_OPTIONS: usize = 512;
const CONDITION: [&str; 3] = ["if", "then", "else"];
const DEPENDENCIES: [&str; 3] = ["dependencies", "dependentRequired", "dependentSchemas"];

pub(super) fn replace_logic(document: &Document, schema: &mut Value) {
    replace(document, schema, &["oneOf"], exactly_one);
    replace(document, schema, &["not"], |facts, found| avoid(facts, &found["not"]).into_schema());
    replace(document, schema, &DEPENDENCIES, dependencies);
    replace_conditions(document, schema);
}

/// Takes `keywords` out of `schema`, and adds what `make` gives for them, or else puts them back.
fn replace(
    document: &Document,
    schema: &mut Value,
    keywords: &[&str],
    make: impl for<'a> FnOnce(&Facts<'a>, &'a Value) -> Option<Value>,
) {
    let Some(found) = take(schema, keywords) else { return };
    let made = make(&Facts::of(document, [&*schema]), &found);
    let fits = |made: &Value| {
        document.budget.grow(|| made.to_string().len().saturating_sub(found.to_string().len()));
        document.budget.check().is_some()
    };
    let made = made.filter(fits);
    let Value::Object(own) = schema else { return };
    match (made, found) {
        (Some(made), _) => also(own, made),
        (None, Value::Object(found)) => own.extend(found),
        (None, _) => {}
    }
}

fn take(schema: &mut Value, keywords: &[&str]) -> Option<Value> {
    let own = schema.as_object_mut()?;
    let found: Map<_, _> = keywords.iter().filter_map(|&key| own.shift_remove_entry(key)).collect();
    (!found.is_empty()).then(|| found.into())
}

/// Adds a schema that must hold too.
pub(super) fn also(keywords: &mut Map<String, Value>, mut schema: Value) {
    let is_union = schema.as_object().is_some_and(|all| all.keys().eq(["anyOf"]));
    if is_union && !keywords.contains_key("anyOf") {
        keywords.insert("anyOf".into(), schema["anyOf"].take());
    } else if schema != true
        // llguidance refuses an `allOf` that is no list.
        && let Value::Array(parts) = keywords.entry("allOf").or_insert(json!([]))
    {
        parts.push(schema);
    }
}

/// Each option, where it fails all the others. One that cannot be told from another is left out.
fn exactly_one<'a>(facts: &Facts<'a>, found: &'a Value) -> Option<Value> {
    let options = found["oneOf"].as_array().filter(|all| all.len() <= MAX_OPTIONS)?;
    let one = |(index, option): (usize, &'a Value)| {
        facts.document.budget.check()?;
        let others = options[..index].iter().chain(&options[index + 1..]);
        let apart = avoid_all(&facts.and([option]), others).into_schema()?;
        Some(all_of(vec![option.clone(), apart]))
    };
    let options: Vec<_> = options.iter().enumerate().filter_map(one).collect();
    (!options.is_empty()).then(|| json!({"anyOf": options}))
}

fn any_of(cases: Vec<Vec<Value>>) -> Option<Value> {
    Ways::AnyOf(cases.into_iter().map(all_of).collect()).into_schema()
}

/// Unlike `concat`, it copies no schema.
fn join(lists: [Vec<Value>; 2]) -> Vec<Value> {
    lists.into_iter().flatten().collect()
}

/// A case for each choice of the properties that others depend on.
fn dependencies<'a>(facts: &Facts<'a>, found: &'a Value) -> Option<Value> {
    let budget = facts.document.budget;
    let lists: Option<Vec<_>> = found.as_object()?.values().map(Value::as_object).collect();
    let mut cases: Vec<Vec<Value>> = vec![Vec::new()];
    for (key, needs) in lists?.into_iter().flatten().filter(|_| facts.types.has(JsonType::Object)) {
        let names = needs.as_array().map_or(&[][..], Vec::as_slice);
        let mut next = Vec::new();
        for case in cases {
            budget.check()?;
            let known = facts.and(&case);
            let required = known.required();
            let is_possible = |name: &str| known.property(name).types != Types::NONE;
            let names = || names.iter().filter_map(Value::as_str);
            if !is_possible(key) || needs.is_array() && names().all(|name| required.contains(&name))
            {
                next.push(case);
                continue;
            }
            let copy = || case.iter().map(|part| budget.copy(part)).collect::<Option<Vec<_>>>();
            if !required.contains(&key.as_str()) {
                next.push(join([copy()?, vec![json!({"properties": {key: false}})]]));
            }
            if names().all(is_possible) {
                let present: Vec<_> = names().chain([key.as_str()]).collect();
                let schema = if needs.is_array() { true.into() } else { budget.copy(needs)? };
                next.push(join([case, vec![json!({"required": present}), schema]]));
            }
        }
        // The first case has the fewest properties and the last the most, so each stays possible.
        let (count, most) = (next.len(), MAX_DEPENDENT_CASES);
        let is_kept = |index: usize| {
            count <= most || (0..most).any(|k| k * (count - 1) / (most - 1) == index)
        };
        cases = next
            .into_iter()
            .enumerate()
            .filter(|&(at, _)| is_kept(at))
            .map(|kept| kept.1)
            .collect();
    }
    any_of(cases)
}

/// Those of an `allOf` are taken together, since the case of one mostly decides the others.
fn replace_conditions(document: &Document, schema: &mut Value) {
    let has_condition = |part: &Value| CONDITION.iter().any(|&key| part.get(key).is_some());
    let parts = schema["allOf"].as_array().into_iter().flatten();
    if !parts.chain([&*schema]).any(has_condition) {
        return;
    }
    let mut rest = schema.clone();
    let mut conditions = Vec::from_iter(take(&mut rest, &CONDITION));
    let parts = rest.get_mut("allOf").and_then(Value::as_array_mut).into_iter().flatten();
    conditions.extend(parts.filter_map(|part| take(part, &CONDITION)));
    let made = cases(&Facts::of(document, [&rest]), &conditions).and_then(any_of);
    if let (Some(made), Some(()), Value::Object(own)) = (made, document.budget.check(), &mut rest) {
        also(own, made);
        *schema = rest;
    }
}

fn cases<'a>(facts: &Facts<'a>, conditions: &'a [Value]) -> Option<Vec<Vec<Value>>> {
    let budget = facts.document.budget;
    let mut cases: Vec<Vec<Value>> = vec![Vec::new()];
    for condition in conditions {
        let Some(test) = condition.get("if") else { continue };
        let outcome = |keyword| budget.copy(condition.get(keyword).unwrap_or(&Value::Bool(true)));
        let mut next = Vec::new();
        for case in cases {
            let known = facts.and(&case);
            // An object without the properties that are tested passes every such test at once.
            let tested = test["properties"].as_object().into_iter().flatten();
            let keys = known.keys();
            let tested =
                tested.filter(|(key, schema)| **schema != false && keys.contains(&key.as_str()));
            let present = json!({"required": Vec::from_iter(tested.map(|(key, _)| key))});
            let passes = !matches!(avoid(&known.and([&present]), test), Ways::Disjoint);
            let fails = avoid(&known, test).into_schema();
            if passes {
                let before = case.iter().map(|part| budget.copy(part)).collect::<Option<_>>()?;
                next.push(join([before, vec![budget.copy(test)?, present, outcome("then")?]]));
            }
            if let Some(fails) = fails {
                budget.grow(|| fails.to_string().len())?;
                next.push(join([case, vec![fails, outcome("else")?]]));
            }
        }
        cases = Some(next).filter(|next| next.len() <= MAX_CASES)?;
    }
    Some(cases)
}
