//! `terrace eval`

use std::path::PathBuf;

use anyhow::{Context, Result};
use terrace_server::{BackendKind, EvalPlan, eval};

use crate::engine_args::{EngineArgs, count};

/// Measure perplexity on a text, and how far quantizing moves the model
#[derive(clap::Args)]
pub(crate) struct Args {
    /// A Hugging Face id or a folder
    model: String,
    /// A UTF-8 text file
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Tokens in a window; each is scored from an empty context
    #[arg(long, value_name = "TOKENS", default_value_t = 512, value_parser = count(2..=1 << 17))]
    window: usize,
    /// Windows to score, from the start of the text
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = count(1..=1 << 30))]
    windows: usize,
    /// Run on the CPU, and round activations wherever the CUDA kernels do
    #[arg(long, conflicts_with = "backend")]
    round_like_cuda: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let text = std::fs::read_to_string(&args.text)
        .with_context(|| format!("cannot read {}", args.text.display()))?;
    let folder = args.engine.locate(&args.model, true).await?;
    let tokens =
        args.engine.tokenizer(&folder)?.encode(text.trim_start_matches('\u{feff}'), false)?;
    let mut options = args.engine.options()?;
    if args.round_like_cuda {
        (options.backend, options.round_like_cuda) = (BackendKind::Cpu, true);
    }
    let report =
        eval(&folder, options, EvalPlan { window: args.window, windows: args.windows }, &tokens)?;
    if args.json {
        println!("{}", serde_json::to_string(&report)?);
        return Ok(());
    }
    println!("weights     {}, {:.2} bits each", report.quant, report.bits_per_weight);
    println!("KV cache    {}", report.kv_cache_dtype);
    println!("scored      {} of the text's {} tokens", report.tokens, tokens.len());
    println!(
        "perplexity  {:.2} (unquantized: {:.2})",
        report.perplexity, report.reference_perplexity
    );
    println!("KL          {:.4} nats a token", report.kl);
    Ok(())
}
