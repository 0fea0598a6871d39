//! The limits on the size of schemas.

use serde_json::Value;

use super::error::{RequestError, RequestResult};
use crate::grammar::MAX_PROPERTIES;

/// The limits of one schema, regex or list of choices.
const MAX_SCHEMA_BYTES: usize = 128 << 10;
const MAX_SCHEMA_DEPTH: usize = 64;
/// The limit of all the schemas of the tools in one grammar.
const MAX_TOTAL_BYTES: usize = 1 << 20;

/// Refuses schemas before any time goes into compiling them.
pub(crate) fn check_size<'a>(
    name: &str,
    schemas: impl IntoIterator<Item = &'a Value>,
) -> RequestResult<()> {
    let mut total = 0;
    for schema in schemas {
        let bytes = schema.to_string().len();
        total += bytes;
        let problem = match measure(schema) {
            _ if bytes > MAX_SCHEMA_BYTES => {
                format!("too large: the limit is {MAX_SCHEMA_BYTES} bytes")
            }
            _ if total > MAX_TOTAL_BYTES => {
                format!("too large: the limit for all tools together is {MAX_TOTAL_BYTES} bytes")
            }
            (depth, _) if depth > MAX_SCHEMA_DEPTH => {
                format!("too deep: it has {depth} levels, and the limit is {MAX_SCHEMA_DEPTH}")
            }
            (_, width) if width > MAX_PROPERTIES => {
                format!(
                    "too large: an object has {width} properties, and the limit is {MAX_PROPERTIES}"
                )
            }
            _ => continue,
        };
        return Err(RequestError::invalid(name, format!("the schema is {problem}")));
    }
    Ok(())
}

/// The levels of a schema, and the most properties that an object in it names. The JSON parser's
/// own limit bounds this recursion.
fn measure(value: &Value) -> (usize, usize) {
    let count = |keyword| match &value[keyword] {
        Value::Array(names) => names.len(),
        Value::Object(names) => names.len(),
        _ => 0,
    };
    let inner: Vec<_> = match value {
        Value::Array(items) => items.iter().map(measure).collect(),
        Value::Object(fields) => fields.values().map(measure).collect(),
        _ => return (0, 0),
    };
    let own = (1, count("properties").max(count("required")));
    inner.into_iter().fold(own, |most, (depth, width)| (most.0.max(depth + 1), most.1.max(width)))
}
