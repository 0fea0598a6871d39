//! Speculative decoding: what to draft, and how much of it is worth verifying.
//!
//! A *draft* is a guess at a request's next tokens. A step computes it after the known tokens and
//! samples at every position, as later steps would have. Each sampled token that equals the guess is
//! *accepted*, and the first that differs ends the draft. So the text is that of plain decoding, and
//! a bad guess costs only time.

mod acceptance;
mod drafter;
mod ngram;
mod payoff;
mod settings;
mod stats;

pub(crate) use self::drafter::{Candidate, Drafter, Guesses};
pub(crate) use self::payoff::Decodes;
pub use self::settings::{MAX_DRAFT_TOKENS, MAX_NGRAM, Proposer, Speculation};
pub use self::stats::DraftStats;
