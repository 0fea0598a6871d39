//! The fields that ask for structured output: `response_format`, and vLLM's own for the same.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::error::{ApiError, ApiResult};
use super::fields::{Fields, convert};
use crate::grammar::{MAX_PROPERTIES, StructuredOutput};
use crate::schema::{self, Obstacles};

/// The limits of one schema, regex or list of choices.
const MAX_SCHEMA_BYTES: usize = 128 << 10;
const MAX_SCHEMA_DEPTH: usize = 64;
/// The limit of all the schemas of the tools in one grammar.
const MAX_TOTAL_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
struct ResponseFormat {
    r#type: FormatType,
    json_schema: Option<NamedSchema>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum FormatType {
    Text,
    JsonObject,
    JsonSchema,
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Value,
}

/// The structured output that the request asks for, and the field that does.
pub(super) fn take(
    fields: &mut Fields,
    obstacles: &mut Obstacles,
) -> ApiResult<Option<(String, StructuredOutput)>> {
    let mut asked: Vec<(String, &str, Value)> = Vec::new();
    let name = "response_format";
    match fields.take::<ResponseFormat>(name)?.map(|format| (format.r#type, format.json_schema)) {
        None | Some((FormatType::Text, _)) => {}
        Some((FormatType::JsonObject, _)) => asked.push((name.into(), "json_object", true.into())),
        Some((FormatType::JsonSchema, named)) => {
            let missing = || ApiError::invalid(name, "`json_schema` is required with this type");
            asked.push((name.into(), "json", named.ok_or_else(missing)?.schema));
        }
    }
    for kind in ["json", "regex", "choice"] {
        let name = format!("guided_{kind}");
        asked.extend(fields.take(&name)?.map(|value| (name, kind, value)));
    }
    let mut options: Map<String, Value> = fields.take("structured_outputs")?.unwrap_or_default();
    for (kind, value) in options.iter_mut().filter(|(_, v)| !v.is_null() && **v != false) {
        asked.push((format!("structured_outputs.{kind}"), kind, value.take()));
    }
    let Some((name, kind, value)) = asked.pop() else { return Ok(None) };
    let mut output = parse(&name, kind, value)?;
    if let StructuredOutput::Json(schema) = &mut output {
        schema::rewrite(schema);
        obstacles.find(schema, None);
    }
    match asked.pop() {
        Some((other, ..)) => {
            Err(ApiError::invalid(&name, format!("cannot be used with `{other}`")))
        }
        None => Ok(Some((name, output))),
    }
}

fn parse(name: &str, kind: &str, value: Value) -> ApiResult<StructuredOutput> {
    check_size(name, [&value])?;
    Ok(match (kind, value) {
        ("json_object", _) => StructuredOutput::Json(json!({"type": "object"})),
        ("json", Value::String(text)) => {
            let schema: Map<_, _> = serde_json::from_str(&text)
                .map_err(|error| ApiError::invalid(name, format!("is no JSON schema: {error}")))?;
            return parse(name, kind, schema.into());
        }
        ("json", schema @ Value::Object(_)) => StructuredOutput::Json(schema),
        ("json", _) => return Err(ApiError::invalid(name, "the schema must be an object")),
        ("regex", pattern) => StructuredOutput::Regex(convert(name, pattern)?),
        ("choice", options) => match convert::<Vec<String>>(name, options)? {
            options if options.is_empty() => {
                return Err(ApiError::invalid(name, "needs at least one choice"));
            }
            options => StructuredOutput::Choice(options),
        },
        _ => return Err(ApiError::invalid(name, "this option is not supported")),
    })
}

/// Refuses schemas before any time goes into compiling them.
pub(super) fn check_size<'a>(
    name: &str,
    schemas: impl IntoIterator<Item = &'a Value>,
) -> ApiResult<()> {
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
        return Err(ApiError::invalid(name, format!("the schema is {problem}")));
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
