//! Reads one JSON value byte by byte, and says when an item of a set repeats an earlier one.
//!
//! It also reads Gemma's spelling, with bare keys and its own quotes. A copy is made for each token
//! that is tried, so whatever can grow large is shared.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use serde_json::Value;

use crate::chat::GEMMA_QUOTE;
use crate::schema::Place;

/// Equal values have equal digests. A collision only rules out an item that was allowed.
type Digest = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Open,
    /// The value is complete, or this is no JSON.
    Ended,
    Repeats,
}

#[derive(Clone)]
enum Container {
    Array { count: usize, digest: Digest, set: Option<Set> },
    Object { key: Option<Arc<str>>, members: Arc<BTreeMap<Arc<str>, Digest>> },
}

#[derive(Clone)]
struct Set {
    seen: Arc<HashSet<Digest>>,
    /// All that an item can be, if that is known: in JSON, and its digest.
    listed: Option<Arc<[(String, Digest)]>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Scalar {
    /// A number, a word or a bare key. It is empty between values.
    Bare,
    Quoted {
        is_escaped: bool,
    },
    Gemma,
}

#[derive(Clone)]
pub(super) struct Reader {
    schema: Arc<Value>,
    /// The property of `schema` that this is the value of, if it is not all of it.
    property: Option<Arc<str>>,
    open: Vec<Container>,
    scalar: Scalar,
    text: Vec<u8>,
}

impl Reader {
    pub(super) fn new(schema: Arc<Value>, property: Option<Arc<str>>) -> Self {
        Self { schema, property, open: Vec::new(), scalar: Scalar::Bare, text: Vec::new() }
    }

    pub(super) fn is_in_set(&self) -> bool {
        self.open.iter().any(|each| matches!(each, Container::Array { set: Some(_), .. }))
    }

    pub(super) fn read(&mut self, bytes: &[u8]) -> Outcome {
        let mut outcomes = bytes.iter().map(|&byte| self.push(byte));
        outcomes.find(|&outcome| outcome != Outcome::Open).unwrap_or(Outcome::Open)
    }

    /// Whether the item so far would repeat one if it ended here.
    pub(super) fn is_at_repeat(&self) -> bool {
        let end = match self.scalar {
            _ if self.text.is_empty() => return false,
            Scalar::Bare => " ",
            Scalar::Quoted { .. } => "\"",
            Scalar::Gemma => GEMMA_QUOTE,
        };
        self.set().is_some() && self.clone().read(end.as_bytes()) == Outcome::Repeats
    }

    /// Whether the item so far can only become a listed value that has been used.
    pub(super) fn is_doomed(&self) -> bool {
        let Some(Set { seen, listed: Some(listed) }) = self.set() else { return false };
        let is_quote = |rest: &[u8]| GEMMA_QUOTE.as_bytes().starts_with(rest);
        let can_become = |json: &str| match self.scalar {
            _ if self.text.is_empty() && self.scalar == Scalar::Bare => false,
            Scalar::Gemma => serde_json::from_str::<String>(json).is_ok_and(|word| {
                word.as_bytes().starts_with(&self.text)
                    || self.text.strip_prefix(word.as_bytes()).is_some_and(is_quote)
            }),
            _ => json.as_bytes().starts_with(&self.text),
        };
        let mut reachable = listed.iter().filter(|(json, _)| can_become(json)).peekable();
        reachable.peek().is_some() && reachable.all(|(_, digest)| seen.contains(digest))
    }

    fn set(&self) -> Option<&Set> {
        match self.open.last()? {
            Container::Array { set, .. } => set.as_ref(),
            Container::Object { .. } => None,
        }
    }

    fn push(&mut self, byte: u8) -> Outcome {
        let quote = GEMMA_QUOTE.as_bytes();
        let opens_quote = self.text.len() < quote.len()
            && quote.starts_with(&self.text)
            && quote[self.text.len()] == byte;
        match (self.scalar, byte) {
            (Scalar::Bare, b'{' | b'[') => return self.start(byte),
            (Scalar::Bare, _) if self.open.is_empty() => {
                return if byte.is_ascii_whitespace() { Outcome::Open } else { Outcome::Ended };
            }
            (Scalar::Bare, _) if opens_quote => {}
            (Scalar::Bare, b'"') => self.scalar = Scalar::Quoted { is_escaped: false },
            // A bare key may have blanks in it.
            (Scalar::Bare, b' ') if self.is_at_key() && !self.text.is_empty() => {}
            (Scalar::Bare, b',' | b':' | b']' | b'}' | b' ' | b'\t' | b'\r' | b'\n') => {
                return self.separate(byte);
            }
            (Scalar::Quoted { is_escaped: false }, b'"') => {
                self.text.push(byte);
                return self.end_scalar();
            }
            (Scalar::Quoted { .. }, b'\n') => return Outcome::Ended,
            (Scalar::Quoted { is_escaped }, _) => {
                self.scalar = Scalar::Quoted { is_escaped: !is_escaped && byte == b'\\' }
            }
            (Scalar::Bare | Scalar::Gemma, _) => {}
        }
        self.text.push(byte);
        if matches!(self.scalar, Scalar::Bare | Scalar::Gemma) && self.text.ends_with(quote) {
            self.text.truncate(self.text.len() - quote.len());
            if std::mem::replace(&mut self.scalar, Scalar::Gemma) == Scalar::Gemma {
                return self.end_scalar();
            }
        }
        Outcome::Open
    }

    fn is_at_key(&self) -> bool {
        matches!(self.open.last(), Some(Container::Object { key: None, .. }))
    }

    fn start(&mut self, bracket: u8) -> Outcome {
        if bracket == b'{' {
            self.open.push(Container::Object { key: None, members: Arc::default() });
            return Outcome::Open;
        }
        let top = Place::top(&self.schema);
        let top = self.property.as_ref().map_or(top.clone(), |key| top.property(key));
        let place = self.open.iter().fold(top, |place, outer| match outer {
            Container::Array { count, .. } => place.item(*count),
            Container::Object { key, .. } => place.property(key.as_deref().unwrap_or_default()),
        });
        let set = place.is_set().then(|| {
            let spelled = |value: &Value| (value.to_string(), digest_of(value));
            // The last item stands for all but those of a tuple, which add to what there can be.
            let lists = [0, usize::MAX].map(|index| place.item(index).listed());
            let is_uniform = lists[0] == lists[1];
            let listed = lists[0].as_ref().filter(|_| is_uniform);
            Set {
                seen: Arc::default(),
                listed: listed.map(|all| all.iter().map(spelled).collect()),
            }
        });
        self.open.push(Container::Array { count: 0, digest: 0, set });
        Outcome::Open
    }

    fn separate(&mut self, byte: u8) -> Outcome {
        let outcome = if self.text.is_empty() { Outcome::Open } else { self.end_scalar() };
        let is_full = |set: &Set| {
            set.listed.as_ref().is_some_and(|all| all.iter().all(|one| set.seen.contains(&one.1)))
        };
        match byte {
            _ if outcome != Outcome::Open => outcome,
            b',' if self.set().is_some_and(is_full) => Outcome::Repeats,
            b']' | b'}' => match self.open.pop() {
                Some(Container::Array { count, digest, .. }) => {
                    self.end_value(hash((count, digest)))
                }
                Some(Container::Object { members, .. }) => self.end_value(hash(members)),
                None => Outcome::Ended,
            },
            _ => Outcome::Open,
        }
    }

    fn end_scalar(&mut self) -> Outcome {
        let (text, scalar) = (std::mem::take(&mut self.text), self.scalar);
        self.scalar = Scalar::Bare;
        let parsed = serde_json::from_slice::<Value>(&text).ok();
        let is_bare_key = scalar == Scalar::Bare && self.is_at_key();
        let value = parsed.filter(|_| scalar != Scalar::Gemma && !is_bare_key);
        let value = value.unwrap_or_else(|| String::from_utf8_lossy(&text).into());
        match self.open.last_mut() {
            Some(Container::Object { key: key @ None, .. }) => {
                *key = Some(value.as_str().unwrap_or_default().into());
                Outcome::Open
            }
            _ => self.end_value(digest_of(&value)),
        }
    }

    fn end_value(&mut self, value: Digest) -> Outcome {
        let is_in_set = self.is_in_set();
        match self.open.last_mut() {
            Some(Container::Array { count, digest, set }) => {
                (*count, *digest) = (*count + 1, hash((*digest, value)));
                let is_new = |set: &mut Set| Arc::make_mut(&mut set.seen).insert(value);
                if set.as_mut().is_none_or(is_new) { Outcome::Open } else { Outcome::Repeats }
            }
            Some(Container::Object { key, members }) => {
                let Some(key) = key.take() else { return Outcome::Ended };
                if is_in_set {
                    Arc::make_mut(members).insert(key, value);
                }
                Outcome::Open
            }
            None => Outcome::Ended,
        }
    }
}

/// 1 and 1.0 are one value, and so are 0 and -0.
fn digest_of(scalar: &Value) -> Digest {
    scalar
        .as_f64()
        .map_or_else(|| hash(scalar.to_string()), |number| hash((number + 0.0).to_bits()))
}

fn hash(value: impl Hash) -> Digest {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
