//! API keys, and the cache namespace that each has.

use std::collections::HashSet;
use std::fmt;

use axum::http::{HeaderMap, header};

/// The keys that a server accepts. With none, it accepts anyone.
///
/// Only their hashes are kept. Those are equally long, and `blake3::Hash` compares in constant time.
#[derive(Clone, Default)]
pub struct ApiKeys {
    hashes: Vec<blake3::Hash>,
    share_cache: bool,
}

impl fmt::Debug for ApiKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} keys", self.hashes.len())
    }
}

impl ApiKeys {
    /// Fails on a key that a header could not carry.
    pub fn new(keys: &[String]) -> Result<Self, &'static str> {
        let hash = |key: &String| match key.bytes().all(|byte| byte.is_ascii_graphic()) {
            _ if key.is_empty() => Err("an API key is empty"),
            true => Ok(blake3::hash(key.as_bytes())),
            false => Err("an API key may have only ASCII characters, and no blanks"),
        };
        Ok(Self { hashes: keys.iter().map(hash).collect::<Result<_, _>>()?, share_cache: false })
    }

    /// The same keys, all in the namespace that a server with one key or none uses.
    pub fn sharing_cache(self) -> Self {
        Self { share_cache: true, ..self }
    }

    /// Whether each key has a cache namespace of its own. A lone key needs none.
    pub fn are_isolated(&self) -> bool {
        !self.share_cache && self.hashes.windows(2).any(|pair| pair[0] != pair[1])
    }

    /// The tenants that share a quota.
    pub(super) fn tenants(&self) -> usize {
        if self.are_isolated() { self.hashes.iter().collect::<HashSet<_>>().len() } else { 1 }
    }

    /// Who sent a request, or `None` if it has no valid key.
    pub(super) fn admit(&self, headers: &HeaderMap) -> Option<Tenant> {
        if self.hashes.is_empty() {
            return Some(Tenant::default());
        }
        let text = |name: &str| headers.get(name)?.to_str().ok();
        let bearer = text(header::AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        // Anthropic's clients send either header, and some both.
        let mut offered = bearer.map(|(_, key)| key).into_iter().chain(text("x-api-key"));
        offered.find_map(|key| self.tenant_of(blake3::hash(key.trim().as_bytes())))
    }

    fn tenant_of(&self, offered: blake3::Hash) -> Option<Tenant> {
        let is_known = self.hashes.iter().fold(false, |any, key| any | (*key == offered));
        // Only the key itself goes in, so it has the same namespace on every worker and after a
        // restart, whichever other keys there are.
        let namespace =
            || blake3::derive_key("terrace key namespace, version 1", offered.as_bytes());
        let namespace = self.are_isolated().then(|| namespace().into());
        is_known.then_some(Tenant { key: Some(offered), namespace })
    }
}

/// Who sent a request. The default is anyone, on a server with no keys.
#[derive(Clone, Copy, Default)]
pub(super) struct Tenant {
    /// The hash of the API key.
    pub(super) key: Option<blake3::Hash>,
    /// Whose cached blocks it may use. `None` is the namespace that is no key's own.
    namespace: Option<blake3::Hash>,
}

impl Tenant {
    /// Marks its blocks for deletions, and its pins for quotas.
    pub(super) fn tag(self) -> u32 {
        let first_word = |hash: blake3::Hash| u32::from_le_bytes(hash.as_bytes().as_chunks().0[0]);
        self.namespace.map_or(0, |namespace| first_word(namespace) | 1)
    }

    /// The salt for the blocks of a request that asks for `cache_salt`.
    ///
    /// Lookups, hints, routing, handoff and recordings all know a prompt only by its salted block
    /// hashes. The tenant's part has a fixed length, so no `cache_salt` leads into another's.
    pub(super) fn salt(self, cache_salt: Option<String>) -> Option<String> {
        let Some(namespace) = self.namespace else { return cache_salt };
        Some(cache_salt.map_or_else(|| namespace.to_string(), |salt| format!("{namespace}/{salt}")))
    }
}
