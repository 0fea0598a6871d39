//! Temperature, the three cut-offs and seeded sampling.

use terrace_scheduler::{Sampling, TokenId};

use super::reduce::{maximum, total};
use crate::exp;

/// Whether the likeliest token is always taken.
pub fn is_greedy(sampling: &Sampling) -> bool {
    sampling.temperature < 1e-5 || sampling.top_k == Some(1)
}

/// The random number in `[0, 1)` behind the token sampled at a position.
pub fn uniform(seed: u64, position: usize) -> f32 {
    (mix(mix(seed).wrapping_add(position as u64)) >> 40) as f32 / (1 << 24) as f32
}

/// One step of SplitMix64 (Steele, Lea and Flood, 2014). A seed must give the same numbers in every
/// release and in any order, which a library's generator does not promise.
#[inline(always)]
pub(crate) fn mix(state: u64) -> u64 {
    let z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}

/// Samples a token. `logits` is used as scratch space.
pub(super) fn sample_token(logits: &mut [f32], sampling: &Sampling, position: usize) -> TokenId {
    let best = maximum(logits);
    if is_greedy(sampling) {
        return logits.iter().position(|&logit| logit == best).unwrap_or(0) as TokenId;
    }
    // The likeliest token weighs exactly 1, so no cut-off can remove it.
    let weights = logits;
    let sharpness = sampling.temperature.recip();
    weights.iter_mut().for_each(|weight| *weight = exp((*weight - best) * sharpness));
    cut(weights, sampling.min_p);
    if let Some(k) = sampling.top_k.filter(|&k| k < weights.len()) {
        let floor = *weights.to_vec().select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1;
        cut(weights, floor);
    }
    if sampling.top_p < 1.0 {
        let floor = nucleus_floor(weights, sampling.top_p);
        cut(weights, floor);
    }

    let mut left = f64::from(uniform(sampling.seed, position) * total(weights));
    let chosen = weights.iter().position(|&weight| {
        left -= f64::from(weight);
        left < 0.0
    });
    // Rounding can leave a sliver past the last token.
    chosen.or_else(|| weights.iter().rposition(|&weight| weight > 0.0)).unwrap_or(0) as TokenId
}

fn cut(weights: &mut [f32], floor: f32) {
    weights.iter_mut().for_each(|weight| *weight = if *weight >= floor { *weight } else { 0.0 });
}

/// The weight of the lightest token among the heaviest that make up `share` of the total.
fn nucleus_floor(weights: &[f32], share: f32) -> f32 {
    let total = total(weights);
    // All tokens lighter than this weigh less than what is left out, so they need no sorting.
    let negligible = (1.0 - share) * total / weights.len() as f32;
    let mut heavy: Vec<f32> = weights.iter().copied().filter(|&w| w >= negligible).collect();
    heavy.sort_unstable_by(|a, b| b.total_cmp(a));
    let mut left = f64::from(share * total);
    let last = heavy.into_iter().find(|&weight| {
        left -= f64::from(weight);
        left <= 0.0
    });
    last.unwrap_or(negligible)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ODDS: [f32; 5] = [0.1, 0.4, 0.05, 0.25, 0.2];

    fn assert_frequencies(sampling: Sampling, weights: [f32; 5]) {
        let mut counts = [0.0; 5];
        for position in 0..20_000 {
            counts[sample_token(&mut ODDS.map(f32::ln), &sampling, position) as usize] +=
                1.0 / 20_000.0;
        }
        for (count, weight) in counts.iter().zip(weights) {
            let expected = weight / weights.iter().sum::<f32>();
            let close = (count - expected).abs() < 0.012 && (*count == 0.0) == (weight == 0.0);
            assert!(close, "{counts:?} from {sampling:?}");
        }
    }

    fn warm() -> Sampling {
        Sampling { temperature: 1.0, ..Sampling::default() }
    }

    #[test]
    fn samples_follow_the_tempered_distribution() {
        assert_frequencies(warm(), ODDS);
        assert_frequencies(Sampling { temperature: 0.5, ..warm() }, ODDS.map(|p| p * p));
    }

    #[test]
    fn each_cut_off_keeps_the_right_tokens() {
        let (two, three) = ([0.0, 0.4, 0.0, 0.25, 0.0], [0.0, 0.4, 0.0, 0.25, 0.2]);
        assert_frequencies(Sampling { top_k: Some(2), ..warm() }, two);
        assert_frequencies(Sampling { top_k: Some(99), ..warm() }, ODDS);
        assert_frequencies(Sampling { top_p: 0.7, ..warm() }, three);
        assert_frequencies(Sampling { min_p: 0.45, ..warm() }, three);
        assert_frequencies(Sampling { top_k: Some(3), top_p: 0.7, ..warm() }, two);
    }

    #[test]
    fn extreme_settings_give_the_greedy_token() {
        let greedy = [0.0, 1.0, 0.0, 0.0, 0.0];
        for tiny in [1e-4, 1e-44] {
            assert_frequencies(Sampling { temperature: tiny, ..warm() }, greedy);
            assert_frequencies(Sampling { top_p: tiny, ..warm() }, greedy);
        }
        assert_frequencies(Sampling { min_p: 1.0, ..warm() }, greedy);
    }
}
