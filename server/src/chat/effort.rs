//! `reasoning_effort`, and the variables that tell it to a template.

use serde::Deserialize;
use serde_json::{Map, Value};

pub(super) const VARIABLE: &str = "reasoning_effort";

/// How much a model should reason.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    XHigh,
    Max,
}

impl Effort {
    pub(super) const ALL: [Self; 7] =
        [Self::None, Self::Minimal, Self::Low, Self::Medium, Self::High, Self::XHigh, Self::Max];
    /// gpt-oss has learnt only these, though its template takes any word.
    pub(super) const HARMONY: [Self; 3] = [Self::Low, Self::Medium, Self::High];

    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Sets `enable_thinking`, and the nearest of the levels that the template knows.
    pub(super) fn set(self, known: &[Self], variables: &mut Map<String, Value>) {
        variables.insert("enable_thinking".into(), (self != Self::None).into());
        let distance = |level: &&Self| {
            let turns_off = **level == Self::None && self != Self::None;
            (turns_off, (**level as u8).abs_diff(self as u8), **level < self)
        };
        if let Some(level) = known.iter().min_by_key(distance) {
            variables.insert(VARIABLE.into(), level.name().into());
        }
    }
}
