//! Says which property and keyword a schema was refused for. llguidance's errors name no place.

use serde_json::Value;

use super::logic::MAX_OPTIONS;
use super::patterns::looks_around;
use super::shape::UNENFORCED;
use super::tree::walk;
use super::types::JsonType;

/// Enough to find the cause, whichever keyword llguidance meets first.
const MAX_FOR_EACH_KEYWORD: usize = 4;
/// Keywords that llguidance enforces in some schemas only.
const PARTLY_ENFORCED: [&str; 4] = ["oneOf", "minProperties", "maxProperties", "patternProperties"];

/// The places in schemas that llguidance may refuse. It does so only if an answer can reach them.
#[derive(Debug, Default)]
pub(crate) struct Obstacles(Vec<(&'static str, String)>);

impl Obstacles {
    /// `owner` is the tool whose parameters these are.
    pub(crate) fn find(&mut self, schema: &mut Value, owner: Option<&str>) {
        walk(schema, &mut |schema, at| {
            let pattern = schema["pattern"].as_str().filter(|pattern| is_irregular(pattern));
            let keywords = UNENFORCED.into_iter().chain(PARTLY_ENFORCED);
            let keywords = keywords.filter(|&key| schema.get(key).is_some());
            let kind = has_unknown_type(schema).then_some("type");
            for keyword in keywords.chain(pattern.map(|_| "pattern")).chain(kind) {
                if self.0.iter().filter(|found| found.0 == keyword).count() < MAX_FOR_EACH_KEYWORD {
                    self.0.push((keyword, place(at, owner)));
                }
            }
        });
    }

    /// llguidance's `cause` in words that name the property, if it is one of these.
    pub(crate) fn explain(&self, cause: String) -> String {
        let is_meant = |keyword: &str| match keyword {
            "oneOf" => cause.contains("oneOf constraints"),
            "type" => cause.contains("Invalid type"),
            "minProperties" | "maxProperties" => cause.contains("min/maxProperties"),
            "patternProperties" => cause.contains("patternProperty regexes"),
            "pattern" => cause.contains("regex") || cause.contains("not supported"),
            _ => cause.contains("Unimplemented keys") && cause.contains(&format!("\"{keyword}\"")),
        };
        let meant = self.0.iter().filter(|found| is_meant(found.0));
        let Some(&(keyword, _)) = meant.min_by_key(|found| found.0 == "pattern") else {
            return cause;
        };
        let places = self.0.iter().filter(|found| found.0 == keyword).map(|found| found.1.as_str());
        let advice: &str = match keyword {
            "oneOf" => &format!(
                "a value could match several of its options, or they are too costly to compare, as more than {MAX_OPTIONS} always are; use `anyOf`"
            ),
            "type" => {
                &format!("it must be one of {}", JsonType::ALL.map(JsonType::name).join(", "))
            }
            "patternProperties" => "a key could match several of its patterns",
            "pattern" => "it may not look ahead, look behind or refer to a group",
            _ => "remove it, and check the answer for it instead",
        };
        let places = places.collect::<Vec<_>>().join(", or of ");
        format!("the keyword `{keyword}` of {places} cannot be enforced: {advice}")
    }
}

fn has_unknown_type(schema: &Value) -> bool {
    let names =
        schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    let is_unknown = |name| JsonType::ALL.iter().all(|kind| kind.name() != name);
    names.iter().filter_map(Value::as_str).any(is_unknown)
}

fn is_irregular(pattern: &str) -> bool {
    let refers = |rest: &str| rest.starts_with(|next| matches!(next, '1'..='9' | 'k' | 'b' | 'B'));
    looks_around(pattern) || pattern.replace(r"\\", "").split('\\').skip(1).any(refers)
}

fn place(pointer: &str, owner: Option<&str>) -> String {
    let property = pointer.rsplit_once("/properties/").and_then(|(_, rest)| rest.split('/').next());
    let place = match property {
        Some(name) => format!("the property `{name}` (#{pointer})"),
        None => format!("the schema at #{pointer}"),
    };
    owner.map_or(place.clone(), |tool| format!("{place} in the tool `{tool}`"))
}
