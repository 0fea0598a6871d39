//! What the server itself reads in a JSON Schema. llguidance does the rest.

mod automaton;
mod budget;
mod collections;
mod dialects;
mod facts;
mod logic;
mod negation;
mod obstacles;
mod parameter;
mod patterns;
mod recursion;
mod rewrite;
mod sets;
mod shape;
mod tree;
mod types;

pub(crate) use self::budget::Budget;
pub(crate) use self::dialects::strip_notes;
pub(crate) use self::obstacles::Obstacles;
pub(crate) use self::parameter::{Parameter, parameters};
pub(crate) use self::patterns::format_regex;
pub(crate) use self::rewrite::rewrite;
pub(crate) use self::sets::{Place, has_sets};
pub(crate) use self::shape::{Members, Shape, shapes};
pub(crate) use self::tree::standalone;
pub(crate) use self::types::{JsonType, Types};
