//! The fields that decide how tokens are sampled.

use std::collections::BTreeMap;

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
        seed: seed.map_or_else(rand::random, |seed| seed as u64),
        ..Sampling::default()
    })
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
