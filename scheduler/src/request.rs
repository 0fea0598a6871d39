//! What a driver hands to the scheduler.

use std::sync::Arc;

use terrace_kvcache::{BlockName, Namer, TokenId};

use crate::Sampling;

/// Identifies a request. The driver chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// One sequence to continue.
#[derive(Clone, Debug)]
pub struct Request {
    /// Its id.
    pub id: RequestId,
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
    /// No stop token is drawn among the first this many.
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

/// The known part of a sequence, and the names of its blocks.
#[derive(Clone, Debug)]
pub struct Content {
    len: usize,
    names: Arc<Vec<BlockName>>,
    tokens: Option<(Arc<Vec<TokenId>>, Namer)>,
}

impl Content {
    /// Real tokens. They are hashed here, on the caller's thread.
    pub fn from_tokens(tokens: Vec<TokenId>, namer: Namer) -> Self {
        let mut names = Vec::new();
        namer.extend(&mut names, &tokens);
        Self { len: tokens.len(), names: Arc::new(names), tokens: Some((Arc::new(tokens), namer)) }
    }

    /// A prompt of `len` tokens known only by the names of its blocks. The names may stop short of
    /// its end, or go on into the output; blocks without one are not cached.
    pub fn from_names(len: usize, names: Vec<BlockName>) -> Self {
        Self { len, names: Arc::new(names), tokens: None }
    }

    /// How many tokens are known.
    pub fn known(&self) -> usize {
        self.len
    }

    /// The tokens, unless the content has only names.
    pub fn tokens(&self) -> Option<&Arc<Vec<TokenId>>> {
        self.tokens.as_ref().map(|(tokens, _)| tokens)
    }

    /// The names of its full blocks.
    pub fn names(&self) -> &Arc<Vec<BlockName>> {
        &self.names
    }

    /// Appends tokens that are never looked at.
    pub(crate) fn lengthen(&mut self, tokens: usize) {
        self.len += tokens;
    }

    pub(crate) fn push(&mut self, token: TokenId) {
        self.len += 1;
        if let Some((tokens, namer)) = &mut self.tokens {
            Arc::make_mut(tokens).push(token);
            namer.extend(Arc::make_mut(&mut self.names), tokens);
        }
    }
}
