//! A schema as a list of plain alternatives, for the grammars of calls that are not JSON.

use serde_json::Value;

use super::tree::target;
use super::types::{JsonType, Types, values};

/// The steps that unfolding one schema may take, and the values that it may list.
const MAX_STEPS: usize = 128;
const MAX_LISTED: usize = 1024;
/// The keywords that a plain schema of each type can have.
const PLAIN: [(JsonType, &[&str]); 4] = [
    (JsonType::Object, &["properties", "required", "additionalProperties"]),
    (JsonType::Array, &["items", "minItems", "maxItems"]),
    (JsonType::String, &["minLength", "maxLength", "pattern", "format"]),
    (
        JsonType::Number,
        &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"],
    ),
];
const COMBINING: [&str; 5] = ["$ref", "anyOf", "allOf", "const", "enum"];
/// The other keywords that llguidance enforces.
const INVOLVED: [&str; 6] = [
    "oneOf",
    "prefixItems",
    "additionalItems",
    "patternProperties",
    "minProperties",
    "maxProperties",
];
/// Those that it does not.
pub(super) const UNENFORCED: [&str; 15] = [
    "not",
    "if",
    "then",
    "else",
    "contains",
    "minContains",
    "maxContains",
    "unevaluatedItems",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];

/// Whether `keyword` says anything about a value, for all that llguidance or a validator knows.
pub(super) fn is_rule(keyword: &str) -> bool {
    let plain = PLAIN.iter().flat_map(|(_, keywords)| *keywords);
    let mut all = plain.chain(&COMBINING).chain(&INVOLVED).chain(&UNENFORCED);
    ["type", "uniqueItems"].contains(&keyword) || all.any(|&known| known == keyword)
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Shape<'a> {
    Any,
    Values(&'a [Value]),
    /// A value of one type, under those keywords of the schema that are for that type. An `allOf`
    /// in it has only patterns.
    Typed(JsonType, &'a Value),
}

/// The alternatives of `schema`, or `None` if it is more than a choice between plain ones.
pub(crate) fn shapes<'a>(root: &'a Value, schema: &'a Value) -> Option<Vec<Shape<'a>>> {
    let (mut pending, mut shapes) = (vec![(schema, Types::default())], Vec::new());
    let (mut steps, mut room) = (MAX_STEPS, MAX_LISTED);
    while let Some((schema, types)) = pending.pop() {
        let types = types.and(Types::declared(schema));
        let has = |keyword: &&str| schema.get(keyword).is_some();
        let implied = PLAIN.iter().find(|(_, keywords)| keywords.iter().any(has));
        let all_of = schema["allOf"].as_array().map_or(&[][..], Vec::as_slice);
        let any_of = schema["anyOf"].as_array().map_or(&[][..], Vec::as_slice);
        let listed = values(schema);
        steps = steps.checked_sub(1 + all_of.len() + any_of.len())?;
        room = room.checked_sub(listed.map_or(0, <[_]>::len))?;
        let is_string = types == JsonType::String.into();
        let has_patterns = is_string && !all_of.is_empty() && all_of.iter().all(is_only_pattern);
        let combining = COMBINING.into_iter().filter(has).count() - usize::from(has_patterns);
        if INVOLVED.iter().chain(&UNENFORCED).any(has)
            || schema["items"].is_array()
            || combining + usize::from(implied.is_some()) > 1
            || !(schema.is_object() || *schema == true)
        {
            return None;
        } else if let Some(listed) = listed {
            listed.iter().all(|value| types.has(JsonType::of(value))).then_some(())?;
            shapes.push(Shape::Values(listed));
        } else if combining == 1 {
            match (all_of, any_of) {
                ([only], _) => pending.push((only, types)),
                (_, [_, ..]) => pending.extend(any_of.iter().rev().map(|one| (one, types))),
                _ => pending.push((target(root, schema)?.1, types)),
            }
        } else if types == Types::default() {
            shapes.push(implied.map_or(Shape::Any, |&(kind, _)| Shape::Typed(kind, schema)));
        } else {
            let types =
                if types.has(JsonType::Number) { types.without(JsonType::Integer) } else { types };
            let kinds = JsonType::ALL.into_iter().filter(|&kind| types.has(kind));
            shapes.extend(kinds.map(|kind| Shape::Typed(kind, schema)));
        }
    }
    (!shapes.is_empty()).then_some(shapes)
}

fn is_only_pattern(schema: &Value) -> bool {
    let keywords = 1 + usize::from(schema["type"] == "string");
    schema["pattern"].is_string() && schema.as_object().is_some_and(|all| all.len() == keywords)
}

/// The properties of a plain object.
pub(crate) struct Members<'a> {
    /// The key and schema of each, and whether it is required.
    pub(crate) listed: Vec<(&'a str, &'a Value, bool)>,
    /// The schema of further ones. An object that lists some has none, unless it says so.
    pub(crate) others: Option<&'a Value>,
}

impl<'a> Members<'a> {
    pub(crate) fn of(schema: &'a Value) -> Self {
        let (properties, others) = (&schema["properties"], schema.get("additionalProperties"));
        let names = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let mut required: std::collections::BTreeSet<_> = names.collect();
        let member =
            |(key, schema): (&'a String, _)| (key.as_str(), schema, required.remove(key.as_str()));
        let mut listed: Vec<_> = properties.as_object().into_iter().flatten().map(member).collect();
        listed.retain(|&(_, schema, is_required)| is_required || *schema != false);
        let rules_out_some = properties.as_object().is_some_and(|all| all.len() != listed.len());
        let any = &Value::Bool(true);
        listed.extend(required.into_iter().map(|key| (key, others.unwrap_or(any), true)));
        let others = others.or(listed.is_empty().then_some(any));
        // A further key could be one of those that the schema rules out.
        Self { listed, others: others.filter(|&others| *others != false && !rules_out_some) }
    }
}
