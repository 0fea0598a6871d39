//! What one rank knows about its drafts, whichever proposer makes them.

use std::time::Duration;

use terrace_kvcache::TokenId;

use super::acceptance::Acceptance;
use super::ngram::{Lookup, MatchOdds};
use super::payoff::{Decodes, Offer, Payoff};
use super::settings::{Proposer, Speculation};
use crate::Content;

/// The chance that a backend's guess is accepted, before any was verified.
const BACKEND_PRIOR: f64 = 0.85;
/// The drafts that count towards the acceptance of a request, and of a rank.
const MEMORY: (f64, f64) = (12.0, 64.0);
/// A draft model that is further behind than this has to catch up, as it does with every prompt.
const MAX_LAG: usize = 16;

/// What is known about the drafts of one request.
#[derive(Debug, Default)]
pub(crate) struct Guesses {
    lookup: Lookup,
    /// Of the backend's drafts.
    acceptance: Acceptance,
    /// The request's length after the last of those.
    read: usize,
}

/// A request that could have a draft.
pub(crate) struct Candidate<'a> {
    pub(crate) content: &'a Content,
    pub(crate) guesses: &'a mut Guesses,
    /// The most tokens that it may have in one.
    pub(crate) room: usize,
    /// The most tokens that it has yet to get.
    pub(crate) output_left: usize,
}

#[derive(Debug)]
pub(crate) struct Drafter {
    pub(crate) settings: Speculation,
    odds: MatchOdds,
    /// Of the backend's drafts.
    acceptance: Acceptance,
    payoff: Payoff,
    /// Whether the next step has been held back.
    pub(crate) waited: bool,
}

impl Drafter {
    pub(crate) fn new(settings: Speculation, max_step: Option<Duration>) -> Self {
        let cost = match settings.proposer {
            Proposer::Ngram { .. } => 0.0,
            Proposer::Backend { cost, .. } => cost,
        };
        Self {
            settings,
            odds: MatchOdds::new(),
            acceptance: Acceptance::default(),
            payoff: Payoff::new(cost, max_step),
            waited: false,
        }
    }

    /// The index and the length of each draft, with at most `budget` tokens in all. `load` is that of
    /// a step that only decodes. In any other, draft tokens would only take the place of prompts'.
    pub(crate) fn plan<'a>(
        &mut self,
        candidates: impl Iterator<Item = (usize, Candidate<'a>)>,
        load: Option<&Decodes>,
        mut budget: usize,
    ) -> Vec<(usize, usize)> {
        let mut drafts = Vec::new();
        if self.settings.fixed_length {
            for (index, mut candidate) in candidates {
                let len = self.chances(&mut candidate).len().min(budget);
                drafts.extend((len > 0).then_some((index, len)));
                budget -= len;
            }
        } else if let Some(load) = load {
            let (mut indices, mut offers) = (Vec::new(), Vec::new());
            for (index, mut candidate) in candidates {
                let chances: Vec<_> = self.chances(&mut candidate).collect();
                if !chances.is_empty() {
                    let (unread, output_left) = (self.unread(&candidate), candidate.output_left);
                    offers.push(Offer { chances, unread, output_left });
                    indices.push(index);
                }
            }
            let lens = self.payoff.choose(load, &offers, budget);
            drafts.extend(indices.into_iter().zip(lens).filter(|&(_, len)| len > 0));
        }
        drafts
    }

    /// The tokens of a draft that was just planned, unless the backend supplies them.
    pub(crate) fn tokens(&self, candidate: &Candidate, len: usize) -> Option<Vec<TokenId>> {
        let is_ours = matches!(self.settings.proposer, Proposer::Ngram { .. });
        let tokens = candidate.content.tokens().filter(|_| is_ours)?;
        Some(candidate.guesses.lookup.draft(tokens, len))
    }

    /// The tokens that the next step might draft, as far as they are known.
    pub(crate) fn likely_tokens(&mut self, mut candidate: Candidate) -> Vec<TokenId> {
        let chances: Vec<_> = self.chances(&mut candidate).collect();
        let may_pay =
            |&&chance: &&f64| self.settings.fixed_length || self.payoff.may_pay_lately(chance);
        self.tokens(&candidate, chances.iter().take_while(may_pay).count()).unwrap_or_default()
    }

    /// The tokens that a draft model has to catch up with before it can draft.
    pub(crate) fn unread(&self, candidate: &Candidate) -> usize {
        let lag = candidate.content.known() - candidate.guesses.read;
        match self.settings.proposer {
            Proposer::Backend { .. } if lag > MAX_LAG || candidate.guesses.read == 0 => lag,
            _ => 0,
        }
    }

    /// Notes that a request, which now has `known` tokens, had a draft verified.
    pub(crate) fn note_draft(
        &mut self,
        guesses: &mut Guesses,
        [drafted, accepted]: [usize; 2],
        known: usize,
    ) {
        // Nothing is known of the guesses after the first wrong one.
        let judged = drafted.min(accepted + 1);
        guesses.acceptance.note(accepted, judged, MEMORY.0);
        guesses.read = known;
        self.acceptance.note(accepted, judged, MEMORY.1);
    }

    /// Notes the time of a step of `tokens`, which has a `load` if it only decoded.
    pub(crate) fn note_step(
        &mut self,
        load: Option<&Decodes>,
        [tokens, accepted]: [usize; 2],
        took: Duration,
    ) {
        match load {
            Some(load) => self.payoff.note_decodes(load, took.as_secs_f64(), accepted),
            None => self.payoff.note_prompts(tokens, took.as_secs_f64()),
        }
    }

    /// As in [`Offer::chances`], for the longest draft that a request can have.
    fn chances(&mut self, candidate: &mut Candidate) -> impl ExactSizeIterator<Item = f64> {
        let Candidate { content, guesses, room, .. } = candidate;
        let (most, matched) = match self.settings.proposer {
            Proposer::Ngram { min, max } => {
                let tokens = content.tokens().map_or(&[][..], |tokens| tokens);
                let matched = guesses.lookup.follow(tokens, [min, max], &mut self.odds);
                (if matched.is_some() { *room } else { 0 }, matched)
            }
            Proposer::Backend { max_len, .. } => (max_len.saturating_sub(content.known()), None),
        };
        let usual = guesses.acceptance.chance(self.acceptance.chance(BACKEND_PRIOR));
        let (odds, mut chance) = (&self.odds, 1.0);
        (0..most.min(*room).min(self.settings.max_draft)).map(move |index| {
            chance *= matched.map_or(usual, |len| odds.chance(len + index));
            chance
        })
    }
}
