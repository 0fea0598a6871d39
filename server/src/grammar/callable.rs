//! The calls that an answer may be made of.

use serde_json::Value;

use super::native::{Rules, gemma_arguments, xml_arguments};
use super::sets::Sets;
use crate::chat::CallFormat;

pub(super) enum Arguments {
    /// JSON under this schema.
    Json(Value),
    /// The name of one of the [`rules`](Callable::rules).
    Rule(String),
}

pub(crate) struct Callable {
    pub(super) format: CallFormat,
    pub(super) tools: Vec<(String, Arguments)>,
    pub(super) rules: Vec<String>,
    pub(super) sets: Sets,
    pub(super) required: bool,
    pub(super) several: bool,
}

impl Callable {
    /// `tools` has the name of each, and the schema of its arguments.
    pub(crate) fn new(
        format: CallFormat,
        mut tools: Vec<(String, Value)>,
        required: bool,
        several: bool,
    ) -> Result<Self, String> {
        let mut rules = Rules::default();
        let mut sets = Sets::default();
        tools.iter_mut().for_each(|(name, schema)| sets.add_call(format, name, schema));
        let one = |(name, schema)| match format {
            CallFormat::QwenXml => (name, Arguments::Rule(xml_arguments(&mut rules, &schema))),
            CallFormat::Gemma4 => (name, Arguments::Rule(gemma_arguments(&mut rules, &schema))),
            _ => (name, Arguments::Json(schema)),
        };
        let tools = tools.into_iter().map(one).collect();
        Ok(Self { format, tools, rules: rules.finish()?, sets, required, several })
    }
}
