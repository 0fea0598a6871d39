//! What a user can choose about speculation.

/// The longest draft.
pub const MAX_DRAFT_TOKENS: usize = 32;
/// The longest n-gram that is looked up.
pub const MAX_NGRAM: usize = 32;

/// How ranks speculate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speculation {
    /// Where drafts come from.
    pub proposer: Proposer,
    /// The most tokens in one, from 1 to [`MAX_DRAFT_TOKENS`].
    pub max_draft: usize,
    /// Makes every draft as long as it can be. Otherwise a rank drafts only what it expects to save
    /// time, for which its driver must tell it the time.
    pub fixed_length: bool,
}

/// What guesses tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Proposer {
    /// The scheduler copies what followed the request's last tokens where they stood before.
    Ngram {
        /// The fewest tokens that must match, at least 1.
        min: usize,
        /// The most that a match is preferred for, up to [`MAX_NGRAM`].
        max: usize,
    },
    /// The backend does, with a draft model or a head of the model itself. The scheduler makes room
    /// for the draft, and never sees its tokens.
    Backend {
        /// About what a token costs the proposer, as a share of what it costs the model.
        cost: f64,
        /// The longest sequence that it can draft to.
        max_len: usize,
    },
}
