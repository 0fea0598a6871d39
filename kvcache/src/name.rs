//! Names blocks by a chained hash, so that equal names mean equal contents.

use std::hash::{Hash, Hasher};

/// An index into a model's vocabulary.
pub type TokenId = u32;

/// Identifies the contents of a full block: its tokens and everything before them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockName([u8; 32]);

impl BlockName {
    /// Wraps a name that was derived elsewhere, such as from the ids of a trace. The first eight
    /// bytes alone place it in hash tables, so they should vary.
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    /// Its place in a pool's index. A name is a hash already.
    pub(crate) fn key(&self) -> u64 {
        u64::from_le_bytes(*self.0.first_chunk().expect("a name has 32 bytes"))
    }

    /// Its bytes, for a file or a peer.
    pub fn to_bytes(self) -> [u8; 32] {
        self.0
    }
}

impl Hash for BlockName {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.0[..8]);
    }
}

/// Everything but the tokens that decides what a block holds.
#[derive(Clone, Copy, Debug)]
pub struct Namespace {
    root: BlockName,
    block_size: usize,
}

impl Namespace {
    /// `model` is a digest of the weights and their configuration.
    pub fn new(model: &[u8], weight_format: &str, kv_format: &str, block_size: usize) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("terrace block namespace, version 1");
        for part in [model, weight_format.as_bytes(), kv_format.as_bytes()] {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        hasher.update(&(block_size as u64).to_le_bytes());
        Self { root: BlockName(hasher.finalize().into()), block_size }
    }

    /// Equal exactly for engines whose blocks are interchangeable.
    pub fn digest(&self) -> [u8; 32] {
        self.root.0
    }

    /// Starts the chain of one request. Requests share blocks only if their salts are equal.
    pub fn namer(&self, salt: Option<&str>) -> Namer {
        let root = salt.map_or(self.root, |salt| {
            let mut hasher = blake3::Hasher::new_derive_key("terrace cache salt, version 1");
            BlockName(hasher.update(&self.root.0).update(salt.as_bytes()).finalize().into())
        });
        Namer { root, block_size: self.block_size }
    }
}

/// Derives the names of one sequence's blocks.
#[derive(Clone, Copy, Debug)]
pub struct Namer {
    root: BlockName,
    block_size: usize,
}

impl Namer {
    /// Appends a name for each full block of `tokens` that `names` does not cover yet.
    pub fn extend(&self, names: &mut Vec<BlockName>, tokens: &[TokenId]) {
        for block in tokens.chunks_exact(self.block_size).skip(names.len()) {
            let mut hasher = blake3::Hasher::new_keyed(&names.last().unwrap_or(&self.root).0);
            for token in block {
                hasher.update(&token.to_le_bytes());
            }
            names.push(BlockName(hasher.finalize().into()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(space: Namespace, salt: Option<&str>, tokens: &[TokenId]) -> Vec<BlockName> {
        let mut names = Vec::new();
        space.namer(salt).extend(&mut names, tokens);
        names
    }

    #[test]
    fn another_salt_model_format_or_parent_gives_another_name() {
        let space = Namespace::new(b"model", "bf16", "f16", 2);
        let tokens = [1, 2, 3, 4];
        let variants = [
            names(space, None, &tokens),
            names(space, Some(""), &tokens),
            names(space, Some("tenant"), &tokens),
            names(Namespace::new(b"other", "bf16", "f16", 2), None, &tokens),
            names(Namespace::new(b"model", "fp8", "f16", 2), None, &tokens),
            names(Namespace::new(b"model", "bf16", "fp8", 2), None, &tokens),
            names(Namespace::new(b"modelb", "f16", "f16", 2), None, &tokens),
            names(space, None, &[9, 2, 3, 4]),
        ];
        let distinct: std::collections::HashSet<_> = variants.iter().map(|v| v[1]).collect();
        assert_eq!(distinct.len(), variants.len());
    }

    #[test]
    fn naming_token_by_token_equals_naming_at_once() {
        let space = Namespace::new(b"model", "bf16", "f16", 3);
        let tokens: Vec<TokenId> = (0..11).collect();
        let mut grown = Vec::new();
        for end in 0..=tokens.len() {
            space.namer(None).extend(&mut grown, &tokens[..end]);
            assert_eq!(grown.len(), end / 3);
        }
        assert_eq!(grown, names(space, None, &tokens));
    }
}
