//! Holds arguments that are not written in JSON to their JSON Schema.
//!
//! Objects, lists and strings get rules in the model's own syntax. llguidance writes numbers, and any
//! value whose schema is more than those rules can say, as JSON, which the readers take too.

mod gemma;
mod rules;
mod strings;
mod xml;

pub(super) use self::gemma::arguments as gemma_arguments;
pub(super) use self::rules::{Rules, literal};
pub(super) use self::xml::arguments as xml_arguments;
