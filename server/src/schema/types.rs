//! The types of value that a schema may allow.

use serde_json::Value;

use super::tree::target;

/// The schemas that one question may look at, and the longest `enum` that it reads.
const MAX_STEPS: usize = 64;
pub(super) const MAX_VALUES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum JsonType {
    Null,
    Boolean,
    Integer,
    Number,
    String,
    Array,
    Object,
}

impl JsonType {
    pub(super) const ALL: [Self; 7] = [
        Self::Null,
        Self::Boolean,
        Self::Integer,
        Self::Number,
        Self::String,
        Self::Array,
        Self::Object,
    ];

    pub(crate) fn name(self) -> &'static str {
        ["null", "boolean", "integer", "number", "string", "array", "object"][self as usize]
    }

    pub(super) fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(_) => Self::Boolean,
            Value::Number(number) if number.is_f64() => Self::Number,
            Value::Number(_) => Self::Integer,
            Value::String(_) => Self::String,
            Value::Array(_) => Self::Array,
            Value::Object(_) => Self::Object,
        }
    }

    /// The type of `json`, if it is valid.
    pub(crate) fn of_text(json: &str) -> Self {
        match json.bytes().next() {
            Some(b'n') => Self::Null,
            Some(b't' | b'f') => Self::Boolean,
            Some(b'"') => Self::String,
            Some(b'[') => Self::Array,
            Some(b'{') => Self::Object,
            _ if json.contains(['.', 'e', 'E']) => Self::Number,
            _ => Self::Integer,
        }
    }
}

/// A set of types. The default has all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Types(u8);

impl Default for Types {
    fn default() -> Self {
        Self((1 << JsonType::ALL.len()) - 1)
    }
}

impl From<JsonType> for Types {
    /// Numbers include integers.
    fn from(kind: JsonType) -> Self {
        Self(1 << kind as u8 | u8::from(kind == JsonType::Number) << JsonType::Integer as u8)
    }
}

impl FromIterator<Types> for Types {
    fn from_iter<I: IntoIterator<Item = Self>>(sets: I) -> Self {
        Self(sets.into_iter().fold(0, |all, set| all | set.0))
    }
}

impl Types {
    pub(super) const NONE: Self = Self(0);

    pub(crate) fn has(self, kind: JsonType) -> bool {
        self.0 & 1 << kind as u8 != 0
    }

    pub(crate) fn without(self, kind: JsonType) -> Self {
        Self(self.0 & !(1 << kind as u8))
    }

    pub(super) fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// Those that the keyword `type` of `schema` names. Tools are often written with loose names.
    pub(super) fn declared(schema: &Value) -> Self {
        let named = |name: &Value| {
            let Some(name) = name.as_str() else { return Self::default() };
            let name = if name.eq_ignore_ascii_case("str") { "string" } else { name };
            let is_named = |kind: &JsonType| kind.name().eq_ignore_ascii_case(name);
            JsonType::ALL.into_iter().find(is_named).map(Self::from).unwrap_or_default()
        };
        match &schema["type"] {
            Value::Array(names) => names.iter().take(MAX_STEPS).map(named).collect(),
            name => named(name),
        }
    }

    /// All that `schema` allows, and more where it is too involved to tell.
    pub(super) fn allowed(root: &Value, schema: &Value) -> Self {
        Self::search(root, schema, &mut { MAX_STEPS })
    }

    fn search(root: &Value, schema: &Value, steps: &mut usize) -> Self {
        let Some(left) = steps.checked_sub(1) else { return Self::default() };
        *steps = left;
        let mut types = Self::declared(schema);
        if let Some(values) = values(schema).filter(|values| values.len() <= MAX_VALUES) {
            types = types.and(values.iter().map(|value| JsonType::of(value).into()).collect());
        }
        let list = |keyword: &str| schema[keyword].as_array().filter(|all| all.len() <= MAX_STEPS);
        for options in ["anyOf", "oneOf"].into_iter().filter_map(list) {
            types = types.and(options.iter().map(|one| Self::search(root, one, steps)).collect());
        }
        let referred = target(root, schema).map(|(_, target)| target);
        for part in list("allOf").into_iter().flatten().chain(referred) {
            types = types.and(Self::search(root, part, steps));
        }
        types
    }
}

/// The values that `const` or `enum` lists.
pub(super) fn values(schema: &Value) -> Option<&[Value]> {
    let listed = || schema["enum"].as_array().map(Vec::as_slice);
    schema.get("const").map(std::slice::from_ref).or_else(listed)
}
