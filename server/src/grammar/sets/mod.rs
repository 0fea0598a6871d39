//! Enforces `uniqueItems` beside the grammar, by masking the tokens that would repeat an item.
//!
//! It does not know where the parser stands. It starts to read after each text that can come before
//! a value with sets, and stops where that is no JSON, so the true value is always among those read.

mod reader;

use std::sync::Arc;

use llguidance::Matcher;
use llguidance::toktrie::{SimpleVob, TokTrie};
use serde_json::Value;
use terrace_scheduler::TokenId;

use self::reader::{Outcome, Reader};
use crate::chat::{CallFormat, MISTRAL_ARGS, PARAMETER, harmony};
use crate::schema::has_sets;

/// A mask with more tokens is one of free text, where only a quote can end an item.
const MAX_TRIED: usize = 4096;
/// For how many tokens of a step it looks one token further.
const MAX_LOOK_AHEAD: usize = 16;
/// Reasoning that quotes the start of a value again and again could start any number of readers.
const MAX_READERS: usize = 64;
/// Enough for any opening, and for the tag of a parameter.
const TAIL_BYTES: usize = 512;
const REPEATS: &str = "an item of an array with `uniqueItems` repeats an earlier one";

/// A value that has sets in it.
#[derive(Clone)]
struct Watched {
    /// A text that comes at some point before it, such as the name of its tool.
    sign: String,
    /// The text right before it, which is empty at the start of the answer.
    opening: String,
    /// Whether its properties may be written in tags instead.
    has_tags: bool,
    schema: Arc<Value>,
}

/// The values with sets that an answer may have.
#[derive(Clone, Default)]
pub(super) struct Sets(Vec<Watched>);

impl Sets {
    /// Content under `schema`, which follows one of `openings`.
    pub(super) fn add_content(&mut self, schema: &mut Value, openings: &[&str]) {
        if has_sets(schema) {
            let schema = Arc::new(schema.clone());
            self.0.extend(openings.iter().map(|&text| Watched {
                sign: String::new(),
                opening: text.into(),
                has_tags: false,
                schema: schema.clone(),
            }));
        }
    }

    /// The arguments of the tool `name`.
    pub(super) fn add_call(&mut self, format: CallFormat, name: &str, schema: &mut Value) {
        if has_sets(schema) {
            let before = format.frame(name).0;
            let opening = match format {
                // What comes between the name and these may vary.
                CallFormat::Harmony => harmony::MESSAGE,
                CallFormat::MistralArgs => MISTRAL_ARGS,
                _ => &before[before.rfind(name).unwrap_or(0)..],
            };
            let (has_tags, schema) = (format == CallFormat::QwenXml, Arc::new(schema.clone()));
            self.0.push(Watched { sign: name.into(), opening: opening.into(), has_tags, schema });
        }
    }

    /// `quoting` gives the tokens that can end a string.
    pub(super) fn guard(&self, quoting: impl FnOnce() -> Arc<[TokenId]>) -> Option<SetGuard> {
        let at_start = self.0.iter().filter(|watched| watched.opening.is_empty());
        (!self.0.is_empty()).then(|| SetGuard {
            watched: self.0.as_slice().into(),
            is_expected: self.0.iter().map(|watched| watched.sign.is_empty()).collect(),
            readers: at_start.map(|watched| Reader::new(watched.schema.clone(), None)).collect(),
            tail: Vec::new(),
            quoting: quoting(),
        })
    }
}

/// The tokens that can end a string, in JSON or in Gemma's quotes.
pub(super) fn quoting_tokens(trie: &TokTrie) -> Arc<[TokenId]> {
    let can_end =
        |bytes: &[u8]| bytes.contains(&b'"') || bytes.starts_with(b">") || bytes.starts_with(b"|>");
    (0..trie.vocab_size() as TokenId).filter(|&token| can_end(trie.token(token))).collect()
}

/// Where one answer stands in its sets.
#[derive(Clone)]
pub(super) struct SetGuard {
    watched: Arc<[Watched]>,
    /// For each of those, whether its sign has come.
    is_expected: Vec<bool>,
    readers: Vec<Reader>,
    tail: Vec<u8>,
    quoting: Arc<[TokenId]>,
}

impl SetGuard {
    /// Fails on a repeat that the mask let through, so that no such answer ends as valid.
    pub(super) fn advance(&mut self, trie: &TokTrie, token: TokenId) -> Result<(), String> {
        for &byte in text_of(trie, token) {
            let mut repeats = false;
            self.readers.retain_mut(|reader| {
                let outcome = reader.read(&[byte]);
                repeats |= outcome == Outcome::Repeats;
                outcome == Outcome::Open
            });
            if repeats {
                return Err(REPEATS.into());
            } else if self.readers.len() > MAX_READERS {
                return Err("too many places could start an array with `uniqueItems`".into());
            } else if self.tail.len() == 2 * TAIL_BYTES {
                self.tail.drain(..TAIL_BYTES);
            }
            self.tail.push(byte);
            self.start_readers();
        }
        Ok(())
    }

    fn start_readers(&mut self) {
        let key = self.tail.strip_suffix(b">\n").and_then(|before| {
            let before = String::from_utf8_lossy(before);
            let (_, key) =
                before.rsplit_once('>').unwrap_or(("", &before)).1.split_once(PARAMETER)?;
            Some(Arc::<str>::from(key))
        });
        for (watched, is_expected) in self.watched.iter().zip(&mut self.is_expected) {
            *is_expected |= self.tail.ends_with(watched.sign.as_bytes());
            let reader = |key| Reader::new(watched.schema.clone(), key);
            if *is_expected && watched.has_tags && key.is_some() {
                self.readers.push(reader(key.clone()));
            }
            let opens =
                !watched.opening.is_empty() && self.tail.ends_with(watched.opening.as_bytes());
            self.readers.extend((*is_expected && opens).then(|| reader(None)));
        }
    }

    /// Takes out of `allowed`, which is the mask of `matcher`, what leads to a repeat.
    pub(super) fn restrict(
        &self,
        trie: &TokTrie,
        matcher: &Matcher,
        allowed: &mut SimpleVob,
    ) -> Result<(), String> {
        for reader in self.readers.iter().filter(|reader| reader.is_in_set()) {
            let mut looks = 0..MAX_LOOK_AHEAD;
            for token in self.worth_trying(allowed) {
                // A bounded number or a string of a fixed length may have no way on but to end.
                let is_stuck = |next: &Reader| {
                    let mut matcher = matcher.clone();
                    let mask = matcher.consume_token(token).and_then(|()| matcher.compute_mask());
                    mask.is_ok_and(|mask| {
                        mask.iter().all(|token| step(trie, next, token).is_none())
                    })
                };
                let is_dead_end =
                    |next: Reader| next.is_at_repeat() && looks.next().is_some() && is_stuck(&next);
                if step(trie, reader, token).is_none_or(is_dead_end) {
                    allowed.disallow_token(token);
                }
            }
        }
        if allowed.is_zero() { Err(REPEATS.into()) } else { Ok(()) }
    }

    fn worth_trying(&self, allowed: &SimpleVob) -> Vec<TokenId> {
        match allowed.num_set() > MAX_TRIED + self.quoting.len() {
            true => {
                self.quoting.iter().copied().filter(|&token| allowed.is_allowed(token)).collect()
            }
            false => allowed.to_list(),
        }
    }
}

/// The reader after `token`, unless that is sure to give a repeat.
fn step(trie: &TokTrie, reader: &Reader, token: TokenId) -> Option<Reader> {
    let mut next = reader.clone();
    (next.read(text_of(trie, token)) != Outcome::Repeats && !next.is_doomed()).then_some(next)
}

/// A special token has none.
fn text_of(trie: &TokTrie, token: TokenId) -> &[u8] {
    let bytes = trie.token(token);
    if bytes.first() == Some(&TokTrie::SPECIAL_TOKEN_MARKER) { &[] } else { bytes }
}
