//! Finds ways for a value to fail a schema, in keywords that llguidance enforces.
//!
//! A value that takes any of the ways fails it for certain. Other values may fail it too.

use std::rc::Rc;

use serde_json::{Value, json};

use super::automaton::Language;
use super::facts::Facts;
use super::patterns::one_of;
use super::types::{JsonType, Types};

/// How deep into properties, items and unions it looks.
const MAX_DEPTH: usize = 5;
/// Each way is an alternative that the parser follows beside the others.
const MAX_WAYS: usize = 4;

#[derive(Debug)]
pub(super) enum Ways {
    /// It fails the schema as it is.
    Disjoint,
    /// It does if it also meets one of these. There may be none.
    AnyOf(Vec<Value>),
}

impl Ways {
    const NONE: Self = Self::AnyOf(Vec::new());

    fn or(self, other: impl FnOnce() -> Self) -> Self {
        let Self::AnyOf(mut ways) = self else { return self };
        let Self::AnyOf(more) = other() else { return Self::Disjoint };
        ways.extend(more);
        Self::AnyOf(ways)
    }

    /// One schema for all of the ways, if there is any.
    pub(super) fn into_schema(self) -> Option<Value> {
        match self {
            Self::Disjoint => Some(true.into()),
            Self::AnyOf(mut ways) if ways.len() < 2 => ways.pop(),
            Self::AnyOf(ways) => Some(json!({"anyOf": ways})),
        }
    }
}

/// How a value of which `ours` is known can fail `theirs`.
pub(super) fn avoid<'a>(ours: &Facts<'a>, theirs: &'a Value) -> Ways {
    search(ours, &Facts::of(ours.document, [theirs]), MAX_DEPTH)
}

/// How it can fail each of `schemas`.
pub(super) fn avoid_all<'a>(ours: &Facts<'a>, schemas: impl Iterator<Item = &'a Value>) -> Ways {
    search_all(ours, schemas, MAX_DEPTH)
}

fn search_all<'a>(
    ours: &Facts<'a>,
    schemas: impl Iterator<Item = &'a Value>,
    depth: usize,
) -> Ways {
    // What was chosen against one schema often does for the next, or rules out some of its ways.
    let mut branches: Vec<Vec<Rc<Value>>> = vec![Vec::new()];
    for schema in schemas {
        let (theirs, mut next) = (Facts::of(ours.document, [schema]), Vec::new());
        for branch in branches {
            let ways = search(&ours.and(branch.iter().map(Rc::as_ref)), &theirs, depth);
            match ways {
                Ways::Disjoint => next.push(branch),
                Ways::AnyOf(ways) => {
                    next.extend(ways.into_iter().map(|way| [&branch[..], &[Rc::new(way)]].concat()))
                }
            }
        }
        next.truncate(MAX_WAYS);
        branches = next;
        if branches.is_empty() {
            break;
        }
    }
    let joined = |branch: Vec<_>| all_of(branch.into_iter().map(Rc::unwrap_or_clone).collect());
    match branches.iter().any(Vec::is_empty) {
        true => Ways::Disjoint,
        false => Ways::AnyOf(branches.into_iter().map(joined).collect()),
    }
}

pub(super) fn all_of(mut schemas: Vec<Value>) -> Value {
    schemas.retain(|schema| *schema != true);
    if schemas.len() < 2 { schemas.pop().unwrap_or(true.into()) } else { json!({"allOf": schemas}) }
}

fn search<'a>(ours: &Facts<'a>, theirs: &Facts<'a>, depth: usize) -> Ways {
    let budget = ours.document.budget;
    if ours.types.and(theirs.types) == Types::NONE {
        return Ways::Disjoint;
    } else if depth == 0 || budget.spend(4).is_none() {
        return Ways::NONE;
    }
    let is_scalar = |value: &&Value| !value.is_array() && !value.is_object();
    if let Some(listed) = ours.listed().filter(|listed| listed.iter().all(is_scalar)) {
        return among(listed, theirs);
    }
    let mut ways = by_type(ours, theirs, depth);
    for options in &theirs.unions {
        ways = ways.or(|| search_all(ours, options.iter(), depth - 1));
    }
    ways = ways.or(|| Ways::AnyOf(theirs.all("not").filter_map(|not| budget.copy(not)).collect()));
    let mut rest = ours.clone();
    let is_apart = |options: &'a [Value], rest: &Facts<'a>| {
        options
            .iter()
            .all(|one| matches!(search(&rest.and([one]), theirs, depth - 1), Ways::Disjoint))
    };
    ways.or(|| match rest.unions.pop() {
        Some(options) if is_apart(options, &rest) => Ways::Disjoint,
        _ => Ways::NONE,
    })
}

fn among(listed: Vec<&Value>, theirs: &Facts) -> Ways {
    let left: Vec<_> = listed.iter().filter(|value| theirs.rules_out(value)).collect();
    match left.len() {
        count if count == listed.len() => Ways::Disjoint,
        0 => Ways::NONE,
        _ => Ways::AnyOf(vec![json!({"enum": left})]),
    }
}

fn by_type<'a>(ours: &Facts<'a>, theirs: &Facts<'a>, depth: usize) -> Ways {
    let (mut whole, mut ways, mut is_disjoint) = (Vec::new(), Vec::new(), true);
    for kind in JsonType::ALL.into_iter().filter(|&kind| ours.types.has(kind)) {
        let found = match kind {
            JsonType::Integer if ours.types.has(JsonType::Number) => continue,
            JsonType::Integer | JsonType::Number if theirs.types.has(JsonType::Integer) => {
                numbers(ours, theirs)
            }
            _ if !theirs.types.has(kind) => Ways::Disjoint,
            JsonType::Null => among(vec![&Value::Null], theirs),
            JsonType::Boolean => among(vec![&Value::Bool(true), &Value::Bool(false)], theirs),
            JsonType::String => strings(ours, theirs),
            JsonType::Array => arrays(ours, theirs, depth),
            _ => objects(ours, theirs, depth),
        };
        let Ways::AnyOf(found) = found else {
            whole.push(kind.name());
            continue;
        };
        is_disjoint = false;
        ways.extend(found.into_iter().take(MAX_WAYS).map(|mut way| {
            way["type"] = kind.name().into();
            way
        }));
    }
    ways.splice(..0, (!whole.is_empty()).then(|| json!({"type": whole})));
    if is_disjoint { Ways::Disjoint } else { Ways::AnyOf(ways) }
}

fn numbers(ours: &Facts, theirs: &Facts) -> Ways {
    let (least, most) = ours.range();
    let mut taken = match theirs.listed() {
        Some(listed) => {
            listed.into_iter().filter_map(Value::as_f64).map(|one| (one, one)).collect()
        }
        None => vec![theirs.range()],
    };
    taken.retain(|&(from, to)| from <= most && to >= least);
    taken.sort_by(|one, other| one.0.total_cmp(&other.0));
    if taken.is_empty() {
        return Ways::Disjoint;
    }
    let starts = [f64::NEG_INFINITY].into_iter().chain(taken.iter().map(|span| span.1));
    let ends = taken.iter().map(|span| span.0).chain([f64::INFINITY]);
    let gaps = starts.zip(ends).filter(|&(after, before)| after < most && before > least);
    // A bound that was exclusive is the float next to it, and has many more digits.
    let bound = |at: f64, outward: f64, [inclusive, exclusive]: [&'static str; 2]| {
        let was_exclusive = outward.to_string().len() < at.to_string().len();
        at.is_finite().then_some(if was_exclusive { (inclusive, outward) } else { (exclusive, at) })
    };
    let gap = |(after, before): (f64, f64)| {
        let from = bound(after, after.next_up(), ["minimum", "exclusiveMinimum"]);
        let to = bound(before, before.next_down(), ["maximum", "exclusiveMaximum"]);
        from.into_iter().chain(to).collect::<Value>()
    };
    let gaps: Vec<_> = gaps.map(gap).collect();
    Ways::AnyOf(Vec::from_iter((!gaps.is_empty()).then(|| json!({"anyOf": gaps}))))
}

fn sizes(ours: &Facts, theirs: &Facts, unit: &str) -> Ways {
    let ((least, most), (from, to)) = (ours.sizes(unit), theirs.sizes(unit));
    if most < from || least > to {
        return Ways::Disjoint;
    }
    let below = (least < from).then(|| json!({format!("max{unit}"): from - 1}));
    let above = (most > to).then(|| json!({format!("min{unit}"): to + 1}));
    Ways::AnyOf(below.into_iter().chain(above).collect())
}

fn strings(ours: &Facts, theirs: &Facts) -> Ways {
    let budget = ours.document.budget;
    let unlike = |pattern: &str| {
        let other = Language { all: &[], none: &[pattern] }.pattern(budget);
        Ways::AnyOf(Vec::from_iter(other.map(|pattern| json!({"pattern": pattern}))))
    };
    if let Some(listed) = theirs.listed() {
        let shared = listed.into_iter().filter(|value| !ours.rules_out(value));
        let words: Vec<_> = shared.filter_map(Value::as_str).collect();
        return if words.is_empty() { Ways::Disjoint } else { unlike(&one_of(&words)) };
    }
    let own = ours.patterns();
    theirs.patterns().into_iter().fold(sizes(ours, theirs, "Length"), |ways, pattern| {
        ways.or(|| match own.is_empty() {
            false
                if (Language { all: &[&own[..], &[pattern]].concat(), none: &[] })
                    .is_empty(budget) =>
            {
                Ways::Disjoint
            }
            _ if (Language { all: &own, none: &[pattern] }).is_empty(budget) => Ways::NONE,
            _ => unlike(pattern),
        })
    })
}

fn arrays<'a>(ours: &Facts<'a>, theirs: &Facts<'a>, depth: usize) -> Ways {
    sizes(ours, theirs, "Items").or(|| {
        let has_items = [ours, theirs].iter().any(|facts| facts.sizes("Items").0 > 0);
        match search(&ours.items(), &theirs.items(), depth - 1) {
            Ways::Disjoint if has_items => Ways::Disjoint,
            ways => {
                let way = ways.into_schema().map(|items| json!({"minItems": 1, "items": items}));
                Ways::AnyOf(Vec::from_iter(way))
            }
        }
    })
}

fn objects<'a>(ours: &Facts<'a>, theirs: &Facts<'a>, depth: usize) -> Ways {
    let (keys, our_required, their_required) = (ours.keys(), ours.required(), theirs.required());
    ours.document.budget.spend(keys.len() * (our_required.len() + their_required.len()) / 32);
    let without = |key: &str| json!({"properties": {key: false}});
    let absent: Vec<_> = their_required.iter().filter(|key| !our_required.contains(key)).collect();
    if absent.iter().any(|key| ours.property(key).types == Types::NONE) {
        return Ways::Disjoint;
    }
    let is_required = |key| our_required.contains(&key) || their_required.contains(&key);
    let differ = |key: &str, depth| {
        let (ours, theirs) = (ours.property(key), theirs.property(key));
        // A definition that both refer to cannot tell them apart.
        let is_shared = |part: &&Value| ours.has(part) || part.get("$ref").is_some();
        let is_same = theirs.types != Types::NONE && theirs.parts.iter().all(is_shared);
        if ours.types == Types::NONE || is_same {
            Ways::NONE
        } else {
            search(&ours, &theirs, depth)
        }
    };
    let is_tag = |key| matches!(differ(key, 1.min(depth - 1)), Ways::Disjoint);
    if keys.iter().any(|key| is_required(*key) && is_tag(*key)) {
        return Ways::Disjoint;
    }
    // To leave out a property that is not even listed costs next to nothing.
    if let Some(key) = absent.iter().find(|key| !keys.contains(key)) {
        return Ways::AnyOf(vec![without(key)]);
    }
    let with = |key: &str, ways: Ways| {
        ways.into_schema().map(|value| json!({"properties": {key: value}, "required": [key]}))
    };
    let (mut plain, mut odd) = (Vec::from_iter(absent.iter().map(|key| without(key))), Vec::new());
    for &key in &keys {
        match differ(key, depth - 1) {
            Ways::Disjoint if is_required(key) => return Ways::Disjoint,
            Ways::Disjoint => plain.extend(with(key, Ways::Disjoint)),
            ways => odd.extend(with(key, ways)),
        }
    }
    plain.extend(odd);
    if plain.is_empty() {
        // All that is left is a property that only they list, with a value that they do not allow.
        let unlisted = theirs.keys().into_iter().filter(|key| !keys.contains(key)).take(MAX_WAYS);
        plain.extend(unlisted.filter_map(|key| with(key, differ(key, depth - 1))));
    }
    Ways::AnyOf(plain)
}
