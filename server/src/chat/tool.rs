//! What reading a call needs to know of its tool.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::format::CallFormat;
use crate::schema::{Parameter, parameters};

pub(crate) type Signatures = Arc<[Signature]>;

#[derive(Debug)]
pub(crate) struct Signature {
    pub(super) name: String,
    /// Only for a format in which a value does not show its type.
    pub(super) parameters: HashMap<String, Parameter>,
    /// For any parameter that is not among those.
    pub(super) others: Parameter,
}

impl Signature {
    /// `is_enforced` says that a grammar holds the arguments to `schema`.
    pub(crate) fn new(format: CallFormat, name: String, schema: &Value, is_enforced: bool) -> Self {
        let typed = (format == CallFormat::QwenXml).then(|| parameters(schema, is_enforced));
        let (parameters, others) = typed.unwrap_or_default();
        Self { name, parameters, others }
    }
}

/// Whether the name of a tool may have this character.
pub(crate) fn is_name_char(next: char) -> bool {
    next.is_alphanumeric() || "_-.:/".contains(next)
}
