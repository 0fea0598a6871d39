//! The flags of `terrace serve`.

use std::path::PathBuf;

use anyhow::Result;
use terrace_hub::{Parts, locate};
use terrace_server::{EngineOptions, KvEventsConfig, SpeculativeConfig, Tokenizer};

use super::api_args::ApiArgs;
use super::grammar_trial;
use super::machine_args::MachineArgs;
use crate::cluster_args::ClusterArgs;
use crate::engine_args::{EngineArgs, count};
use crate::layout_args::LayoutArgs;
use crate::vllm::VllmArgs;

const EXAMPLES: &str = "\
Examples:
  terrace serve HuggingFaceTB/SmolLM2-135M-Instruct
  terrace serve ./my-model --quant fp8 --max-model-len 8192 --kv-host 16GiB
  TERRACE_API_KEY=$(cat key) terrace serve --config terrace.toml --host 0.0.0.0
  terrace serve Llama-3.1-70B --backend timing --hardware gb300 --tp 2";

/// Serve a model over an OpenAI-compatible API
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// A Hugging Face id or a folder
    #[arg(default_value = "HuggingFaceTB/SmolLM2-360M-Instruct")]
    pub(super) model: String,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    pub(super) host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    pub(super) port: u16,
    /// The names that clients ask for; answers and metrics have the first [default: MODEL]
    #[arg(long, value_name = "NAME")]
    pub(super) served_model_name: Vec<String>,
    /// Take the tokenizer and chat template from another model
    #[arg(long, value_name = "MODEL")]
    pub(super) tokenizer: Option<String>,
    /// Write the traffic as a trace of lengths, times and salted block ids, with no text
    #[arg(long, value_name = "FILE")]
    pub(super) record: Option<PathBuf>,
    /// Requests that may wait; further ones get a 429
    #[arg(long, value_name = "N", default_value_t = EngineOptions::default().max_queued, value_parser = count(0..=1 << 20))]
    pub(super) max_queued_requests: usize,
    /// Reuse the cached prefixes of prompts, which is the default
    #[arg(long, conflicts_with = "no_enable_prefix_caching")]
    enable_prefix_caching: bool,
    /// Let no request reuse the blocks of another
    #[arg(long)]
    pub(super) no_enable_prefix_caching: bool,
    /// Verify several guessed tokens in a step, as {"method":"ngram","num_speculative_tokens":6}, or with a smaller "model" in place of the method
    #[arg(long, value_name = "JSON")]
    pub(super) speculative_config: Option<SpeculativeConfig>,
    /// Tell routers which prompts are cached, as vLLM does: {"enable_kv_cache_events": true} publishes their tokens at tcp://127.0.0.1:5557
    #[arg(long, value_name = "JSON")]
    pub(super) kv_events_config: Option<KvEventsConfig>,
    #[arg(long = grammar_trial::FLAG, hide = true)]
    pub(super) try_grammar: bool,
    #[command(flatten)]
    pub(super) api: ApiArgs,
    #[command(flatten)]
    pub(super) engine: EngineArgs,
    #[command(flatten)]
    pub(super) cluster: ClusterArgs,
    #[command(flatten)]
    pub(super) machine: MachineArgs,
    #[command(flatten)]
    pub(super) layout: LayoutArgs,
    #[command(flatten)]
    pub(super) vllm: VllmArgs,
}

/// The one that `--tokenizer` names.
pub(super) async fn other_tokenizer(args: &Args) -> Result<Option<Tokenizer>> {
    let Some(other) = &args.tokenizer else { return Ok(None) };
    let folder = locate(other, Parts { tokenizer: true, weights: false }).await?;
    Ok(Some(Tokenizer::from_folder(&folder)?))
}
