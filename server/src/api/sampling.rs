//! The fields that decide how tokens are sampled.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use terrace_scheduler::{Sampling, TokenId};

use super::app::App;
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::sampling_defaults::SamplingDefaults;

const MAX_BIASES: usize = 1024;

pub(super) fn take(app: &App, fields: &mut Fields) -> ApiResult<Sampling> {
    let SamplingDefaults { temperature, top_p, top_k, min_p, repetition_penalty } =
        app.options.sampling.replace(fields)?;
    let seed = fields.within("seed", i128::from(i64::MIN)..=u64::MAX.into())?;
    Ok(Sampling {
        repetition_penalty,
        frequency_penalty: fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        presence_penalty: fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        logit_bias: logit_bias(app, fields)?,
        temperature,
        min_p,
        top_k: (top_k > 0).then_some(top_k as usize),
        top_p,
        seed: seed.map_or_else(|| draw_seed(app), |seed| seed as u64),
        ..Sampling::default()
    })
}

fn draw_seed(app: &App) -> u64 {
    let Some(seed) = app.options.seed else { return rand::random() };
    // Choices take the seeds that follow their request's, so those of two requests must lie apart.
    let index = app.seeds_drawn.fetch_add(1, Ordering::Relaxed);
    let hash = blake3::hash([seed, index].map(u64::to_le_bytes).as_flattened());
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

fn logit_bias(app: &App, fields: &mut Fields) -> ApiResult<Vec<(TokenId, f32)>> {
    let name = "logit_bias";
    let biases: BTreeMap<String, f32> = fields.take(name)?.unwrap_or_default();
    if biases.len() > MAX_BIASES {
        return Err(ApiError::invalid(name, format!("may have at most {MAX_BIASES} entries")));
    }
    let entry = |(key, bias): (String, f32)| {
        let token = key
            .parse()
            .map_err(|_| ApiError::invalid(name, format!("`{key}` is not a token id")))?;
        app.frontend.check_tokens(name, &[token])?;
        match (-100.0..=100.0).contains(&bias) {
            true => Ok((token, bias)),
            false => {
                Err(ApiError::invalid(name, format!("a bias must be from -100 to 100, not {bias}")))
            }
        }
    };
    biases.into_iter().map(entry).collect()
}
