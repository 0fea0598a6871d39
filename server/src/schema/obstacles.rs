//! Says which property and keyword a schema was refused for. llguidance's errors name no place.

use serde_json::Value;

use super::patterns::looks_around;
use super::shape::UNENFORCED;
use super::tree::walk;

/// Enough to find the cause, whichever keyword llguidance meets first.
const MAX_FOR_EACH_KEYWORD: usize = 4;

/// The places in schemas that llguidance may refuse. It does so only if an answer can reach them.
#[derive(Debug, Default)]
pub(crate) struct Obstacles(Vec<(&'static str, String)>);

impl Obstacles {
    /// `owner` is the tool whose parameters these are.
    pub(crate) fn find(&mut self, schema: &mut Value, owner: Option<&str>) {
        walk(schema, "", &mut |schema, at| {
            let pattern = schema["pattern"].as_str().filter(|pattern| is_irregular(pattern));
            let keywords =
                UNENFORCED.into_iter().chain(["oneOf"]).filter(|&key| schema.get(key).is_some());
            for keyword in keywords.chain(pattern.map(|_| "pattern")) {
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
            "pattern" => cause.contains("regex") || cause.contains("not supported"),
            _ => cause.contains("Unimplemented keys") && cause.contains(&format!("\"{keyword}\"")),
        };
        let meant = self.0.iter().filter(|found| is_meant(found.0));
        let Some(&(keyword, _)) = meant.min_by_key(|found| found.0 == "pattern") else {
            return cause;
        };
        let places = self.0.iter().filter(|found| found.0 == keyword).map(|found| found.1.as_str());
        let advice = match keyword {
            "oneOf" => "a value could match several of its options; use `anyOf`",
            "pattern" => "it may not look ahead, look behind or refer to a group",
            _ => "remove it, and check the answer for it instead",
        };
        let places = places.collect::<Vec<_>>().join(", or of ");
        format!("the keyword `{keyword}` of {places} cannot be enforced: {advice}")
    }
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
