//! The `terrace` command line.

mod bench;
mod calibrate;
mod cluster_args;
mod compare;
mod engine_args;
mod eval;
mod flag_reader;
mod layout_args;
mod load_args;
mod output;
mod plan;
mod read_args;
mod replay;
mod result_file;
mod scenario_args;
mod search_progress;
mod serve;
mod simulate;
mod tokenizer;
mod trace;
mod validate;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;
use terrace_planner::cost::Prices;
use tracing_subscriber::EnvFilter;

/// An LLM serving engine built around a tiered KV cache.
#[derive(Parser)]
#[command(name = "terrace", version)]
enum Command {
    Serve(Box<serve::Args>),
    Bench(bench::Args),
    Eval(eval::Args),
    Trace(trace::Args),
    Replay(Box<replay::Args>),
    /// Predict how a trace would be served on a rack, by running the scheduler in virtual time
    Simulate(Box<simulate::Args>),
    /// Simulate one trace under several strategies, and rank them
    Compare(compare::Args),
    /// Find the cheapest deployment that meets latency targets
    ///
    /// --hardware takes a list, as gb300,tpuv7. Precision, layouts, workers, batch limits and tiers
    /// are searched unless their flags are given.
    Plan(plan::Args),
    /// Print the assumed prices, as a file to edit and pass to --prices
    Prices,
    Calibrate(calibrate::Args),
    Validate(validate::Args),
}

#[tokio::main]
async fn main() -> ExitCode {
    let command = Command::parse();
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "error,terrace=info".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    logs.with_writer(std::io::stderr).with_ansi(std::io::stderr().is_terminal()).init();

    let result = match command {
        Command::Serve(args) => serve::run(*args).await,
        Command::Bench(args) => bench::run(args).await,
        Command::Eval(args) => eval::run(args).await,
        Command::Trace(args) => trace::run(args).await,
        Command::Replay(args) => replay::run(*args).await,
        Command::Simulate(args) => simulate::run(*args).await,
        Command::Compare(args) => compare::run(args),
        Command::Plan(args) => plan::run(args),
        Command::Prices => output::to_stdout(|out| out.write_all(Prices::BUILT_IN.as_bytes())),
        Command::Calibrate(args) => calibrate::run(&args),
        Command::Validate(args) => validate::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
