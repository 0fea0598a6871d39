//! The fields that both completion routes share.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use terrace_scheduler::{Sampling, TokenId};

use super::App;
use super::body::{Fields, convert};
use super::error::{ApiError, ApiResult};
use super::handoff::Handover;

const MAX_CHOICES: usize = 128;
const MAX_STOPS: usize = 32;
const MAX_STOP_BYTES: usize = 256;
const MAX_STOP_TOKENS: usize = 256;
const MAX_BIASES: usize = 1024;
const MAX_SALT_BYTES: usize = 1024;

/// Fields of OpenAI's or vLLM's API that would change the answer, and that are not implemented.
const UNSUPPORTED: [&str; 22] = [
    "allowed_token_ids",
    "audio",
    "bad_words",
    "chat_template",
    "chat_template_kwargs",
    "continue_final_message",
    "function_call",
    "functions",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "include_stop_str_in_output",
    "prompt_embeds",
    "prompt_logprobs",
    "response_format",
    "structured_outputs",
    "suffix",
    "tool_choice",
    "tools",
    "truncate_prompt_tokens",
    "use_beam_search",
];

/// Which chunks of a stream carry the usage.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub(super) struct StreamOptions {
    pub(super) include_usage: Option<bool>,
    pub(super) continuous_usage_stats: Option<bool>,
}

pub(super) struct Params {
    pub(super) sampling: Sampling,
    /// Choices for each prompt.
    pub(super) n: usize,
    /// The limit, and the field that gave it.
    pub(super) max_tokens: Option<(usize, &'static str)>,
    pub(super) min_tokens: usize,
    pub(super) stops: Vec<String>,
    pub(super) stop_tokens: Vec<TokenId>,
    pub(super) skip_special_tokens: bool,
    pub(super) cache_salt: Option<String>,
    pub(super) transfer: Handover,
    /// `None` if the answer is not streamed.
    pub(super) stream: Option<StreamOptions>,
}

impl Params {
    pub(super) fn take(app: &App, fields: &mut Fields) -> ApiResult<Self> {
        let transfer = Handover::take(app, fields)?;
        let n = fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1);
        refuse_unsupported(fields, n)?;
        let mut max_tokens = None;
        for name in ["max_tokens", "max_completion_tokens"] {
            max_tokens = fields.take(name)?.map(|limit| (limit, name)).or(max_tokens);
        }
        let mut min_tokens = fields.take("min_tokens")?.unwrap_or(0);
        let (stream, mut options) = (fields.flag("stream", false)?, fields.take("stream_options")?);
        if transfer.is_prefill() {
            // A router may leave in what applies only to the other leg.
            (min_tokens, options) = (0, None);
        }
        let stream = match (stream, options) {
            (true, _) if transfer.is_prefill() => {
                return Err(ApiError::invalid("stream", "a prefill leg cannot be streamed"));
            }
            (true, options) => Some(options.unwrap_or_default()),
            (false, None) => None,
            (false, Some(_)) => {
                return Err(ApiError::invalid("stream_options", "needs `stream: true`"));
            }
        };
        Ok(Self {
            sampling: sampling(app, fields)?,
            n,
            max_tokens,
            min_tokens,
            stops: stops(fields)?,
            stop_tokens: stop_tokens(app, fields)?,
            skip_special_tokens: fields.flag("skip_special_tokens", true)?,
            cache_salt: cache_salt(fields)?,
            transfer,
            stream,
        })
    }
}

pub(super) fn cache_salt(fields: &mut Fields) -> ApiResult<Option<String>> {
    match fields.take::<String>("cache_salt")? {
        Some(salt) if salt.len() > MAX_SALT_BYTES => {
            Err(ApiError::invalid("cache_salt", format!("may have at most {MAX_SALT_BYTES} bytes")))
        }
        salt => Ok(salt),
    }
}

fn refuse_unsupported(fields: &mut Fields, n: usize) -> ApiResult<()> {
    // What clients send to say that they do not want the feature.
    let off = [
        json!(false),
        json!(""),
        json!([]),
        json!({}),
        json!("none"),
        json!("auto"),
        json!({"type": "text"}),
    ];
    for name in UNSUPPORTED {
        if fields.take::<Value>(name)?.is_some_and(|value| !off.contains(&value)) {
            return Err(ApiError::invalid(name, "this field is not supported"));
        }
    }
    match fields.take::<usize>("best_of")? {
        Some(best_of) if best_of != n => Err(ApiError::invalid("best_of", "must equal `n`")),
        _ => Ok(()),
    }
}

fn sampling(app: &App, fields: &mut Fields) -> ApiResult<Sampling> {
    let mut positive = |name: &str, most: f64| match fields.take::<f64>(name)?.unwrap_or(1.0) {
        value if value > 0.0 && value <= most => Ok((value as f32).max(f32::MIN_POSITIVE)),
        value => {
            Err(ApiError::invalid(name, format!("must be above 0 and at most {most}, not {value}")))
        }
    };
    let (top_p, repetition_penalty) =
        (positive("top_p", 1.0)?, positive("repetition_penalty", 100.0)?);
    let seed = fields.within("seed", i128::from(i64::MIN)..=u64::MAX.into())?;
    Ok(Sampling {
        repetition_penalty,
        frequency_penalty: fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        presence_penalty: fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        logit_bias: logit_bias(app, fields)?,
        temperature: fields.within("temperature", 0.0..=2.0)?.unwrap_or(1.0),
        min_p: fields.within("min_p", 0.0..=1.0)?.unwrap_or(0.0),
        top_k: fields.within("top_k", -1..=i64::MAX)?.filter(|&k| k > 0).map(|k| k as usize),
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
        app.check_tokens(name, &[token])?;
        match (-100.0..=100.0).contains(&bias) {
            true => Ok((token, bias)),
            false => {
                Err(ApiError::invalid(name, format!("a bias must be from -100 to 100, not {bias}")))
            }
        }
    };
    biases.into_iter().map(entry).collect()
}

fn stops(fields: &mut Fields) -> ApiResult<Vec<String>> {
    let stops: Vec<String> = match fields.take("stop")? {
        None => Vec::new(),
        Some(Value::String(stop)) => vec![stop],
        Some(list) => convert("stop", list)?,
    };
    if stops.len() > MAX_STOPS
        || stops.iter().any(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len()))
    {
        let limit =
            format!("may have at most {MAX_STOPS} strings, each of 1 to {MAX_STOP_BYTES} bytes");
        return Err(ApiError::invalid("stop", limit));
    }
    Ok(stops)
}

fn stop_tokens(app: &App, fields: &mut Fields) -> ApiResult<Vec<TokenId>> {
    let name = "stop_token_ids";
    let mut tokens: Vec<TokenId> = fields.take(name)?.unwrap_or_default();
    if tokens.len() > MAX_STOP_TOKENS {
        return Err(ApiError::invalid(name, format!("may have at most {MAX_STOP_TOKENS} entries")));
    }
    app.check_tokens(name, &tokens)?;
    if !fields.flag("ignore_eos", false)? {
        tokens.extend(&app.eos_tokens);
    }
    Ok(tokens)
}
