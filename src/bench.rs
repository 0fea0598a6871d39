//! `terrace bench`

use anyhow::{Result, ensure};
use terrace_kvcache::Bytes;
use terrace_server::{BenchPlan, bench};

use crate::engine_args::{EngineArgs, count};

/// Measure prefill and decode speed, without HTTP
#[derive(clap::Args)]
pub(crate) struct Args {
    /// A Hugging Face id or a folder
    model: String,
    /// Prompt length
    ///
    /// 0 decodes from an empty context [range: 0 to 1073741824]
    #[arg(long, value_name = "TOKENS", default_value_t = 512, value_parser = count(0..=1 << 30))]
    prompt: usize,
    /// Output length
    ///
    /// [range: 0 to 1073741824]
    #[arg(long = "gen", value_name = "TOKENS", default_value_t = 64, value_parser = count(0..=1 << 30))]
    generate: usize,
    /// Requests in the batch
    ///
    /// [range: 1 to 16384]
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1..=1 << 14))]
    batch: usize,
    /// Timed runs, after one warm-up
    ///
    /// Their median is reported [range: 1 to 1000]
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count(1..=1000))]
    repeat: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    ensure!(args.prompt + args.generate > 0, "--prompt 0 with --gen 0 leaves nothing to measure");
    let folder = args.engine.locate(&args.model, false).await?;
    let plan = BenchPlan {
        prompt: args.prompt,
        generate: args.generate,
        batch: args.batch,
        repeat: args.repeat,
    };
    let report = bench(&folder, args.engine.options()?, plan)?;
    if args.json {
        println!("{}", serde_json::to_string(&report)?);
        return Ok(());
    }
    println!(
        "device   {}\nweights  {}, {}",
        report.device,
        report.quant,
        Bytes(report.weight_bytes)
    );
    if let Some(rate) = report.prefill_tokens_per_s {
        println!("prefill  {rate:.1} tokens/s ({} x {} tokens)", plan.batch, plan.prompt);
    }
    if let Some(rate) = report.decode_tokens_per_s {
        println!("decode   {rate:.1} tokens/s ({} x {} tokens)", plan.batch, plan.generate);
    }
    Ok(())
}
