//! The fields that ask for structured output: `response_format`, and vLLM's own for the same.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::error::{ApiError, ApiResult};
use super::fields::{Fields, convert};
use crate::frontend::check_size;
use crate::grammar::StructuredOutput;
use crate::schema::strip_notes;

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
pub(super) fn take(fields: &mut Fields) -> ApiResult<Option<(String, StructuredOutput)>> {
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
    let output = parse(&name, kind, value)?;
    match asked.pop() {
        Some((other, ..)) => {
            Err(ApiError::invalid(&name, format!("cannot be used with `{other}`")))
        }
        None => Ok(Some((name, output))),
    }
}

/// The same for the Responses or the Messages API, which have their own `format` in the field `name`.
pub(super) fn take_with_format(
    fields: &mut Fields,
    name: &str,
    format: Value,
) -> ApiResult<Option<(String, StructuredOutput)>> {
    match (from_format(name, format)?, take(fields)?) {
        (Some(_), Some((other, _))) => {
            Err(ApiError::invalid(name, format!("cannot be used with `{other}`")))
        }
        (own, other) => Ok(own.or(other)),
    }
}

/// Such a format has its schema in itself.
fn from_format(name: &str, mut format: Value) -> ApiResult<Option<(String, StructuredOutput)>> {
    let Value::Object(format) = &mut format else {
        return convert::<Option<Map<_, _>>>(name, format).map(|_| None);
    };
    let mut part = |key| format.swap_remove(key).unwrap_or_default();
    let output = match convert(&format!("{name}.type"), part("type"))? {
        FormatType::Text => return Ok(None),
        FormatType::JsonObject => parse(name, "json_object", true.into())?,
        FormatType::JsonSchema => parse(name, "json", part("schema"))?,
    };
    Ok(Some((name.into(), output)))
}

fn parse(name: &str, kind: &str, mut value: Value) -> ApiResult<StructuredOutput> {
    strip_notes(&mut value);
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
