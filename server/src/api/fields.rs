//! Parses a JSON body within a limit on its values, and hands out its fields with errors that name
//! them.
//!
//! A parsed value takes up to 400 bytes, and as few as two in the body. So values are counted before
//! they are built, and lists of token ids never become values at all.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess,
    Visitor,
};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::error::{ApiError, ApiResult};
use super::keys::Tenant;
use super::surrogates;

/// The most JSON values in a body, beside its token ids.
const MAX_VALUES: usize = 250_000;
/// The longest string that may stand for a number.
const MAX_SCALAR_BYTES: usize = 32;
/// The fields that may hold token ids. They are kept as text until they are taken.
const RAW_FIELDS: [&str; 2] = ["prompt", "tokens"];

/// The fields of a body that have not been taken yet. `null` counts as absent.
#[derive(Default)]
pub(super) struct Fields {
    /// Who sent them.
    pub(super) tenant: Tenant,
    pub(super) body_bytes: usize,
    /// Whether a header says that the answer stands for a tool call.
    pub(super) calls_tool: bool,
    parsed: Map<String, Value>,
    raw: [Option<Box<RawValue>>; RAW_FIELDS.len()],
    values_left: usize,
}

impl Fields {
    pub(super) fn parse(json: &[u8], tenant: Tenant) -> ApiResult<Self> {
        let (json, (parsed, raw)) = (&*surrogates::replace_lone(json), Default::default());
        let mut fields = Self {
            tenant,
            body_bytes: json.len(),
            calls_tool: false,
            parsed,
            raw,
            values_left: MAX_VALUES,
        };
        let (mut reader, mut refusal) = (serde_json::Deserializer::from_slice(json), None);
        let read = reader.deserialize_map(Body { fields: &mut fields, refusal: &mut refusal });
        read.and_then(|()| reader.end()).map(|()| fields).map_err(|error| {
            let problem = format!("the body is not a JSON object: {error}");
            refusal.unwrap_or_else(|| ApiError::new(StatusCode::BAD_REQUEST, problem))
        })
    }

    /// Parses JSON from the field `name`, even from within a string, as part of the body's values.
    pub(super) fn parse_part(&mut self, name: &str, json: &str) -> ApiResult<Value> {
        let mut reader = serde_json::Deserializer::from_str(json);
        match Counter(&mut self.values_left).deserialize(&mut reader) {
            Err(_) if self.values_left == 0 => Err(ApiError::invalid(
                name,
                format!("a body may have at most {MAX_VALUES} JSON values, beside its token ids"),
            )),
            counted => counted
                .and_then(|()| serde_json::from_str(json))
                .map_err(|error| ApiError::invalid(name, format!("is no valid JSON: {error}"))),
        }
    }

    pub(super) fn take<T: DeserializeOwned>(&mut self, name: &str) -> ApiResult<Option<T>> {
        match self.raw_slot(name) {
            Some(slot) => slot.take().map_or(Ok(None), |raw| convert_raw(name, &raw)),
            None => self.parsed.swap_remove(name).map_or(Ok(None), |value| {
                let meant = respelled(&value);
                let again = |error| meant.and_then(|meant| convert(name, meant).ok()).ok_or(error);
                convert(name, value).or_else(again)
            }),
        }
    }

    /// A field that is left to be taken.
    pub(super) fn peek(&self, name: &str) -> &Value {
        self.parsed.get(name).unwrap_or(&Value::Null)
    }

    /// Gives a field that is absent a value.
    pub(super) fn set_default(&mut self, name: &str, value: Value) {
        if !self.has(name) {
            self.parsed.insert(name.into(), value);
        }
    }

    /// All that are left, to be read on another thread.
    pub(super) fn take_all(&mut self) -> Self {
        std::mem::take(self)
    }

    /// Whether a field is there, and not null.
    pub(super) fn has(&mut self, name: &str) -> bool {
        match self.raw_slot(name) {
            Some(slot) => slot.as_ref().is_some_and(|raw| raw.get() != "null"),
            None => self.parsed.get(name).is_some_and(|value| !value.is_null()),
        }
    }

    pub(super) fn require<T: DeserializeOwned>(&mut self, name: &str) -> ApiResult<T> {
        self.take(name)?.ok_or_else(|| ApiError::invalid(name, "this field is required"))
    }

    pub(super) fn flag(&mut self, name: &str, default: bool) -> ApiResult<bool> {
        Ok(self.take(name)?.unwrap_or(default))
    }

    pub(super) fn within<T: DeserializeOwned + PartialOrd + Display>(
        &mut self,
        name: &str,
        range: RangeInclusive<T>,
    ) -> ApiResult<Option<T>> {
        match self.take::<T>(name)? {
            Some(value) if !range.contains(&value) => Err(ApiError::invalid(
                name,
                format!("must be from {} to {}, not {value}", range.start(), range.end()),
            )),
            value => Ok(value),
        }
    }

    fn raw_slot(&mut self, name: &str) -> Option<&mut Option<Box<RawValue>>> {
        RAW_FIELDS.iter().position(|&raw| raw == name).map(|index| &mut self.raw[index])
    }

    fn insert(&mut self, name: String, json: &RawValue) -> ApiResult<()> {
        if let Some(slot) = self.raw_slot(&name) {
            *slot = Some(json.to_owned());
        } else {
            let value = self.parse_part(&name, json.get())?;
            self.parsed.insert(name, value);
        }
        Ok(())
    }
}

/// What a client means by `100.0`, `"0.5"` or `"true"` in a field of another type, as in vLLM.
fn respelled(value: &Value) -> Option<Value> {
    match value {
        Value::String(text) if text.len() <= MAX_SCALAR_BYTES => {
            text.parse().ok().filter(|meant: &Value| meant.is_number() || meant.is_boolean())
        }
        Value::Number(number) if number.is_f64() => {
            number.as_f64()?.to_string().parse::<i64>().ok().map(Value::from)
        }
        _ => None,
    }
}

/// An error of serde, with the words of JSON in place of Rust's types.
fn in_json_terms(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let Some((found, expected)) = text.rsplit_once(", expected ") else { return text };
    let expected = match expected {
        "usize" | "u32" | "u64" => "a whole number that is not negative",
        "i32" | "i64" | "i128" => "a whole number",
        "f32" | "f64" => "a number",
        "a sequence" => "a list",
        other if other == "a map" || other.starts_with("struct ") => "an object",
        other => other,
    };
    match found {
        "invalid type: null" => format!("is missing or null, and must be {expected}"),
        "invalid type: map" => format!("must be {expected}, not an object"),
        "invalid type: sequence" => format!("must be {expected}, not a list"),
        _ => format!("{found}, expected {expected}"),
    }
}

/// Converts the value of the field `name`. An error names the path to what is wrong inside it.
pub(super) fn convert<T: DeserializeOwned>(name: &str, value: Value) -> ApiResult<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = match error.path().to_string() {
            path if path == "." => String::new(),
            path if path.starts_with('[') => path,
            path => format!(".{path}"),
        };
        ApiError::invalid(&format!("{name}{path}"), in_json_terms(error.inner()))
    })
}

/// Converts the text of the field `name`. `T` must take little more memory than that text.
pub(super) fn convert_raw<'a, T: de::Deserialize<'a>>(
    name: &str,
    raw: &'a RawValue,
) -> ApiResult<T> {
    serde_json::from_str(raw.get()).map_err(|error| ApiError::invalid(name, error))
}

/// Reads the body's own object, one field at a time.
struct Body<'a> {
    fields: &'a mut Fields,
    refusal: &'a mut Option<ApiError>,
}

impl<'de> Visitor<'de> for Body<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some((name, json)) = map.next_entry()? {
            if let Err(refusal) = self.fields.insert(name, json) {
                *self.refusal = Some(refusal);
                return Err(de::Error::custom("a field was refused"));
            }
        }
        Ok(())
    }
}

/// Takes one from a count for each value, and builds nothing. The parser bounds its depth.
struct Counter<'a>(&'a mut usize);

impl<'de> DeserializeSeed<'de> for Counter<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        *self.0 = self.0.checked_sub(1).ok_or_else(|| de::Error::custom("too many values"))?;
        reader.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Counter<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Counter(self.0))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            // serde_json would parse the string under this key as more JSON, which is not counted.
            if key.starts_with("$serde_json::private::") {
                return Err(de::Error::custom(format!("the key `{key}` is reserved")));
            }
            map.next_value_seed(Counter(self.0))?;
        }
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }
}

/// The length of a list, found without keeping its items.
pub(super) fn count_items(name: &str, list: &RawValue) -> ApiResult<usize> {
    convert_raw::<Vec<IgnoredAny>>(name, list).map(|items| items.len())
}
