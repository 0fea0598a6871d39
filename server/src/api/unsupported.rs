//! Refuses the fields that would change the answer, and that the route has not taken.

use serde_json::{Value, json};

use super::error::{ApiError, ApiResult};
use super::fields::Fields;

/// Of OpenAI, Anthropic, vLLM, SGLang and llama.cpp. `false`, `0` and anything empty turn each of them off.
const FIELDS: &[&str] = &[
    "allowed_token_ids",
    "audio",
    "background",
    "bad_words",
    "chat_template",
    "chat_template_kwargs",
    "container",
    "continue_final_message",
    "conversation",
    "custom_logit_processor",
    "documents",
    "dry_multiplier",
    "dynatemp_range",
    "early_stopping",
    "ebnf",
    "functions",
    "grammar",
    "guided_grammar",
    "guided_whitespace_pattern",
    "include_stop_str_in_output",
    "json_schema",
    "logits_processors",
    "logprob_token_ids",
    "lora_path",
    "max_new_tokens",
    "max_output_tokens",
    "mcp_servers",
    "mirostat",
    "n_predict",
    "no_repeat_ngram_size",
    "no_stop_trim",
    "prompt_embeds",
    "reasoning",
    "regex",
    "repetition_detection",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "stop_regex",
    "structural_tag",
    "suffix",
    "thinking_token_budget",
    "tools",
    "top_a",
    "truncate_prompt_tokens",
    "use_beam_search",
    "vllm_xargs",
    "web_search_options",
    "xtc_probability",
];

pub(super) fn refuse(fields: &mut Fields) -> ApiResult<()> {
    let off = [json!(false), json!(0), json!(""), json!([]), json!({})];
    let no_call = [json!("none"), json!("auto")];
    let others: [(&str, &[Value]); 9] = [
        ("function_call", &no_call),
        ("tool_choice", &no_call),
        ("length_penalty", &[json!(1)]),
        ("modalities", &[json!(["text"])]),
        ("prompt_logprobs", &[json!(false)]),
        ("reasoning_effort", &[]),
        ("repeat_penalty", &[json!(1)]),
        ("typical_p", &[json!(1)]),
        ("verbosity", &[json!("medium")]),
    ];
    for (name, neutral) in FIELDS.iter().map(|&name| (name, &off[..])).chain(others) {
        let Some(value) = fields.take::<Value>(name)? else { continue };
        // For these two, an empty value asks for something.
        let asks = matches!(name, "web_search_options" | "thinking_token_budget");
        let same = |other: &Value| *other == value || other.as_f64().is_some_and(|x| value == x);
        if asks || !neutral.iter().any(same) {
            return Err(ApiError::invalid(name, "this field is not supported on this route"));
        }
    }
    Ok(())
}
