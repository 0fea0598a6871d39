//! The limits on the size of schemas.

use serde_json::Value;

use super::error::{RequestError, RequestResult};
use crate::grammar::MAX_PROPERTIES;

/// The limits of one schema, regex or list of choices.
const MAX_SCHEMA_BYTES: usize = 128 << 10;
const MAX_SCHEMA_DEPTH: usize = 64;
/// The limit of a `$ref`, and of the keys that lead to any one value. Many steps each read them.
const MAX_REFERENCE_BYTES: usize = 1 << 10;
const MAX_PATH_BYTES: usize = 8 << 10;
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
            _ if has_long_name(schema, 0) => format!(
                "too large: a `$ref` may have {MAX_REFERENCE_BYTES} bytes, and the keys that lead to a value {MAX_PATH_BYTES}"
            ),
            _ => continue,
        };
        return Err(RequestError::invalid(name, format!("the schema is {problem}")));
    }
    Ok(())
}

fn has_long_name(value: &Value, path_bytes: usize) -> bool {
    match value {
        _ if path_bytes > MAX_PATH_BYTES => true,
        _ if value["$ref"].as_str().is_some_and(|to| to.len() > MAX_REFERENCE_BYTES) => true,
        Value::Array(items) => items.iter().any(|item| has_long_name(item, path_bytes)),
        Value::Object(fields) => {
            fields.iter().any(|(key, inner)| has_long_name(inner, path_bytes + key.len()))
        }
        _ => false,
    }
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
