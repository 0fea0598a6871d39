//! Turns a row of logits into a token, on the host. A device's sampler is tested against this one.

mod adjust;
mod draw;
mod logprobs;

pub use adjust::{Adjustment, adjustments};
pub(crate) use draw::mix;
pub use draw::{is_greedy, uniform};
pub use logprobs::log_sum_exp;
use terrace_scheduler::{Pick, TokenId};

use crate::{Want, Wanted};

/// Does what `wanted` asks with its `logits`. `drawn` is the chunk's input, if the step before
/// drew it.
pub fn pick(logits: &[f32], wanted: &Wanted, drawn: Option<TokenId>) -> Pick {
    let token = match &wanted.want {
        Want::Score { target, .. } => *target,
        Want::Draw(draw) => {
            let mut adjusted = logits.to_vec();
            for adjustment in adjustments(draw, drawn) {
                let logit = &mut adjusted[adjustment.token as usize];
                *logit = adjustment.apply(*logit);
            }
            if let Some(mask) = &draw.mask {
                adjust::ban(&mut adjusted, mask);
            }
            draw::draw(&mut adjusted, &draw.sampling, wanted.position)
        }
    };
    Pick { token, logprobs: wanted.top().map(|top| logprobs::logprobs(logits, token, top)) }
}

/// Folds in 16 independent lanes, which vectorizes where a plain fold over floats cannot.
#[inline(always)]
fn fold_lanes(values: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32) -> [f32; 16] {
    let mut lanes = [start; 16];
    let (whole, rest) = values.as_chunks::<16>();
    for chunk in whole {
        lanes = std::array::from_fn(|lane| fold(lanes[lane], chunk[lane]));
    }
    lanes.iter_mut().zip(rest).for_each(|(lane, &value)| *lane = fold(*lane, value));
    lanes
}

/// The largest value, ignoring NaN.
#[inline(always)]
pub fn maximum(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    fold_lanes(values, f32::NEG_INFINITY, larger).into_iter().fold(f32::NEG_INFINITY, larger)
}

/// The sum. Zeros at the end do not change how it is rounded.
#[inline(always)]
pub fn total(values: &[f32]) -> f32 {
    fold_lanes(values, 0.0, |sum, value| sum + value).iter().sum()
}
