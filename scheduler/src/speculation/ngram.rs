//! Finds a request's last tokens earlier in its own text, in constant time for each token.
//!
//! The index is that of an LZ77 compressor: a chain of the places of each n-gram's hash.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use terrace_kvcache::TokenId;

use super::acceptance::Acceptance;
use super::settings::MAX_NGRAM;

/// The latest places that a search compares.
const MAX_PLACES: usize = 32;
/// The guesses that count for each length of a match.
const MEMORY: f64 = 128.0;

/// How often the token after a match is the one that the model samples, by the match's length.
///
/// Every sampled token shows that, drafted or not, so it is learned at no cost.
#[derive(Debug)]
pub(super) struct MatchOdds([Acceptance; MAX_NGRAM + 1]);

impl MatchOdds {
    pub(super) fn new() -> Self {
        Self([Acceptance::default(); _])
    }

    pub(super) fn chance(&self, len: usize) -> f64 {
        let len = len.min(MAX_NGRAM);
        self.0[len].chance(len as f64 / (len + 2) as f64)
    }
}

/// An earlier place of the last tokens. A *place* is the position after its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Match {
    place: usize,
    /// How many tokens match, up to [`MAX_NGRAM`].
    len: usize,
}

#[derive(Debug, Default)]
pub(super) struct Lookup {
    /// The latest place of each hash, or 0. Its length is a power of two.
    latest: Vec<u32>,
    /// For each place, the one before it with the same hash, or 0.
    earlier: Vec<u32>,
    /// The tokens that it has been given.
    seen: usize,
    found: Option<Match>,
}

impl Lookup {
    /// Takes in the new ones among `tokens`, and returns the length of the match at their end.
    pub(super) fn follow(
        &mut self,
        tokens: &[TokenId],
        [min, max]: [usize; 2],
        odds: &mut MatchOdds,
    ) -> Option<usize> {
        let first = if self.seen == 0 { tokens.len() } else { self.seen + 1 };
        for end in first..=tokens.len() {
            let longer = self.found.and_then(|Match { place, len }| {
                let is_right = tokens[place] == tokens[end - 1];
                odds.0[len].note(is_right.into(), 1, MEMORY);
                is_right.then(|| Match { place: place + 1, len: MAX_NGRAM.min(len + 1) })
            });
            self.found = match longer {
                Some(found) if found.len >= max => longer,
                _ => self.search(&tokens[..end], [min, max], longer),
            };
        }
        self.seen = tokens.len();
        self.found.map(|found| found.len)
    }

    /// The `len` tokens after the match. One that runs into the end of `tokens` repeats itself.
    pub(super) fn draft(&self, tokens: &[TokenId], len: usize) -> Vec<TokenId> {
        let source = self.found.map_or(&[][..], |found| &tokens[found.place..]);
        source.iter().copied().cycle().take(len).collect()
    }

    /// The longest match of the end of `tokens`, and the latest among equals, unless `best` is as long.
    fn search(
        &mut self,
        tokens: &[TokenId],
        [min, max]: [usize; 2],
        mut best: Option<Match>,
    ) -> Option<Match> {
        if tokens.len() <= min {
            return None;
        }
        self.index(tokens, min);
        let latest = self.latest[self.slot(&tokens[tokens.len() - min..])] as usize;
        let places = std::iter::successors(Some(latest), |&at| Some(self.earlier[at] as usize));
        for place in places.take_while(|&place| place > 0).take(MAX_PLACES) {
            let pairs = tokens[..place].iter().rev().zip(tokens.iter().rev());
            let len = pairs.take(MAX_NGRAM).take_while(|(a, b)| a == b).count();
            if len >= min && best.is_none_or(|best| len.min(max) > best.len) {
                best = Some(Match { place, len });
            }
        }
        best
    }

    /// Adds the places that a token follows.
    fn index(&mut self, tokens: &[TokenId], min: usize) {
        if tokens.len() > self.latest.len() {
            self.latest = vec![0; (tokens.len() + 256).next_power_of_two()];
            self.earlier = vec![0; min];
        }
        for place in self.earlier.len()..tokens.len() {
            let slot = self.slot(&tokens[place - min..place]);
            self.earlier.push(std::mem::replace(&mut self.latest[slot], place as u32));
        }
    }

    fn slot(&self, ngram: &[TokenId]) -> usize {
        FxBuildHasher.hash_one(ngram) as usize & (self.latest.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(text: &str, lengths: [usize; 2]) -> String {
        let (tokens, mut lookup) = (Vec::from_iter(text.chars().map(u32::from)), Lookup::default());
        lookup.follow(&tokens, lengths, &mut MatchOdds::new());
        lookup.draft(&tokens, 4).into_iter().filter_map(char::from_u32).collect()
    }

    #[test]
    fn the_longest_match_is_copied_and_the_latest_among_equals() {
        assert_eq!(draft("xab1234 yab5678 xab", [2, 8]), "1234");
        assert_eq!(draft("xab1234 yab5678 xab", [2, 2]), "5678");
        assert_eq!(draft("xab1234 yab5678 xab", [4, 8]), "");
        assert_eq!(draft("abcab", [1, 8]), "cabc");
        assert_eq!(draft("ab", [2, 8]), "");
    }

    #[test]
    fn a_long_copy_is_followed_and_teaches_that_long_matches_hold() {
        let (mut lookup, mut odds) = (Lookup::default(), MatchOdds::new());
        let tokens: Vec<TokenId> = (0..3000).chain(0..3000).collect();
        for end in (10..5990).step_by(3) {
            let found = lookup.follow(&tokens[..end], [2, 8], &mut odds);
            assert_eq!(found, (end >= 3002).then(|| MAX_NGRAM.min(end - 3000)));
            let len = if found.is_some() { 5 } else { 0 };
            assert_eq!(lookup.draft(&tokens[..end], 5), tokens[end..][..len]);
        }
        assert!(odds.chance(100) > 0.99);
    }
}
