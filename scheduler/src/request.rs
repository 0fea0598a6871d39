//! What a driver hands to the scheduler.

use std::sync::Arc;

use terrace_kvcache::{BlockHash, BlockHasher, Owner, TokenId};

use crate::Sampling;

/// Identifies a request. The driver chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// One sequence to continue.
#[derive(Clone, Debug)]
pub struct Request {
    /// Its id.
    pub id: RequestId,
    /// Equal for the choices of one client request, which are then *siblings*. Together they take
    /// at most half of a pool.
    pub parent: Option<RequestId>,
    /// The prompt.
    pub content: Content,
    /// How to choose tokens.
    pub sampling: Arc<Sampling>,
    /// When to end.
    pub stopping: Stopping,
}

/// When a request ends.
#[derive(Clone, Debug)]
pub struct Stopping {
    /// After this many tokens.
    pub max_tokens: usize,
    /// No stop token is sampled among the first this many.
    pub min_tokens: usize,
    /// After any of these.
    pub stop_tokens: Vec<TokenId>,
}

impl Stopping {
    /// After exactly this many tokens.
    pub fn after(max_tokens: usize) -> Self {
        Self { max_tokens, min_tokens: 0, stop_tokens: Vec::new() }
    }
}

/// The known part of a sequence, and the hashes of its blocks.
#[derive(Clone, Debug)]
pub struct Content {
    len: usize,
    hashes: Arc<Vec<BlockHash>>,
    tokens: Option<(Arc<Vec<TokenId>>, BlockHasher)>,
}

impl Content {
    /// Real tokens. They are hashed here, on the caller's thread.
    pub fn from_tokens(tokens: Vec<TokenId>, hasher: BlockHasher) -> Self {
        let mut hashes = Vec::new();
        hasher.extend(&mut hashes, &tokens);
        Self {
            len: tokens.len(),
            hashes: Arc::new(hashes),
            tokens: Some((Arc::new(tokens), hasher)),
        }
    }

    /// A prompt of `len` tokens known only by the hashes of its blocks. The hashes may stop short
    /// of its end, or go on into the output; blocks without one are not cached.
    pub fn from_block_hashes(len: usize, hashes: Vec<BlockHash>) -> Self {
        Self { len, hashes: Arc::new(hashes), tokens: None }
    }

    /// How many tokens are known.
    pub fn known(&self) -> usize {
        self.len
    }

    /// The tokens, unless the content has only hashes.
    pub fn tokens(&self) -> Option<&Arc<Vec<TokenId>>> {
        self.tokens.as_ref().map(|(tokens, _)| tokens)
    }

    /// The hashes of its full blocks.
    pub fn block_hashes(&self) -> &Arc<Vec<BlockHash>> {
        &self.hashes
    }

    /// Whether it has tokens, and any request with the same ones shares its blocks.
    pub fn is_unsalted(&self) -> bool {
        self.tokens.as_ref().is_some_and(|(_, hasher)| !hasher.is_salted())
    }

    pub(crate) fn owner(&self) -> Owner {
        self.tokens.as_ref().map(|(_, hasher)| hasher.owner()).unwrap_or_default()
    }

    /// Appends tokens that are never looked at.
    pub(crate) fn lengthen(&mut self, tokens: usize) {
        self.len += tokens;
    }

    /// Appends a token, and hashes the block that it fills.
    pub fn push(&mut self, token: TokenId) {
        self.len += 1;
        if let Some((tokens, hasher)) = &mut self.tokens {
            Arc::make_mut(tokens).push(token);
            hasher.extend(Arc::make_mut(&mut self.hashes), tokens);
        }
    }
}
